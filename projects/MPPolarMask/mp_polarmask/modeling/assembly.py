"""Assembles polar contours into the `(M, P, V, 2)` polygons whose union is an instance's mask."""

import math

import torch
from torch import Tensor

from .polar_contours import PolarContours

# In ray steps. A point on the limit of an arc counts as inside it, regardless of rounding.
_ANGLE_TOLERANCE = 1e-4


def assemble_union(contours: PolarContours) -> Tensor:
    """Return one polygon per contour, `(M, S, n, 2)`."""
    return contours.compute_vertices()


def assemble_dilated_polygons(contours: PolarContours) -> Tensor:
    """Extend every ray by its contour's mean ray length, to bound the mask head's output."""
    return PolarContours(
        contours.centers, contours.rays + contours.rays.mean(-1, keepdim=True)
    ).compute_vertices()


def assemble_sequence(contours: PolarContours, is_usable: Tensor | None = None) -> Tensor:
    """Join the main contour and four auxiliary ones into one polygon (MP-Assembly, Algorithm 1).

    The polygon consists of eight runs of consecutive rays: for each quadrant its auxiliary rays,
    then the main rays in the gap to the next quadrant.

    Args:
        contours: five per instance.
        is_usable: `(M, 4)`, False for auxiliary centers to omit.

    Returns:
        `(M, 1, 8n, 2)`, padded by repeating the last vertex.
    """
    ends = contours.compute_vertices()  # (M, 5, n, 2)
    n = contours.rays.shape[-1]
    device = ends.device
    quadrants = torch.arange(4, device=device)

    def compute_angles(vectors: Tensor) -> Tensor:
        """Return the angles in ray steps, of which a full circle has n."""
        return torch.atan2(vectors[..., 1], vectors[..., 0]) * (n / math.tau)

    # Eq. 4 and 5: the rays of center m between two main points on the axes.
    axis_points = ends[:, 0, :: n // 4]
    aux_centers = contours.centers[:, 1:]
    arc_starts = compute_angles(axis_points - aux_centers)  # (M, 4)
    arcs = (compute_angles(axis_points.roll(-1, 1) - aux_centers) - arc_starts) % n
    aux_starts = (arc_starts - _ANGLE_TOLERANCE).ceil()
    aux_counts = ((arc_starts + arcs + _ANGLE_TOLERANCE).floor() - aux_starts + 1).clamp(0, n)
    if is_usable is not None:
        aux_counts = aux_counts * is_usable
    steps_from_start = (torch.arange(n, device=device) - aux_starts[..., None]) % n
    is_in_arc = steps_from_start < aux_counts[..., None]  # (M, 4, n)

    # a_m and b_m, unwrapped around the bisector. The gaps cover all of an empty quadrant.
    bisectors = (quadrants + 0.5) * (n / 4)
    angles_from_main_center = compute_angles(ends[:, 1:] - contours.centers[:, :1, None])
    from_bisector = (angles_from_main_center - bisectors[:, None] + n / 2) % n - n / 2
    is_empty = aux_counts == 0
    a = bisectors + torch.where(is_in_arc, from_bisector, n).amin(-1).masked_fill(is_empty, 0.25)
    b = bisectors + torch.where(is_in_arc, from_bisector, -n).amax(-1).masked_fill(is_empty, 0.25)

    # Eq. 6: the main rays strictly between b_m and a_(m+1).
    gap_starts = (b + _ANGLE_TOLERANCE).floor() + 1
    next_a = a.roll(-1, 1) + n * (quadrants == 3)
    gap_counts = ((next_a - _ANGLE_TOLERANCE).ceil() - gap_starts).clamp(0, n)

    first_rays = torch.stack([aux_starts, gap_starts], -1).flatten(1).nan_to_num().long()  # (M, 8)
    run_lengths = torch.stack([aux_counts, gap_counts], -1).flatten(1).nan_to_num().long()
    run_ends = run_lengths.cumsum(1)
    vertex_indices = torch.arange(8 * n, device=device).minimum(run_ends[:, -1:] - 1)  # (M, 8n)
    run_indices = (vertex_indices[..., None] >= run_ends[:, None, :-1]).sum(-1)
    ray_indices = (
        (first_rays - run_ends + run_lengths).gather(1, run_indices) + vertex_indices
    ) % n
    contour_indices = (run_indices // 2 + 1) * (1 - run_indices % 2)
    flat_indices = contour_indices * n + ray_indices
    return ends.flatten(1, 2).gather(1, flat_indices[..., None].expand(-1, -1, 2))[:, None]


ASSEMBLIES = {
    "star": assemble_union,
    "sequence": assemble_sequence,
    "union": assemble_union,
    "envelope": assemble_dilated_polygons,
}
