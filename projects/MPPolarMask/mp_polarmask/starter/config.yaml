# Spelled out, so that the weights keep fitting when a recipe changes.
MODEL:
  META_ARCHITECTURE: MPPolarMask
  MASK_ON: True
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_timm_fpn_backbone
    FREEZE_AT: 0
  TIMM:
    NAME: mobilenetv3_large_100.ra_in1k
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 64
  MP_POLARMASK:
    NUM_CLASSES: 1
    CLASS_NAMES: [person]
    CATEGORY_IDS: [1]
    IN_FEATURES: [p3, p4, p5, p6]
    HEAD: {WIDTH: 64, NUM_CONVS: 2}
    ASSEMBLY: union
    FINE_MAP: {WIDTH: 16}
    REFINER: {STEPS: [0.2, 0.07], WIDTH: 32, RESCORE: True}
    SCORE_THRESH_PREDICT: 0.5737
    TOPK_CANDIDATES: -1
INPUT:
  FORMAT: RGB
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 320
  TRAINED_SIDES: [512, 512]
  TRAINED_ZOOM: 0.625
  TRAINED_OBJECT_SIDES: [155, 319]
TEST:
  DETECTIONS_PER_IMAGE: -1
