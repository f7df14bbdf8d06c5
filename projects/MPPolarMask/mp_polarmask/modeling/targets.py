"""Training targets that depend on the position of a center (Eq. 10 to 12)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..ops import PackedEdges, get_ray_directions
from .feature_locations import FeatureLocations, generate_box_points
from .ground_truth import GroundTruth, sample_masks_on_grid
from .losses import compute_mask_iou
from .polar_contours import compute_ray_ends, get_quadrant_signs

_QUADRANT_GRID_SIZE = 32


@dataclass
class RayTargets:
    """The target ray lengths of M positives, in pixels."""

    main_rays: Tensor  # (M, n)
    rays: Tensor  # (M, S, n)
    is_supervised: Tensor  # (M, S): whether a contour contributes to the loss


@dataclass
class Quadrants:
    """M masks, each split into four quadrants at an origin."""

    origins: Tensor  # (M, 2)
    boxes: Tensor  # (M, 4, 4): the intersection of each quadrant with the mask's box
    centers: Tensor  # (M, 4, 2): mass_m of Eq. 12, or the origin if the quadrant is empty
    is_nonempty: Tensor  # (M, 4)

    @classmethod
    def from_ground_truth(
        cls, ground_truth: GroundTruth, gt_indices: Tensor, origins: Tensor
    ) -> Self:
        """Split the masks with `(M,)` `gt_indices` at `(M, 2)` origins."""
        split_points = origins[:, None]
        low = ground_truth.boxes[gt_indices, None, :2]
        high = ground_truth.boxes[gt_indices, None, 2:]
        is_positive = get_quadrant_signs(origins.device) > 0
        starts = torch.where(is_positive, torch.maximum(low, split_points), low)
        ends = torch.where(is_positive, high, torch.minimum(high, split_points))
        boxes = torch.cat([starts, ends], -1)
        centers, is_nonempty = ground_truth.masks.compute_mass_centers(
            gt_indices, boxes, _QUADRANT_GRID_SIZE
        )
        centers = torch.where(is_nonempty[..., None], centers, split_points)
        return cls(origins, boxes, centers, is_nonempty)


def compute_polar_centerness(rays: Tensor) -> Tensor:
    """Return the root of the ratio of the shortest to the longest of `(..., n)` rays (Eq. 10)."""
    return (rays.amin(-1) / rays.amax(-1)).sqrt()


def compute_structure_centerness(
    masks: PackedEdges, gt_indices: Tensor, quadrants: Quadrants, ray_count: int
) -> Tensor:
    """Return the `(M,)` mean IoU of each mask's quadrants with their polar contours (Eq. 11).

    A quadrant's rays start at its center of mass, and stop at the boundary or at an axis.
    """
    device = gt_indices.device
    size = _QUADRANT_GRID_SIZE
    rays = masks.cast_rays(gt_indices, quadrants.centers, ray_count).farthest  # (M, 4, n)
    offsets = (quadrants.centers - quadrants.origins[:, None]).abs()[:, :, None]  # (M, 4, 1, 2)
    # (4, n, 2): the components of each ray direction that point toward the axes
    inward = -get_ray_directions(ray_count, device) * get_quadrant_signs(device)[:, None]
    axis_distances = torch.where(inward > 0, offsets / inward, torch.inf).amin(-1)
    polygons = compute_ray_ends(quadrants.centers, torch.minimum(rays, axis_distances)).flatten(
        0, 1
    )

    indices = torch.arange(len(polygons), device=device)
    boxes = quadrants.boxes.flatten(0, 1)
    contour_masks = PackedEdges.from_polygons(polygons).rasterize_rois(indices, boxes, size, size)
    gt_masks = masks.rasterize_rois(gt_indices, quadrants.boxes, size, size)
    return compute_mask_iou(contour_masks.view_as(gt_masks).flatten(2), gt_masks.flatten(2)).mean(1)


def sample_mask_targets(
    ground_truth: GroundTruth, gt_indices: Tensor, pred_boxes: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Sample M masks on a randomly shifted grid that covers their true and predicted boxes.

    Returns:
        The `(M, size * size, 2)` points, and the `(M, size * size)` mask values at them.
    """
    low = torch.minimum(ground_truth.boxes[gt_indices, :2], pred_boxes[:, :2])
    high = torch.maximum(ground_truth.boxes[gt_indices, 2:], pred_boxes[:, 2:])
    # The grid is one step larger than the boxes, so that it still covers them after the shift.
    steps = (high - low) / (size - 1)
    low = low - torch.rand_like(low) * steps
    boxes = torch.cat([low, low + size * steps], 1)
    gt_masks = ground_truth.masks.rasterize_rois(gt_indices, boxes, size, size).flatten(1)
    return generate_box_points(boxes, size), gt_masks


def find_crowd_locations(ground_truth: GroundTruth, locations: FeatureLocations) -> Tensor:
    """Return `(B, L)` flags: whether each location's center lies in a crowd region."""
    stride, height, width = locations.levels[0]
    x, y = (locations.points / stride).long().unbind(1)
    is_crowd = sample_masks_on_grid(ground_truth.crowd_masks, stride, height, width)
    return is_crowd[:, y.clamp(max=height - 1), x.clamp(max=width - 1)]
