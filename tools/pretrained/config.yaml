# Written by tools/train_starter.py.
INPUT:
  FORMAT: RGB
  MAX_SIZE_TEST: 512
  MIN_SIZE_TEST: 512
  TRAINED_OBJECT_COUNT: 23
  TRAINED_OBJECT_SIDES: [38.2, 346.0]
  TRAINED_SIDES: [384, 384]
  TRAINED_ZOOM: 0.917
MODEL:
  BACKBONE: {FREEZE_AT: 3, NAME: build_vit_fpn_backbone}
  FPN:
    IN_FEATURES: [res3, res4, res5]
    OUT_CHANNELS: 128
  MASK_ON: true
  META_ARCHITECTURE: MPPolarMask
  MP_POLARMASK:
    ASSEMBLY: union
    ASSIGNER: dynamic
    CATEGORY_IDS: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
      25, 27, 28, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41, 42, 43, 44, 46, 47, 48, 49, 50, 51, 52,
      53, 54, 55, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65, 67, 70, 72, 73, 74, 75, 76, 77, 78, 79, 80,
      81, 82, 84, 85, 86, 87, 88, 89, 90]
    CLASS_NAMES: [person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
      fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,
      zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball,
      kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup,
      fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut,
      cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
      cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
      hair drier, toothbrush]
    HEAD: {NUM_CONVS: 2, WIDTH: 128}
    IN_FEATURES: [p3, p4, p5, p6]
    LOSS: {CLASS_WEIGHT: 2.0, MASK_GRID: 28, MASK_WEIGHT: 2.0, STAR_WEIGHT: 0.5}
    MASK_NMS_THRESH: 0.68
    NMS_BOXES: turned
    POSITIVES_PER_IMAGE: 12
    QUALITY: mask_iou
    REFINER:
      FIRST_ROUND_PASSES: 2
      RESCORE: true
      STEPS: [0.2, 0.07]
    SCORE_THRESH_PREDICT: 0.487
    TOPK_CANDIDATES: -1
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    DEPTH: 18
    OUT_FEATURES: [res2, res3, res4, res5]
    RES2_OUT_CHANNELS: 64
    STRIDE_IN_1X1: false
  VIT: {NAME: timm/vit_small_patch14_dinov2.lvd142m, TOKEN_STRIDE: 16, TRAINED_BLOCKS: 0}
TEST: {DETECTIONS_PER_IMAGE: -1}
