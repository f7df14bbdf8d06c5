"""Output shapes and dtypes of the native operators, for tracing and `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from .extension import native


@torch.library.register_fake(native.rasterize_polygons.default)
def _rasterize_polygons(polygons: Tensor, height: int, width: int, *_: Any) -> Tensor:
    return polygons.new_empty((polygons.shape[0], height, width), dtype=torch.bool)


@torch.library.register_fake(native.compute_mask_boxes.default)
def _compute_mask_boxes(polygons: Tensor, *_: Any) -> Tensor:
    return polygons.new_empty((polygons.shape[0], 4))


@torch.library.register_fake(native.rasterize_rois.default)
def _rasterize_rois(
    edges: Tensor, offsets: Tensor, instance_indices: Tensor, boxes: Tensor, height: int, width: int
) -> Tensor:
    return edges.new_empty((instance_indices.shape[0], height, width), dtype=torch.bool)


@torch.library.register_fake(native.cast_rays.default)
def _cast_rays(
    edges: Tensor, offsets: Tensor, instance_indices: Tensor, origins: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    shape = (instance_indices.shape[0], directions.shape[0])
    return edges.new_empty(shape), edges.new_empty(shape)


@torch.library.register_fake(native.apply_batched_nms.default)
def _apply_batched_nms(
    boxes: Tensor, classes: Tensor, is_valid: Tensor, iou_threshold: float, max_detections: int
) -> Tensor:
    return classes.new_empty((boxes.shape[0], max_detections))


@torch.library.register_fake(native.sample_points.default)
def _sample_points(
    features: Tensor, batch_indices: Tensor, points: Tensor, use_bfloat16: bool
) -> Tensor:
    dtype = torch.bfloat16 if use_bfloat16 else torch.float32
    return features.new_empty((*points.shape[1:], features.shape[3]), dtype=dtype)


@torch.library.register_fake(native.sample_points_backward.default)
def _sample_points_backward(
    grad_output: Tensor, batch_indices: Tensor, points: Tensor, feature_shape: list[int]
) -> Tensor:
    return points.new_empty(feature_shape)
