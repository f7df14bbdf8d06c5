"""Losses on the mask, the union of the contours, sampled on a grid around each positive."""

from typing import Any

from detectron2.config import CfgNode, configurable
from torch import Tensor

from ..errors import UserError
from .embedding_criterion import EmbeddingCriterion
from .ground_truth import GroundTruth
from .label_assignment import Positives
from .losses import compute_dice_loss, compute_mask_iou, compute_quality_loss, compute_weighted_mean
from .mask_head import EmbeddingMaskHead
from .polar_contours import ContourDistanceField
from .polar_head import Proposals
from .targets import RayTargets, sample_mask_targets

_RELATIVE_TEMPERATURE = 0.02  # of the soft boundary, relative to the square root of the box area


class MaskCriterion:
    """Computes the Dice loss of the contours, the mask head's losses and the rescoring loss."""

    @staticmethod
    def is_needed(cfg: CfgNode) -> bool:
        """Return whether any loss or target of `cfg` depends on the predicted masks."""
        model_cfg = cfg.MODEL.MP_POLARMASK
        settings = [
            model_cfg.LOSS.MASK_WEIGHT,
            model_cfg.REFINER.RESCORE,
            model_cfg.CARVING.ENABLED,
        ]
        return any(settings) or model_cfg.QUALITY == "mask_iou"

    @configurable
    def __init__(
        self,
        *,
        weight: float,
        grid_size: int,
        embedding_criterion: EmbeddingCriterion | None = None,
    ) -> None:
        """
        Args:
            weight: the weight of the contours' Dice loss. 0 disables it.
            grid_size: the number of sample points along each axis of a box.
            embedding_criterion: used if the model has a mask head.
        """
        self.weight = weight
        self.grid_size = grid_size
        self.embedding_criterion = embedding_criterion or EmbeddingCriterion()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        if model_cfg.ASSEMBLY == "sequence":
            raise UserError(
                'LOSS.MASK_WEIGHT, QUALITY "mask_iou", REFINER.RESCORE and CARVING.ENABLED do not '
                'support ASSEMBLY "sequence". Set MODEL.MP_POLARMASK.ASSEMBLY to "union".'
            )
        return {
            "weight": model_cfg.LOSS.MASK_WEIGHT,
            "grid_size": model_cfg.LOSS.MASK_GRID,
            "embedding_criterion": EmbeddingCriterion(cfg),
        }

    def __call__(
        self,
        ground_truth: GroundTruth,
        positives: Positives,
        proposals: Proposals,
        targets: RayTargets,
        polygons: Tensor,
        mask_head: EmbeddingMaskHead | None,
        phi_map: Tensor | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the `(M,)` IoU of the final masks with their targets, and the losses by name."""
        losses: dict[str, Tensor] = {}
        if mask_head is None or not mask_head.uses_hulls:
            filled_rays = None if mask_head is None else targets.rays
            ious, losses = self._compute_contour_losses(
                ground_truth, positives, proposals, filled_rays
            )
        if mask_head is not None and phi_map is not None:
            ious, mask_head_losses = self.embedding_criterion(
                ground_truth, positives, proposals, polygons, mask_head, phi_map
            )
            losses |= mask_head_losses
        if (logits := proposals.refined_quality_logits) is not None:
            losses["loss_rescore"] = compute_quality_loss(logits, ious, positives.is_valid)
        return ious, losses

    def _compute_contour_losses(
        self,
        ground_truth: GroundTruth,
        positives: Positives,
        proposals: Proposals,
        filled_rays: Tensor | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the IoU of the last ray stage, and the Dice loss of every stage.

        Args:
            filled_rays: `(M, S, n)` target rays whose area is added to the target masks. That fills
                the holes that the mask head removes later.
        """
        gt_indices = positives.gt_indices
        contours = proposals.contours
        points, gt_masks = sample_mask_targets(
            ground_truth, gt_indices, contours.compute_boxes().detach(), self.grid_size
        )
        field = ContourDistanceField(contours.centers, points, contours.rays.shape[-1])
        distances = [field.compute_signed_distance(rays) for rays in proposals.ray_stages]
        if filled_rays is not None:
            gt_masks = gt_masks | (field.compute_signed_distance(filled_rays) > 0)
        box_sizes = ground_truth.boxes[gt_indices, 2:] - ground_truth.boxes[gt_indices, :2]
        temperature = _RELATIVE_TEMPERATURE * box_sizes.prod(1, keepdim=True).clamp(min=1).sqrt()
        losses = {}
        for stage, distance in enumerate(distances if self.weight else []):
            loss = compute_dice_loss((distance / temperature).sigmoid(), gt_masks)
            mean_loss = compute_weighted_mean(loss, positives.is_valid)
            losses[f"loss_mask_{stage}"] = self.weight * mean_loss
        return compute_mask_iou(distances[-1] > 0, gt_masks), losses
