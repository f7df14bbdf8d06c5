"""Represents a polygon with holes as one ring, as COCO and YOLO need."""

import numpy as np


def bridge_polygon_holes(rings: list[np.ndarray]) -> np.ndarray:
    """Join `(V, 2)` rings into one polygon by keyhole bridges: edges that are traversed in both
    directions, and so enclose no area."""
    polygon, *other_rings = rings
    for ring in other_rings:
        ring_index = _find_nearest_vertex(ring, polygon.mean(0))
        polygon_index = _find_nearest_vertex(polygon, ring[ring_index])
        ring_index = _find_nearest_vertex(ring, polygon[polygon_index])
        closed_ring = np.r_[ring[ring_index:], ring[: ring_index + 1]]
        polygon = np.r_[polygon[: polygon_index + 1], closed_ring, polygon[polygon_index:]]
    return polygon


def _find_nearest_vertex(vertices: np.ndarray, point: np.ndarray) -> int:
    return int(np.square(vertices - point).sum(1).argmin())
