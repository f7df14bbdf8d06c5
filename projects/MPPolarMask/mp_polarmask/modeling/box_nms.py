"""Non-maximum suppression of candidates by the bounding boxes of their contours."""

import torch
from torch import Tensor

from ..ops import apply_batched_nms, get_ray_directions
from .polar_contours import compute_bounding_boxes

_ANGLE_COUNT = 6  # per 90 degrees
# Ratios of a rotated box's area to the axis-aligned box's. Below the first, a candidate's
# smallest box decides whether it is kept. Below the second, a box enters the NMS at its angle.
_MAX_DECIDING_AREA_RATIO = 0.5
_MAX_COMPETING_AREA_RATIO = 0.8
# Relative to a rotated box's length. Without it, duplicates of a thin object would not overlap.
_PADDING_RATIO = 0.04


def apply_axis_aligned_nms(
    vertices: Tensor, classes: Tensor, is_valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    """Apply per-class NMS to the axis-aligned boxes of K contours per image.

    Args:
        vertices: `(B, K, n, 2)`, sorted by descending score.
        classes: `(B, K)`.
        is_valid: `(B, K)`, False for padding.

    Returns:
        `(B, limit)`, the indices of the kept contours, padded with -1.
    """
    return apply_batched_nms(
        compute_bounding_boxes(vertices), classes, is_valid, iou_threshold, limit
    )


def apply_rotated_nms(
    vertices: Tensor, classes: Tensor, is_valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    """Like `apply_axis_aligned_nms`, but compare an elongated, slanted contour in rotated axes.

    Its axis-aligned box is mostly background, and overlaps the boxes of its neighbors.
    """
    count = is_valid.shape[1]
    device = is_valid.device
    angle_indices = torch.arange(_ANGLE_COUNT, device=device)
    axes = get_ray_directions(4 * _ANGLE_COUNT, device)[: 2 * _ANGLE_COUNT]
    if torch.compiler.is_exporting():  # OpenVINO may run a matrix product in bfloat16.
        projections = vertices[..., :1] * axes[:, 0] + vertices[..., 1:] * axes[:, 1]
    else:
        projections = vertices @ axes.T
    low = projections.amin(2).unflatten(2, (2, _ANGLE_COUNT)).mT  # (B, K, angles, 2)
    high = projections.amax(2).unflatten(2, (2, _ANGLE_COUNT)).mT
    sizes = high - low
    areas = sizes[..., 0] * sizes[..., 1]
    area_ratios = areas / areas[..., :1]
    min_ratios, best_angles = area_ratios.min(2, keepdim=True)
    padding = _PADDING_RATIO * sizes.amax(3, keepdim=True) * (angle_indices > 0)[:, None]

    # Each pair of a class and an angle is a separate NMS group.
    box_count = count * _ANGLE_COUNT
    boxes = torch.cat([low - padding, high + padding], 3).flatten(1, 2)
    groups = (classes[..., None] * _ANGLE_COUNT + angle_indices).flatten(1)
    is_competing = (area_ratios < _MAX_COMPETING_AREA_RATIO) | (angle_indices == 0)
    is_competing = (is_valid[..., None] & is_competing).flatten(1)
    kept_indices = apply_batched_nms(boxes, groups, is_competing, iou_threshold, box_count)
    keep_box = kept_indices.new_zeros(kept_indices.shape[0], box_count + 1)
    keep_box = keep_box.scatter(1, kept_indices + 1, 1)[:, 1:]  # Column 0 receives the padding.
    deciding_angles = best_angles * (min_ratios < _MAX_DECIDING_AREA_RATIO)
    keep = keep_box.unflatten(1, (count, _ANGLE_COUNT)).gather(2, deciding_angles)[..., 0]

    # Column 0 receives the suppressed candidates.
    result = keep.new_full((keep.shape[0], count + limit + 1), -1)
    indices = torch.arange(count, device=device).expand_as(keep)
    return result.scatter(1, keep * keep.cumsum(1), indices)[:, 1 : limit + 1]


BOX_NMS_FUNCTIONS = {"upright": apply_axis_aligned_nms, "turned": apply_rotated_nms}
