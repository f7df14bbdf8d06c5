_BASE_: mp_polarmask_R_101_DCN_1x.yaml
DATASETS:
  TRAIN: ("coco_2017_food_train",)
  TEST: ("coco_2017_food_val",)
MODEL:
  MP_POLARMASK:
    NUM_CLASSES: 10
SOLVER:
  STEPS: (8000, 11000)
  MAX_ITER: 12000
