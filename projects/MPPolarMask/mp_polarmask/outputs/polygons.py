"""Converts masks to polygons with few vertices, for editing in annotation tools."""

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import torch

from ..ops import rasterize_polygons
from ..structures.bridging import bridge_polygon_holes
from ..structures.mask_crop import MaskCrop

_TOLERANCES = (1.5, 1.0, 0.7, 0.45)  # pixels, for Douglas-Peucker simplification
_MIN_IOU = 0.985


def convert_mask_to_polygons(crop: MaskCrop) -> list[np.ndarray]:
    """Return a `(V, 2)` polygon per connected component, largest first, with its holes bridged.

    The rings are simplified by the largest of `_TOLERANCES` that keeps an IoU of `_MIN_IOU` with
    the mask, if any does.
    """
    rings = crop.trace_rings()
    areas = [cv2.contourArea(ring.astype(np.float32), oriented=True) for ring in rings]
    candidates = ([_simplify_ring(ring, tolerance) for ring in rings] for tolerance in _TOLERANCES)
    simplified = next((item for item in candidates if _is_accurate(item, crop)), rings)
    # By the index of the outer ring. Ascending area gives a hole to the innermost ring around it.
    components = {i: [simplified[i]] for i in np.argsort(areas).tolist() if areas[i] > 0}
    for hole_index in (index for index, area in enumerate(areas) if area < 0):
        point = rings[hole_index][0].tolist()
        outer_index = next(
            index
            for index in components
            if cv2.pointPolygonTest(rings[index].astype(np.float32), point, False) >= 0
        )
        components[outer_index].append(simplified[hole_index])
    return [bridge_polygon_holes(component) for component in reversed(components.values())]


def _simplify_ring(ring: np.ndarray, tolerance: float) -> np.ndarray:
    simplified = cv2.approxPolyDP(ring.astype(np.float32), tolerance, closed=True)[:, 0]
    return simplified.astype(float) if len(simplified) >= 3 else ring


def _is_accurate(rings: list[np.ndarray], crop: MaskCrop) -> bool:
    """Whether `rings` reach `_MIN_IOU` with `crop`, under both pycocotools and `ops.rasterize`."""
    polygon = bridge_polygon_holes(rings) - crop.box[:2]
    height, width = crop.pixels.shape
    (rle,) = mask_utils.frPyObjects([polygon.ravel().tolist()], height, width)
    masks = [
        mask_utils.decode(rle) > 0,
        rasterize_polygons(torch.from_numpy(polygon[None]), height, width)[0].numpy(),
    ]
    return all(
        (mask & crop.pixels).sum() >= _MIN_IOU * (mask | crop.pixels).sum() for mask in masks
    )
