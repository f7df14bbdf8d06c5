"""Converts the shapes of labelling tools to COCO polygons and RLE."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils

from ...structures import compress_rle
from .parsed import Polygons, Rle

_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def convert_points(points: Any) -> np.ndarray:
    """Return (x, y) pairs, which may be text, as finite floats of shape (N, 2)."""
    array = np.array(points, np.float64)
    if array.size and (array.ndim != 2 or array.shape[1] != 2):
        raise ValueError(f"expected (x, y) pairs, not an array of shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError("a coordinate is missing or not finite")
    return array.reshape(-1, 2)


def build_polygon(points: Any) -> Polygons:
    return [convert_points(points).ravel().tolist()]


def build_rectangle(
    corner: Any, size: Any, degrees: float = 0, pivot: tuple[float, float] = (0, 0)
) -> Polygons:
    """Return a rectangle, rotated clockwise on screen about `pivot`, in fractions of `size`."""
    corner, size = convert_points([corner, size])
    return build_polygon(
        corner + size * pivot + _rotate_points((_UNIT_SQUARE - pivot) * size, degrees)
    )


def build_ellipse(center: Any, radii: Any, degrees: float = 0) -> Polygons:
    """Return a polygon with the ellipse's area, rotated clockwise on screen about `center`."""
    center, radii = convert_points([center, radii])
    vertex_count = 4 * int(np.clip(abs(radii).max(), 8, 90))
    step = 2 * np.pi / vertex_count
    angles = step * np.arange(vertex_count)
    circle = np.c_[np.cos(angles), np.sin(angles)] * np.sqrt(step / np.sin(step))
    return build_polygon(center + _rotate_points(circle * radii, degrees))


def bridge_rings(rings: Iterable[np.ndarray]) -> list[float]:
    """Join rings into one polygon with the same even-odd fill, by bridges of zero width."""
    closed = [np.r_[ring, ring[:1]] for ring in rings if len(ring)]
    if len(closed) < 2:
        return closed[0][:-1].ravel().tolist() if closed else []
    # Visiting the holes from left to right keeps the bridges short.
    closed[1:] = sorted(closed[1:], key=lambda ring: ring[0, 0])
    return_path = [ring[:1] for ring in closed[-2:0:-1]]
    return np.concatenate(closed + return_path).ravel().tolist()


def encode_runs(runs: np.ndarray, height: int, width: int) -> Rle:
    """Return sorted, disjoint (start, end) indices in column-major order as compressed RLE."""
    bounds = runs.ravel()
    if len(runs) > 1:
        bounds = bounds[~np.r_[False, np.repeat(runs[1:, 0] == runs[:-1, 1], 2), False]]
    counts = np.diff(bounds, prepend=0, append=height * width).tolist()
    return compress_rle({"size": [height, width], "counts": counts if counts[-1] else counts[:-1]})


def encode_crop(crop: np.ndarray, left: int, top: int, height: int, width: int) -> Rle:
    """Return the RLE of an image with the boolean `crop` at (`left`, `top`), clipped to it."""
    crop = crop[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    columns, rows = np.nonzero(np.diff(crop.T, prepend=False, append=False))
    bounds = (columns + max(left, 0)) * height + rows + max(top, 0)
    return encode_runs(bounds.reshape(-1, 2), height, width)


def merge_segmentations(parts: Sequence[Polygons | Rle], height: int, width: int) -> Polygons | Rle:
    """Return the union of `parts`, which is RLE if any part is."""
    polygons = [polygon for part in parts if isinstance(part, list) for polygon in part]
    rles = [part for part in parts if isinstance(part, dict)]
    if not rles:
        return polygons
    if polygons := [polygon for polygon in polygons if len(polygon) >= 6]:
        if max(abs(value) for polygon in polygons for value in polygon) > 100 * (height + width):
            raise ValueError("a polygon lies far outside the image")
        rles += mask_utils.frPyObjects(polygons, height, width)
    return compress_rle({"size": [height, width], "counts": mask_utils.merge(rles)["counts"]})


def _rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return points @ np.array([[cosine, sine], [-sine, cosine]])
