"""Polar contours: a center, and the lengths of n rays at equal angles around it.

Config values and loss names call a polar contour a "star". M is the instance count, and S the
number of contours per instance.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops import get_ray_directions


def get_quadrant_signs(device: torch.device) -> Tensor:
    """Return the `(4, 2)` signs of Eq. 1: (+,+), (-,+), (-,-), (+,-)."""
    axes = get_ray_directions(4, device)
    return axes + axes.roll(-1, 0)


def compute_ray_ends(centers: Tensor, rays: Tensor) -> Tensor:
    """Convert `(..., 2)` centers and `(..., n)` ray lengths to `(..., n, 2)` points (Eq. 2)."""
    return centers[..., None, :] + rays[..., None] * get_ray_directions(rays.shape[-1], rays.device)


def compute_bounding_boxes(points: Tensor) -> Tensor:
    """Return the `(..., 4)` XYXY bounding boxes of `(..., K, 2)` points."""
    return torch.cat([points.amin(-2), points.amax(-2)], -1)


def fit_rays_to_boxes(centers: Tensor, rays: Tensor, boxes: Tensor) -> Tensor:
    """Stretch polar contours towards boxes, with one scale factor for each of the four sides.

    Args:
        centers: `(..., 2)`. A side that is under a pixel beyond its center counts as 1 pixel away.
        rays: `(..., n)`.
        boxes: `(..., 4)`, XYXY.

    Returns:
        The `(..., n)` distances from the centers to the stretched contours' vertices.
    """
    ends = rays[..., None] * get_ray_directions(rays.shape[-1], rays.device)
    low_scales = (centers - boxes[..., :2]).clamp(min=1) / -ends.amin(-2)
    high_scales = (boxes[..., 2:] - centers).clamp(min=1) / ends.amax(-2)
    scales = torch.where(ends < 0, low_scales[..., None, :], high_scales[..., None, :])
    return torch.linalg.vector_norm(ends * scales, dim=-1)


@dataclass
class PolarContours:
    """The polar contours of M instances, in pixels. Contour 0 is that of the main center."""

    centers: Tensor  # (M, S, 2)
    rays: Tensor  # (M, S, n)

    def compute_vertices(self) -> Tensor:
        """Return the `(M, S, n, 2)` end points of the rays."""
        return compute_ray_ends(self.centers, self.rays)

    def compute_boxes(self) -> Tensor:
        """Return the `(M, 4)` XYXY box around all contours of each instance."""
        return compute_bounding_boxes(self.compute_vertices().flatten(1, 2))


class ContourDistanceField:
    """The signed radial distance of fixed points to a union of contours with fixed centers.

    Between rays r and r', a contour's edge is straight, so the inverse of its radius is a weighted
    sum of 1/r and 1/r'. The weights depend only on the angle, and are reused for any ray lengths.
    """

    def __init__(self, centers: Tensor, points: Tensor, ray_count: int) -> None:
        """Precompute the weights for `(M, S, 2)` centers and `(M, K, 2)` points."""
        x, y = (points[:, None, :, axis] - centers.detach()[:, :, None, axis] for axis in (0, 1))
        self.angle_step = 2 * math.pi / ray_count
        self.center_distances = torch.hypot(x, y)  # (M, S, K)
        # In units of angle_step. Adding a full circle makes it positive without a modulo.
        angles = torch.atan2(y, x).nan_to_num_().div_(self.angle_step).add_(ray_count)
        self.sector_indices = angles.long()
        sector_angles = angles.frac_().mul_(self.angle_step)
        self.start_weights = (self.angle_step - sector_angles).sin_()
        self.end_weights = sector_angles.sin_()

    def compute_signed_distance(self, rays: Tensor) -> Tensor:
        """Return the maximum over the contours of radius minus distance to the center.

        Args:
            rays: `(M, S, n)`.

        Returns:
            `(M, K)`, in pixels, positive inside the union.
        """
        start_inverses = (rays * math.sin(self.angle_step)).reciprocal().repeat(1, 1, 2)
        end_inverses = start_inverses.roll(-1, -1)
        with torch.no_grad():
            inverse_radii = start_inverses.gather(2, self.sector_indices).mul_(self.start_weights)
            inverse_radii.addcmul_(end_inverses.gather(2, self.sector_indices), self.end_weights)
            distances = inverse_radii.reciprocal_().sub_(self.center_distances)
            max_distances, contour_indices = distances.max(1, keepdim=True)
        if not rays.requires_grad:
            return max_distances[:, 0]

        # Only the contour with the maximum has a gradient, so only it is recomputed with autograd.
        sector_indices = self.sector_indices.gather(1, contour_indices)
        flat_indices = (contour_indices * start_inverses.shape[2] + sector_indices)[:, 0]
        start_weights, end_weights, center_distances = (
            values.gather(1, contour_indices)[:, 0]
            for values in (self.start_weights, self.end_weights, self.center_distances)
        )
        start_terms = start_inverses.flatten(1).gather(1, flat_indices) * start_weights
        end_terms = end_inverses.flatten(1).gather(1, flat_indices) * end_weights
        return 1 / (start_terms + end_terms) - center_distances


def compute_hull_depth(centers: Tensor, rays: Tensor, points: Tensor) -> Tensor:
    """Return the signed distance of points to convex hulls that are given by support values.

    A hull is bounded by the lines that cross each ray's end at a right angle.

    Args:
        centers: `(M, 2)`.
        rays: `(M, n)`, the support values relative to the centers.
        points: `(M, K, 2)`.

    Returns:
        `(M, K)`, in pixels, positive inside.
    """
    directions = get_ray_directions(rays.shape[-1], rays.device)
    return torch.matmul(centers[:, None] - points, directions.T).add_(rays[:, None]).amin(-1)
