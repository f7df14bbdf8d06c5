"""Validates one object's polygons or RLE, and returns it with its XYXY box (None to skip it)."""

from typing import Any

import numpy as np
import pycocotools.mask as mask_utils

from ...ops import trace_rle
from ...structures import compress_rle
from ..image_types import check_pixel_count
from .diagnostics import Diagnostics, Problem

MAX_VERTICES = 100_000  # of one object
_MAX_COORDINATE = 1e7


def read_rle(
    rle: dict[str, Any], record: dict[str, Any], location: str, diagnostics: Diagnostics
) -> tuple[Any, list[float] | None]:
    rle = compress_rle(rle)
    height, width = rle["size"]
    if record["width"] and (width, height) != (record["width"], record["height"]):
        sizes = f"its mask is {width} x {height}, its image {record['width']} x {record['height']}"
        diagnostics.add(Problem.WRONG_SIZE, f"{location}: {sizes}")
        return rle, None
    check_pixel_count(width, height)
    # Tracing also rejects damaged counts, which pycocotools would trust.
    if not len(trace_rle(rle["counts"], height, width)):
        diagnostics.add(Problem.DEGENERATE, location)
        return rle, None
    x, y, box_width, box_height = mask_utils.toBbox(rle).tolist()
    return rle, [x, y, x + box_width, y + box_height]


def read_polygons(
    polygons: list[Any], record: dict[str, Any], location: str, diagnostics: Diagnostics
) -> tuple[Any, list[float] | None]:
    if not isinstance(polygons[0], list):
        polygons = [polygons]
    if sum(map(len, polygons)) > 2 * MAX_VERTICES:
        diagnostics.add(Problem.OVER_LIMIT, f"{location} has more than {MAX_VERTICES:,} vertices")
        return [], None
    if len(polygons) > 2 and all(len(polygon) == 2 for polygon in polygons):  # [[x, y], ...]
        polygons = [polygons]
    parts, all_x, all_y = [], [], []
    for polygon in polygons:
        part = np.array(polygon, np.float64).ravel()
        if len(part) % 2:
            raise ValueError(f"{location} has a polygon with an odd number of coordinates")
        # Lists are faster than NumPy for a few dozen numbers.
        values = part.tolist()
        x, y = values[0::2], values[1::2]
        if len(x) >= 3 and sum(map(abs, values)) < _MAX_COORDINATE * len(x) and _has_area(x, y):
            parts.append(part)
            all_x += x
            all_y += y
        else:
            diagnostics.add(Problem.DEGENERATE, location)
    return parts, [min(all_x), min(all_y), max(all_x), max(all_y)] if parts else None


def _has_area(x: list[float], y: list[float]) -> bool:
    """Whether the points leave a straight line. A signed area would miss a figure of eight."""
    return any(
        abs((x[i] - x[0]) * (y[i + 1] - y[0]) - (x[i + 1] - x[0]) * (y[i] - y[0])) > 1e-6
        for i in range(1, len(x) - 1)
    )
