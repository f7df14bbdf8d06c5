"""Loss functions and overlap measures. Unless stated otherwise, they reduce the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_polar_iou(rays: Tensor, target: Tensor) -> Tensor:
    """Return the Polar IoU of two sets of `(..., n)` ray lengths around the same center."""
    return torch.minimum(rays, target).sum(-1) / torch.maximum(rays, target).sum(-1)


def compute_polar_iou_loss(rays: Tensor, target: Tensor) -> Tensor:
    """Return the negative logarithm of the Polar IoU (Eq. 9)."""
    return -compute_polar_iou(rays, target).log()


def compute_center_loss(centers: Tensor, target: Tensor, beta: float) -> Tensor:
    """Return the smooth L1 loss of the distance between `(..., 2)` points.

    With `beta` 1, this is Eq. 14 and 15.
    """
    distance = torch.linalg.vector_norm(centers - target, dim=-1)
    return F.smooth_l1_loss(distance, torch.zeros_like(distance), reduction="none", beta=beta)


def compute_dice_loss(probabilities: Tensor, target: Tensor) -> Tensor:
    """Return the Dice loss of `(..., K)` masks, with a smoothing term of 1."""
    intersection = (probabilities * target).sum(-1)
    return 1 - (2 * intersection + 1) / (probabilities.sum(-1) + target.sum(-1) + 1)


def compute_quality_loss(logits: Tensor, target: Tensor, is_valid: Tensor) -> Tensor:
    """Return L_sc: the mean binary cross-entropy of the valid ones of `(M,)` quality logits."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return compute_weighted_mean(cross_entropy, is_valid)


def compute_mask_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of `(..., K)` boolean masks, which is 0 if both are empty."""
    return (first & second).sum(-1) / (first | second).sum(-1).clamp(min=1)


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of all elements.

    If all weights are 0, the result is 0 and stays in the autograd graph, as DDP requires.
    """
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)
