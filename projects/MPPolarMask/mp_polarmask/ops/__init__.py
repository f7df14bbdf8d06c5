"""Wrappers of the native operators. They take tensors, and depend on no config or model class."""

from . import fake_kernels  # noqa: F401
from .extension import HAS_CUDA_KERNELS
from .nms import apply_batched_nms
from .openmp import release_openmp_threads
from .packed_edges import MIN_RAY_LENGTH, PackedEdges, RayHits, get_ray_directions, trace_rle
from .point_sample import sample_points
from .rasterize import (
    RoIMaskLogits,
    compute_mask_boxes,
    convert_polygons_to_rle,
    rasterize_polygons,
    sample_polygons,
)
from .transfer import copy_to_device
from .winograd_conv import WinogradMode

__all__ = [
    "HAS_CUDA_KERNELS",
    "MIN_RAY_LENGTH",
    "PackedEdges",
    "RayHits",
    "RoIMaskLogits",
    "WinogradMode",
    "apply_batched_nms",
    "compute_mask_boxes",
    "convert_polygons_to_rle",
    "copy_to_device",
    "get_ray_directions",
    "rasterize_polygons",
    "release_openmp_threads",
    "sample_points",
    "sample_polygons",
    "trace_rle",
]
