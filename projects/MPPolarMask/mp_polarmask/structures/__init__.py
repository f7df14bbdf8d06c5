"""Mask containers shared by data loading, the model and the output writers."""

from .edge_masks import EdgeMasks
from .edges import clip_edges, extract_edges
from .lazy_masks import LazyMasks
from .rle import RleList, compress_rle, convert_mask_to_rle

__all__ = [
    "EdgeMasks",
    "LazyMasks",
    "RleList",
    "clip_edges",
    "compress_rle",
    "convert_mask_to_rle",
    "extract_edges",
]
