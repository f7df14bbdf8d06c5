_BASE_: mp_polarmask_R_101_FPN_1x.yaml
MODEL:
  FPN:
    BALANCED: True
