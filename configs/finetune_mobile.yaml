# The smallest and fastest fine-tuning config. MODEL.BACKBONE.PRETRAINED may name any timm model.
_BASE_: finetune_R_18.yaml
MODEL:
  BACKBONE:
    NAME: build_timm_fpn_backbone
    PRETRAINED: timm/mobilenetv3_large_100.ra_in1k
  FPN:
    OUT_CHANNELS: 64
  MP_POLARMASK:
    HEAD:
      WIDTH: 64
    FINE_MAP:
      WIDTH: 16
    REFINER:
      WIDTH: 32
      FIRST_ROUND_PASSES: 1
    LOSS:
      MASK_GRID: 28
