"""Object measurements, with the definitions and names of scikit-image's `regionprops`."""

import math
from itertools import zip_longest
from typing import Any

import cv2
import numpy as np

from ..structures.mask_crop import MaskCrop

LENGTHS = ("perimeter", "axis_major_length", "axis_minor_length")
INTENSITIES = ("intensity_mean_red", "intensity_mean_green", "intensity_mean_blue")

_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
# A border pixel's code counts its neighbours on the border: 2 at an edge, and 10 at a corner.
_NEIGHBOUR_CODES = np.array([[10, 2, 10], [2, 1, 2], [10, 2, 10]], np.float32)
_STEP_LENGTHS = np.zeros(50)  # Benkrid and Crookes's, by that code
_STEP_LENGTHS[[5, 7, 15, 17, 25, 27]] = 1
_STEP_LENGTHS[[21, 33]] = math.sqrt(2)
_STEP_LENGTHS[[13, 23]] = (1 + math.sqrt(2)) / 2


def measure_shape(crop: MaskCrop, height: int, width: int) -> dict[str, Any]:
    """`orientation` is the major axis's angle to the vertical, in radians, anticlockwise."""
    mask = np.ascontiguousarray(crop.pixels).view(np.uint8)
    moments = cv2.moments(mask, binaryImage=True)
    area = moments["m00"]
    x_variance, y_variance, covariance = (moments[key] / area for key in ("mu20", "mu02", "mu11"))
    mean_eigenvalue = (x_variance + y_variance) / 2
    eigenvalue_offset = math.hypot((x_variance - y_variance) / 2, covariance)
    is_diagonal = math.isclose(x_variance, y_variance)
    left, top, right, bottom = crop.box
    return {
        "perimeter": _compute_perimeter(mask),
        "axis_major_length": 4 * math.sqrt(mean_eigenvalue + eigenvalue_offset),
        "axis_minor_length": 4 * math.sqrt(max(mean_eigenvalue - eigenvalue_offset, 0)),
        "orientation": (math.pi / 4 if covariance > 1e-9 else -math.pi / 4)
        if is_diagonal
        else math.atan2(2 * covariance, y_variance - x_variance) / 2,
        "solidity": area / _compute_convex_area(crop.pixels),
        "touches_border": min(left, top, width - right, height - bottom) <= 0,
    }


def measure_intensities(crop: MaskCrop, values: np.ndarray) -> dict[str, float | None]:
    """Return the means of `[H, W, C]` values, which may be a masked array, in the mask `crop`.

    One channel gives three equal means. A mean is None if it is not finite, or has no channel.
    """
    with np.errstate(all="ignore"):
        means = values[crop.window][crop.pixels].mean(0, np.float64).tolist()
    means = 3 * means if len(means) == 1 else means
    return {
        name: mean if mean is not None and math.isfinite(mean) else None
        for name, mean in zip_longest(INTENSITIES, means)
    }


def _compute_perimeter(mask: np.ndarray) -> float:
    border = mask - cv2.erode(mask, _CROSS, borderType=cv2.BORDER_CONSTANT, borderValue=[0])
    codes: Any = cv2.filter2D(border, -1, _NEIGHBOUR_CODES, borderType=cv2.BORDER_CONSTANT)
    return float(np.bincount(codes.ravel(), minlength=len(_STEP_LENGTHS)) @ _STEP_LENGTHS)


def _compute_convex_area(mask: np.ndarray) -> int:
    """Count the pixel centres in or on the convex hull of the midpoints of the pixels' edges."""
    rows = np.flatnonzero(mask.any(1))
    row_indices = np.arange(rows[0], rows[-1] + 1)
    outside_count = 0
    for half in (mask, mask[:, ::-1]):  # Count the pixels left of the hull, then right of it.
        x, y = 2 * half[rows].argmax(1), 2 * rows  # In half pixels, so that all are integers.
        right_corners = [[2 * mask.shape[1], y[0] - 1], [2 * mask.shape[1], y[-1] + 1]]
        points = np.r_[np.c_[x - 1, y], np.c_[x, y - 1], np.c_[x, y + 1], right_corners]
        hull = cv2.convexHull(points.astype(np.int32))[:, 0]
        hull = hull[hull[:, 0] < 2 * mask.shape[1]]
        hull = hull[hull[:, 1].argsort()]
        outside_count += int(
            np.ceil(np.interp(2 * row_indices, hull[:, 1], hull[:, 0]) / 2 - 1e-9).sum()
        )
    return len(row_indices) * mask.shape[1] - outside_count
