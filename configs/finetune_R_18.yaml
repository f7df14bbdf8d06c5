# Fine-tunes the `plus` model with a ResNet-18, on a few hundred to a few thousand images.
_BASE_: mp_polarmask_plus_R_50_FPN_1x.yaml
MODEL:
  BACKBONE:
    PRETRAINED: timm/resnet18.tv_in1k
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
  MP_POLARMASK:
    IN_FEATURES: [p3, p4, p5, p6]
    POSITIVES_PER_IMAGE: 24
    TOPK_CANDIDATES: auto  # no limit
    NMS_BOXES: turned
INPUT:
  MIN_SIZE_TRAIN: auto  # from the sizes of the images and their objects
  MAX_SIZE_TRAIN: auto
  MIN_SIZE_TEST: auto  # as in training
  MAX_SIZE_TEST: auto
  CROP_ZOOM: auto  # trains on crops if the objects are small
  SCALE_JITTER: (0.6, 1.25)
  COLOR_JITTER: 0.25
  MOSAIC: 0.5
  COPY_PASTE: 0.5
  QUARTER_TURNS: auto  # 0, because a rotation can change an object's class
DATASETS:
  TRAIN: ()
  TEST: ()
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
  NUM_WORKERS: auto  # from the device and the number of CPU cores
SOLVER:
  IMS_PER_BATCH: 8
  OPTIMIZER: muon
  BASE_LR: 0.002
  REFERENCE_BATCH: 8
  BACKBONE_LR_FACTOR: 0.1
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: auto  # min(100, MAX_ITER / 5)
  STEPS: ()
  MAX_ITER: auto  # SOLVER.EPOCHS passes over the data
  CHECKPOINT_PERIOD: 100
TEST:
  DETECTIONS_PER_IMAGE: auto  # no limit
  EVAL_PERIOD: auto  # max(100, MAX_ITER / 4)
