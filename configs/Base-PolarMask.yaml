# The paper's model on COCO, with Detectron2's 1x schedule.
MODEL:
  META_ARCHITECTURE: MPPolarMask
  MASK_ON: True
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_polar_resnet_fpn_backbone
    PRETRAINED: timm/resnet50.tv_in1k
  RESNETS:
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  MP_POLARMASK:
    MASK_NMS_THRESH: 0.68  # 0.7, minus a margin for the error of the sampled IoU
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: (640, 672, 704, 736, 768, 800)
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.01
  STEPS: (60000, 80000)
  MAX_ITER: 90000
  WEIGHT_DECAY_BIAS: 0.0
  CLIP_GRADIENTS: {ENABLED: True, CLIP_TYPE: norm, CLIP_VALUE: 35.0}
  CHECKPOINT_PERIOD: 1000
OUTPUT_DIR: output/run
VERSION: 2
# These values match torchvision's weights. They are marked as auto-selected, so training adapts them
# to other weights unless you set them.
CHOSEN:
  - [INPUT.FORMAT, RGB]
  - [MODEL.PIXEL_MEAN, [123.675, 116.28, 103.53]]
  - [MODEL.PIXEL_STD, [58.395, 57.12, 57.375]]
  - [MODEL.RESNETS.STRIDE_IN_1X1, False]
