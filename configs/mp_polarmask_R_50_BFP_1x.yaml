_BASE_: mp_polarmask_R_50_FPN_1x.yaml
MODEL:
  FPN:
    BALANCED: True
