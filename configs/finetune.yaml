# The default config of `train`. Each `auto` resolves to the value in `finetune_dino`,
# `finetune_R_18` or `finetune_R_18_semiconv`, depending on the data and the initial weights.
_BASE_: finetune_R_18.yaml
MODEL:
  BACKBONE:
    NAME: auto
  VIT:
    NAME: auto
  MP_POLARMASK:
    IN_FEATURES: auto
    ASSEMBLY: auto
    ASSIGNER: auto
    POSITIVES_PER_IMAGE: auto
    NMS_THRESH: auto
    CARVING:
      ENABLED: auto
      DIMENSIONS: auto
      LOSS_WEIGHT: auto
    REFINER:
      STEPS: auto
INPUT:
  SCALE_JITTER: auto
  MOSAIC: auto
SOLVER:
  BASE_LR: auto
  BACKBONE_LR_FACTOR: auto
  ITER_RANGE: auto
