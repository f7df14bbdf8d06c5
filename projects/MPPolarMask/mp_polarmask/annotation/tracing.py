"""Converts mask logits to polygons inside their box, with subpixel accuracy."""

from typing import Any

import cv2
import numpy as np

from ..structures.bridging import bridge_polygon_holes

_LOGIT_THRESHOLD = -1.0  # At 0, masks are smaller than the objects.
_SAMPLES_PER_LOGIT = 2  # along each axis
_MIN_GRID_SIZE = 16  # cells along each edge of the box
_TOLERANCE = 0.25  # cells, for Douglas-Peucker simplification
_MIN_RING_FRACTION = 0.01  # of the area of the largest ring. Smaller parts and holes are noise.


def trace_polygons(logits: np.ndarray, logit_box: np.ndarray, box: np.ndarray) -> list[np.ndarray]:
    """Return a flat COCO polygon for each part of the mask, with its holes bridged.

    Args:
        logit_box: XYXY, in cells of `logits`. The mask is clipped to it.
        box: the same box in image pixels, which are the unit of the result.
    """
    from contourpy import contour_generator  # a plotting library, so imported on first use

    extent = logit_box[2:] - logit_box[:2]
    grid_size = np.ceil(_SAMPLES_PER_LOGIT * extent).clip(_MIN_GRID_SIZE).astype(int)
    # The outermost samples lie on the box's edges. The center of the first logit is at 0.5.
    samples = cv2.warpAffine(
        logits,
        np.c_[np.diag(extent / grid_size), logit_box[:2] - 0.5],
        (grid_size + 1).tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    generator: Any = contour_generator(z=samples, fill_type="OuterOffset")
    parts = [
        [ring[:-1].astype(np.float32) for ring in np.split(points, offsets[1:-1])]
        for points, offsets in zip(*generator.filled(_LOGIT_THRESHOLD, np.inf))
    ]
    max_area = max((cv2.contourArea(rings[0]) for rings in parts), default=0)
    min_area = max(_MIN_RING_FRACTION * max_area, 1)
    scale = (box[2:] - box[:2]) / grid_size
    polygons = []
    for rings in parts:
        rings = [
            cv2.approxPolyDP(ring, _TOLERANCE, closed=True)[:, 0]
            for ring in rings
            if cv2.contourArea(ring) >= min_area
        ]
        if rings and len(rings[0]) >= 3:
            polygons.append((bridge_polygon_holes(rings) * scale + box[:2]).round(2).ravel())
    return polygons
