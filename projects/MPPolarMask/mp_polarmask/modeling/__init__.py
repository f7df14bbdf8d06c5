"""The model and its components. Importing this package fills Detectron2's registries."""

from .backbone import PolarFPN, TimmBackbone, VitBackbone
from .candidate_selection import Decoder
from .criterion import Criterion
from .embedding_criterion import EmbeddingCriterion
from .mask_criterion import MaskCriterion
from .mask_head import ContourMaskHead, EmbeddingMaskHead
from .meta_arch import MPPolarMask
from .polar_head import POLAR_HEAD_REGISTRY, MPHead
from .ray_refiner import FineMap, Refiner

__all__ = [
    "POLAR_HEAD_REGISTRY",
    "ContourMaskHead",
    "Criterion",
    "Decoder",
    "EmbeddingCriterion",
    "EmbeddingMaskHead",
    "FineMap",
    "MPHead",
    "MPPolarMask",
    "MaskCriterion",
    "PolarFPN",
    "Refiner",
    "TimmBackbone",
    "VitBackbone",
]
