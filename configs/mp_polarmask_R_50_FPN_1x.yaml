_BASE_: Base-PolarMask.yaml
