_BASE_: mp_polarmask_R_50_FPN_1x.yaml
MODEL:
  RESNETS:
    DEFORM_ON_PER_STAGE: [False, True, True, True]
