"""Converts the dense features to and from the named intermediate tensors of an ONNX graph.

The export writes these tensors, and the ONNX backend cuts the graph at them.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .feature_locations import FeatureLocations
from .instance_decoder import Features
from .polar_head import DenseMaps

# Exported files contain these names, so they must not change.
FEATURE_NAMES = (
    "dense/class_logits",
    "dense/quality_logits",
    "dense/main_rays",
    "dense/offsets",
    "dense/aux_rays",
    "dense/features",
    "dense/fine_map",
    "dense/phi_map",
)


def flatten_features(features: Features) -> dict[str, Tensor]:
    """Return the non-empty tensors of `features` by name, with 4-D tensors in NHWC order."""
    maps = features.maps
    tensors = (
        maps.class_logits,
        maps.quality_logits,
        maps.main_rays,
        maps.offsets,
        maps.aux_rays,
        maps.features,
        features.fine_map,
        features.phi_map,
    )
    return {
        name: tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor
        for name, tensor in zip(FEATURE_NAMES, tensors, strict=True)
        if tensor is not None and tensor.shape[-1] > 0
    }


def unflatten_features(tensors: Mapping[str, Tensor], locations: FeatureLocations) -> Features:
    """Invert `flatten_features`. Other entries of `tensors` are ignored."""
    empty = torch.zeros(1, 1, 0)
    maps = DenseMaps(
        locations,
        class_logits=tensors["dense/class_logits"],
        quality_logits=tensors["dense/quality_logits"],
        main_rays=tensors["dense/main_rays"],
        offsets=tensors.get("dense/offsets", empty),
        aux_rays=tensors.get("dense/aux_rays", empty),
        features=tensors["dense/features"],
    )
    stride_4_map, embedding_map = (
        tensors[name].permute(0, 3, 1, 2) if name in tensors else None
        for name in ("dense/fine_map", "dense/phi_map")
    )
    return Features(maps, stride_4_map, embedding_map)


def compute_locations(
    image_size: Sequence[int], size_divisibility: int, strides: Sequence[int]
) -> FeatureLocations:
    """Return the feature locations of an image of `(height, width)` pixels before padding."""
    height, width = (round_up(length, size_divisibility) for length in image_size)
    levels = [
        (stride, (height + stride - 1) // stride, (width + stride - 1) // stride)
        for stride in strides
    ]
    return FeatureLocations.from_levels(levels, torch.device("cpu"))


def round_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple
