"""Contours as directed edges: one representation for polygons and RLE that stays exact under
geometric augmentation."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import shapely

from ..ops import trace_rle
from .rle import compress_rle, convert_mask_to_rle


def extract_edges(segmentations: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Convert segmentations to directed edges.

    Args:
        segmentations: for each instance, a list of COCO polygons, an RLE or a `(H, W)` bitmask.

    Returns:
        The `(E, 2, 2)` start and end points in pixels, and each edge's `(E,)` instance index.
    """
    instance_edges = [_extract_instance_edges(segmentation) for segmentation in segmentations]
    edge_counts = [len(edges) for edges in instance_edges]
    instance_indices = np.repeat(np.arange(len(instance_edges)), edge_counts)
    return np.concatenate([np.zeros((0, 2, 2)), *instance_edges]), instance_indices


def clip_edges(
    edges: np.ndarray, instance_indices: np.ndarray, width: float, height: float
) -> tuple[np.ndarray, np.ndarray]:
    """Clip contours to the image, and close them along its border.

    The edges and instance indices have the same form as the result of `extract_edges`.
    """
    if (edges > 0).all() and (edges < [width, height]).all():
        return edges, instance_indices
    for axis, bound, sign in [(0, 0.0, 1), (1, 0.0, 1), (0, width, -1), (1, height, -1)]:
        edges, instance_indices = _clip_to_half_plane(edges, instance_indices, axis, bound, sign)
    return edges, instance_indices


def _extract_instance_edges(segmentation: Any) -> np.ndarray:
    """Return the `(E, 2, 2)` edges of one segmentation.

    All exterior rings have the same orientation, so that the nonzero winding rule gives the union
    of overlapping parts. Holes have the opposite orientation.
    """
    if isinstance(segmentation, np.ndarray):
        segmentation = convert_mask_to_rle(segmentation)
    if isinstance(segmentation, dict):
        rle = compress_rle(segmentation)
        return trace_rle(rle["counts"], *rle["size"]).numpy().reshape(-1, 2, 2)
    ring_edges = [np.zeros((0, 2, 2))]
    for polygon in segmentation:
        vertices = np.asarray(polygon, np.float64).reshape(-1, 2)
        for starts, is_hole in _split_into_simple_rings(vertices):
            ends = np.concatenate([starts[1:], starts[:1]])
            signed_area = starts[:, 0] @ ends[:, 1] - starts[:, 1] @ ends[:, 0]
            endpoints = [starts, ends] if (signed_area >= 0) != is_hole else [ends, starts]
            ring_edges.append(np.stack(endpoints, 1))
    return np.concatenate(ring_edges)


def _split_into_simple_rings(vertices: np.ndarray) -> list[tuple[np.ndarray, bool]]:
    """Return the `(V, 2)` vertices of each simple ring of a polygon, and whether it is a hole.

    A polygon that touches or crosses itself, as at a keyhole bridge, is filled by the even-odd
    rule, as in pycocotools.
    """
    if len(vertices) < 3:
        return []
    ring = shapely.linearrings(vertices)
    if shapely.is_simple(ring):
        return [(vertices, False)]
    faces = shapely.get_parts(shapely.polygonize([shapely.union_all(ring)]))
    interior_points = shapely.get_coordinates(shapely.point_on_surface(faces))
    is_filled = shapely.contains_xy(shapely.polygons(ring), *interior_points.T)
    return [
        (shapely.get_coordinates(simple_ring)[:-1], index > 0)
        for part in shapely.get_parts(shapely.union_all(faces[is_filled]))
        for index, simple_ring in enumerate(shapely.get_rings(part))
    ]


def _clip_to_half_plane(
    edges: np.ndarray, instance_indices: np.ndarray, axis: int, bound: float, sign: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the region where `sign * (point[axis] - bound) > 0`, and close each contour along its
    boundary line."""
    is_inside = (edges[:, :, axis] - bound) * sign > 0  # (E, 2)
    if is_inside.all():
        return edges, instance_indices
    is_kept = is_inside.any(1)
    edges = edges[is_kept]
    instance_indices = instance_indices[is_kept]
    is_inside = is_inside[is_kept]
    intersections = []
    for endpoint in (1, 0):  # the edges that exit the region, then those that enter it
        edge_indices = np.flatnonzero(~is_inside[:, endpoint])
        inner, outer = edges[edge_indices, 1 - endpoint], edges[edge_indices, endpoint]
        fractions = (bound - inner[:, axis]) / (outer[:, axis] - inner[:, axis])
        points = inner + (outer - inner) * fractions[:, None]
        points[:, axis] = bound
        edges[edge_indices, endpoint] = points
        # Exits and entries are paired in order along the line, so that no closing edge overlaps
        # another of the opposite direction.
        order = np.lexsort((points[:, 1 - axis], instance_indices[edge_indices]))
        intersections.append(points[order])
    closing_edges = np.stack(intersections, 1)
    closing_instance_indices = np.sort(instance_indices[edge_indices])
    return (
        np.concatenate([edges, closing_edges]),
        np.concatenate([instance_indices, closing_instance_indices]),
    )
