"""Labels in any format, their checks, and the way from a record to the model's input."""

from .catalog import register_data
from .coco_food import register_coco_food
from .dataset_mapper import PolarDatasetMapper
from .transforms import build_augmentations

register_coco_food()

__all__ = ["PolarDatasetMapper", "build_augmentations", "register_data"]
