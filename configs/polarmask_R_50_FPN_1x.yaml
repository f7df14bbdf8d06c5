_BASE_: Base-PolarMask.yaml
MODEL:
  MP_POLARMASK:
    ASSEMBLY: star
    QUALITY: polar
