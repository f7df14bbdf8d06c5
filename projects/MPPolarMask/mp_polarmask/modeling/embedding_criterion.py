"""The losses of the embedding mask head: foreground, instance mask and embedding."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor

from ..config import get_option
from .ground_truth import GroundTruth, sample_masks_on_grid
from .label_assignment import Positives
from .losses import compute_dice_loss, compute_mask_iou, compute_weighted_mean
from .mask_head import EmbeddingMaskHead
from .polar_contours import compute_bounding_boxes
from .polar_head import Proposals
from .semiconv import compute_margin_loss, compute_pull_loss

_SAMPLES_PER_IMAGE = 4096
_SAMPLES_PER_POSITIVE = 384
_MARGIN_LOSS_SAMPLES = 48  # That loss compares every pair, so few samples suffice.
_FOREGROUND_LOSS_WEIGHT = 2.0
_INSTANCE_LOSS_WEIGHT = 2


class EmbeddingCriterion:
    """Computes the mask head's losses at randomly sampled foreground locations."""

    @configurable
    def __init__(self, *, loss: str = "pull", weight: float = 0.2, margin: float = 0.5) -> None:
        """
        Args:
            loss: the auxiliary loss on the embeddings, "pull" or "margin".
            weight: its weight. 0 disables it.
            margin: the margin of the "margin" loss.
        """
        self.uses_margin_loss = get_option("CARVING.LOSS", loss, {"pull": False, "margin": True})
        self.weight = weight
        self.margin = margin

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        head_cfg = cfg.MODEL.MP_POLARMASK.CARVING
        return {"loss": head_cfg.LOSS, "weight": head_cfg.LOSS_WEIGHT, "margin": head_cfg.MARGIN}

    def __call__(
        self,
        ground_truth: GroundTruth,
        positives: Positives,
        proposals: Proposals,
        polygons: Tensor,
        mask_head: EmbeddingMaskHead,
        phi_map: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the `(M,)` IoU of the predicted masks at the samples, and the losses by name."""
        batch_indices = positives.batch_indices
        stride = mask_head.stride
        height, width = phi_map.shape[-2:]
        foreground_logits = mask_head.compute_foreground_map(phi_map)
        gt_foreground = sample_masks_on_grid(ground_truth.foreground_masks, stride, height, width)
        pred_boxes = compute_bounding_boxes(polygons.detach().flatten(1, 2))
        gt_boxes = ground_truth.boxes[positives.gt_indices]
        low = pred_boxes[:, :2].minimum(gt_boxes[:, :2])
        high = pred_boxes[:, 2:].maximum(gt_boxes[:, 2:])
        coordinates, is_sampled = _sample_locations(
            gt_foreground | (foreground_logits > 0),
            batch_indices,
            torch.cat([low, high], 1) / stride,
        )
        x, y = coordinates.unbind(-1)
        gt_masks = sample_masks_on_grid(ground_truth.masks, stride, height, width)
        targets = gt_masks[positives.gt_indices[:, None], y, x] & is_sampled  # (M, K)

        seeds = mask_head.compute_seeds(
            phi_map, batch_indices, proposals.contours, proposals.mean_radii, proposals.features
        )
        embeddings, seed_logits = mask_head.gather_embeddings(phi_map, batch_indices, coordinates)
        points = (coordinates + 0.5) * stride
        prior_logits = mask_head.compute_prior_logits(
            proposals.contours, proposals.mean_radii, points
        )
        logits = mask_head.compute_affinity_logits(seeds, embeddings, prior_logits)
        is_in_box = ((points > pred_boxes[:, None, :2]) & (points < pred_boxes[:, None, 2:])).all(
            -1
        )
        is_foreground = mask_head.compute_foreground_logits(seed_logits) > 0
        pred_masks = (logits > 0) & is_foreground & is_in_box & is_sampled

        losses = {}
        weights = is_sampled.float()
        if mask_head.uses_hulls:
            foreground_loss = _compute_foreground_loss(foreground_logits, ground_truth, stride)
            losses["loss_foreground"] = _FOREGROUND_LOSS_WEIGHT * foreground_loss
            # The foreground loss localizes boundaries, so the adjacent background is ignored here.
            dilated = F.max_pool2d(gt_foreground.float(), 3, stride=1, padding=1) > 0
            weights = weights * ~(dilated & ~gt_foreground)[batch_indices[:, None], y, x]
        cross_entropy = F.binary_cross_entropy_with_logits(
            logits, targets.float(), weights, reduction="none"
        )
        cross_entropy = cross_entropy.sum(1) / weights.sum(1).clamp(min=1)
        dice_loss = compute_dice_loss(logits.sigmoid() * weights, targets)
        instance_loss = compute_weighted_mean(dice_loss + cross_entropy, positives.is_valid)
        losses["loss_carve"] = _INSTANCE_LOSS_WEIGHT * instance_loss
        if self.weight:
            loss = self._compute_embedding_loss(embeddings.psi, targets)
            losses["loss_embedding"] = self.weight * compute_weighted_mean(loss, positives.is_valid)
        return compute_mask_iou(pred_masks, targets), losses

    def _compute_embedding_loss(self, psi: Tensor, targets: Tensor) -> Tensor:
        if self.uses_margin_loss:
            count = _MARGIN_LOSS_SAMPLES
            return compute_margin_loss(psi[:, :count], targets[:, :count], self.margin)
        return compute_pull_loss(psi, targets)


def _sample_locations(
    is_eligible: Tensor, batch_indices: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample up to K eligible locations in each box, from one random pool per image.

    Args:
        is_eligible: `(B, height, width)`.
        batch_indices: `(M,)`.
        boxes: `(M, 4)`, XYXY on the map.

    Returns:
        `(M, K, 2)` integer x and y, and `(M, K)` flags that are False for padding.
    """
    width = is_eligible.shape[2]
    is_eligible = is_eligible.flatten(1)
    random_keys = torch.rand_like(is_eligible, dtype=torch.float32) + is_eligible
    pool_keys, pool_indices = random_keys.topk(min(_SAMPLES_PER_IMAGE, random_keys.shape[1]), 1)
    x = (pool_indices % width).short()[batch_indices]
    y = (pool_indices // width).short()[batch_indices]
    left, top, right, bottom = boxes.nan_to_num().clamp(-1, 2**15 - 1).short()[..., None].unbind(1)
    is_in_box = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    # The pool is in random order, so its first K matches are a uniform sample.
    ranks = ((pool_keys >= 1)[batch_indices] & is_in_box).cumsum(1, dtype=torch.int32)
    sample_ranks = torch.arange(1, _SAMPLES_PER_POSITIVE + 1, dtype=torch.int32, device=x.device)
    indices = torch.searchsorted(ranks, sample_ranks.repeat(len(ranks), 1))
    is_sampled = indices < ranks.shape[1]
    indices = indices.clamp(max=ranks.shape[1] - 1)
    return torch.stack([x.gather(1, indices), y.gather(1, indices)], -1).long(), is_sampled


def _compute_foreground_loss(logits: Tensor, ground_truth: GroundTruth, stride: int) -> Tensor:
    """Return the Dice and cross-entropy loss of `(B, height, width)` logits, ignoring crowds.

    The logits are upsampled to input pixels, as they are for the final masks.
    """
    logits = F.interpolate(logits[:, None], scale_factor=stride, mode="bilinear")[:, 0]
    _, height, width = logits.shape
    is_foreground = sample_masks_on_grid(ground_truth.foreground_masks, 1, height, width)
    is_crowd = sample_masks_on_grid(ground_truth.crowd_masks, 1, height, width)
    weights = (is_foreground | ~is_crowd).flatten().float()
    logits = logits.flatten()
    targets = is_foreground.flatten().float()
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
    area = targets.sum().clamp(min=0.01 * len(targets))
    return compute_dice_loss(logits.sigmoid() * weights, targets) + cross_entropy / (2 * area)
