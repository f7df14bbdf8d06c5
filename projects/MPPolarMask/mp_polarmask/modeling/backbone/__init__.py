"""Backbones. Importing `fpn` registers their builders in Detectron2's `BACKBONE_REGISTRY`."""

from .fpn import PolarFPN
from .timm_backbone import TimmBackbone
from .vit import VitBackbone

__all__ = ["PolarFPN", "TimmBackbone", "VitBackbone"]
