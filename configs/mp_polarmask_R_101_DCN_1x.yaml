_BASE_: mp_polarmask_R_101_FPN_1x.yaml
MODEL:
  RESNETS:
    DEFORM_ON_PER_STAGE: [False, True, True, True]
