# For objects that polar contours fit poorly: thin, curved, crossing or hollow ones. The rays only
# bound an object's convex hull, and the embedding mask head predicts the mask inside it.
_BASE_: finetune_R_18.yaml
MODEL:
  MP_POLARMASK:
    IN_FEATURES: [p3]
    ASSEMBLY: envelope
    ASSIGNER: covering
    POSITIVES_PER_IMAGE: 48
    NMS_THRESH: 0.7
    CARVING:
      ENABLED: True
      DIMENSIONS: 15
      LOSS_WEIGHT: 0.0
    REFINER:
      STEPS: []
INPUT:
  SCALE_JITTER: (0.8, 1.25)
  MOSAIC: 0.0
SOLVER:
  ITER_RANGE: (700, 30000)
