"""Batched box NMS with a fixed output size."""

import torch
from torch import Tensor
from torchvision.ops import nms

from .extension import native


def apply_batched_nms(
    boxes: Tensor, classes: Tensor, is_valid: Tensor, iou_threshold: float, max_detections: int
) -> Tensor:
    """Apply greedy NMS per image and class. No value is read from a GPU.

    Args:
        boxes: `(B, K, 4)`, XYXY, sorted by descending score.
        classes: `(B, K)`.
        is_valid: `(B, K)`. Invalid candidates are ignored.
        iou_threshold: a box is suppressed if its IoU with a kept box exceeds this.
        max_detections: per image.

    Returns:
        The `(B, max_detections)` indices of the kept candidates in order, padded with -1.
    """
    if not torch.compiler.is_exporting():
        return native.apply_batched_nms(boxes, classes, is_valid, iou_threshold, max_detections)
    # An exported graph has a batch size of 1, and only standard operators.
    boxes, classes, is_valid = boxes[0], classes[0], is_valid[0]
    ranks = torch.arange(is_valid.shape[0])
    # Not every runtime supports empty tensors, so candidate 0 is always included.
    indices = (is_valid | (ranks == 0)).nonzero()[:, 0]
    torch._check(indices.shape[0] >= 1)
    boxes = boxes[indices].reshape(-1, 4)
    class_offsets = classes[indices, None] * (boxes.max() - boxes.min() + 1)
    # If candidate 0 is invalid, it gets the lowest score and so suppresses nothing.
    scores = torch.where(is_valid, is_valid.shape[0] - ranks, 0)[indices].float()
    kept_indices = indices[nms(boxes + class_offsets, scores, iou_threshold)]
    kept_indices = torch.where(is_valid[kept_indices], kept_indices, -1)
    padding = kept_indices.new_full((max_detections,), -1)
    return torch.cat([kept_indices, padding])[None, torch.arange(max_detections)]
