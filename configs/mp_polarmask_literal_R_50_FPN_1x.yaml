_BASE_: Base-PolarMask.yaml
MODEL:
  MP_POLARMASK:
    AUX_RAYS:
      STOP: farthest
      FROM_MAIN_MAP: True
