"""The paper's losses (Eq. 7). Each contour's target rays are cast from its predicted center."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode, configurable
from detectron2.utils import comm
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from ..config import get_option
from ..ops import get_ray_directions
from .ground_truth import GroundTruth
from .label_assignment import Positives
from .losses import (
    compute_center_loss,
    compute_polar_iou_loss,
    compute_quality_loss,
    compute_weighted_mean,
)
from .mask_criterion import MaskCriterion
from .polar_contours import fit_rays_to_boxes
from .polar_head import DenseMaps, Proposals
from .targets import (
    Quadrants,
    RayTargets,
    compute_polar_centerness,
    compute_structure_centerness,
    find_crowd_locations,
)

_HULL_MARGIN = 4  # pixels
_MIN_LOSS_WEIGHT = 0.02  # Gives positives of quality 0 a gradient.


class Criterion:
    """Computes the classification, quality, center and ray losses."""

    @configurable
    def __init__(
        self,
        *,
        quality: str,
        first_aux_star: int,
        aux_ray_stop: str = "first_exit",
        supervises_outside_centers: bool = False,
        uses_hulls: bool = False,
        masks: MaskCriterion | None = None,
        class_weight: float = 1.0,
        focal_alpha: float = 0.25,
        focal_gamma: float = 2.0,
        center_beta: float = 0.1,
        star_weight: float = 1.0,
    ) -> None:
        """
        Args:
            quality: the target of the quality logit: "polar", "structure" or "mask_iou".
            first_aux_star: as in `MPHead`.
            aux_ray_stop: where an auxiliary ray's target ends: "first_exit" or "farthest".
            supervises_outside_centers: also supervise contours whose center is outside their mask.
            uses_hulls: the rays regress the support function of the mask's convex hull.
            masks: computes the losses on masks, and the IoU for quality "mask_iou".
            center_beta: where the center loss changes from quadratic to linear, in strides.
            star_weight: the weight of the Polar IoU losses other than L_reg.
        """
        get_option("QUALITY", quality, dict.fromkeys(["polar", "structure", "mask_iou"]))
        stop_options = {"first_exit": True, "farthest": False}
        self.quality = quality
        self.first_aux_contour = first_aux_star
        self.stops_at_first_exit = get_option("AUX_RAYS.STOP", aux_ray_stop, stop_options)
        self.supervises_outside_centers = supervises_outside_centers
        self.uses_hulls = uses_hulls
        self.mask_criterion = masks
        self.class_weight = class_weight
        self.focal_loss = partial(sigmoid_focal_loss, alpha=focal_alpha, gamma=focal_gamma)
        self.center_beta = center_beta
        self.contour_weight = star_weight

    @classmethod
    def from_config(cls, cfg: CfgNode, first_aux_contour: int) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        # The mask head removes holes, so a contour that spans them may also start in one.
        spans_holes = model_cfg.CARVING.ENABLED and model_cfg.AUX_RAYS.STOP == "farthest"
        return {
            "quality": model_cfg.QUALITY,
            "first_aux_star": first_aux_contour,
            "aux_ray_stop": model_cfg.AUX_RAYS.STOP,
            "supervises_outside_centers": spans_holes,
            "uses_hulls": model_cfg.ASSEMBLY == "envelope",
            "masks": MaskCriterion(cfg) if MaskCriterion.is_needed(cfg) else None,
            "class_weight": model_cfg.LOSS.CLASS_WEIGHT,
            "focal_alpha": model_cfg.LOSS.FOCAL_ALPHA,
            "focal_gamma": model_cfg.LOSS.FOCAL_GAMMA,
            "center_beta": model_cfg.LOSS.CENTER_BETA,
            "star_weight": model_cfg.LOSS.STAR_WEIGHT,
        }

    def compute_class_loss(
        self, maps: DenseMaps, ground_truth: GroundTruth, positives: Positives
    ) -> Tensor:
        """Return L_cls, the focal loss per positive. Negatives in crowd regions are ignored."""
        gt_classes = ground_truth.classes[positives.gt_indices]
        indices = (positives.batch_indices, positives.location_indices, gt_classes)
        labels = positives.is_valid.float()
        targets = torch.zeros_like(maps.class_logits).index_put_(indices, labels, accumulate=True)
        is_supervised = ~find_crowd_locations(ground_truth, maps.locations) | targets.any(-1)
        loss = (self.focal_loss(maps.class_logits, targets).sum(-1) * is_supervised).sum()
        positive_count = labels.sum()
        if comm.get_world_size() > 1:
            dist.all_reduce(positive_count)
        return self.class_weight * loss / (positive_count / comm.get_world_size()).clamp(min=1)

    def compute_extent_loss(
        self, maps: DenseMaps, ground_truth: GroundTruth, positives: Positives
    ) -> Tensor:
        """Return L_reg for instances that have only a box.

        The target is the predicted main contour, stretched to the box, so no shape is imposed.
        """
        rays = maps.decode_main_rays(positives.batch_indices, positives.location_indices)
        centers = maps.locations.points[positives.location_indices]
        boxes = ground_truth.boxes[positives.gt_indices]
        loss = compute_polar_iou_loss(rays, fit_rays_to_boxes(centers, rays.detach(), boxes))
        return compute_weighted_mean(loss, positives.is_valid)

    def compute_ray_targets(
        self, ground_truth: GroundTruth, positives: Positives, proposals: Proposals
    ) -> RayTargets:
        """Measure each positive's instance from the centers of its proposal."""
        centers = proposals.centers
        ray_count = proposals.main_rays.shape[-1]
        if self.uses_hulls:
            center_projections = centers @ get_ray_directions(ray_count, centers.device).T
            support_values = ground_truth.compute_support_values(ray_count)[
                positives.gt_indices, None
            ]
            rays = (support_values - center_projections).clamp(min=0) + _HULL_MARGIN
            return RayTargets(rays[:, 0], rays, positives.is_valid[:, None])
        hits = ground_truth.masks.cast_rays(positives.gt_indices, centers, ray_count)
        is_main = torch.arange(centers.shape[1], device=centers.device) < self.first_aux_contour
        aux_rays = hits.first_exit if self.stops_at_first_exit else hits.farthest
        return RayTargets(
            main_rays=hits.farthest[:, 0],
            rays=torch.where(is_main[:, None], hits.farthest, aux_rays),
            is_supervised=hits.is_inside | is_main | self.supervises_outside_centers,
        )

    def compute_polar_losses(
        self,
        maps: DenseMaps,
        ground_truth: GroundTruth,
        positives: Positives,
        proposals: Proposals,
        targets: RayTargets,
        mask_ious: Tensor | None,
    ) -> dict[str, Tensor]:
        """Return L_reg, L_sc, L_ac, and the Polar IoU loss of the contours at every ray stage.

        Args:
            mask_ious: `(M,)`, from the mask criterion if there is one.
        """
        gt_indices = positives.gt_indices
        centers = proposals.centers
        has_aux_centers = centers.shape[1] > 1
        if has_aux_centers or self.quality == "structure":
            quadrants = Quadrants.from_ground_truth(
                ground_truth, gt_indices, centers[:, 0].detach()
            )
        if mask_ious is not None and self.quality == "mask_iou":
            quality = mask_ious
        elif self.quality == "structure":
            ray_count = targets.rays.shape[-1]
            quality = compute_structure_centerness(
                ground_truth.masks, gt_indices, quadrants, ray_count
            )
        else:
            quality = compute_polar_centerness(targets.main_rays)
        weights = positives.is_valid.float()
        if not self.uses_hulls:
            weights = (quality + _MIN_LOSS_WEIGHT) * weights

        main_loss = compute_polar_iou_loss(proposals.main_rays, targets.main_rays)
        quality_logits = maps.quality_logits[positives.batch_indices, positives.location_indices]
        losses = {
            "loss_reg": compute_weighted_mean(main_loss, weights),
            "loss_quality": compute_quality_loss(quality_logits, quality, positives.is_valid),
        }
        if has_aux_centers:
            strides = maps.locations.strides[positives.location_indices][:, None, None]
            loss = compute_center_loss(
                centers[:, 1:] / strides, quadrants.centers / strides, self.center_beta
            )
            losses["loss_centers"] = compute_weighted_mean(loss.mean(1), weights)
        contour_weights = weights[:, None] * targets.is_supervised
        for stage, rays in enumerate(proposals.ray_stages):
            start = 0 if stage else self.first_aux_contour  # L_reg covers the unrefined main rays.
            if start < rays.shape[1]:
                loss = compute_polar_iou_loss(rays, targets.rays)[:, start:]
                mean_loss = compute_weighted_mean(loss, contour_weights[:, start:])
                losses[f"loss_stars_{stage}"] = self.contour_weight * mean_loss
        return losses
