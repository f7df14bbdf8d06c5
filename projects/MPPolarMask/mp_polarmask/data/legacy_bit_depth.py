"""The intensity normalization of format versions 1 and 2, which their runs were trained with.

It must keep returning the same ranges. New runs use the percentiles of `bit_depth.py`.
"""

import logging
from functools import cache
from typing import Any

import cv2
import numpy as np

# The factors by which programs multiply 8-bit values when they save them in a wider type.
_SCALE_FACTORS = (257, 256, 64, 16, 4, 1, 1 / 255)
_MIN_LEVEL_COUNT = 16  # Fewer distinct values could be multiples of a factor by chance.
_MAX_OUTLIER_COUNT = 64  # pixels that the median filter keeps, at each end of the range
_PEAK_MARGIN = 0.35  # fraction of the range by which the median filter may lower a true peak
_MIN_SPAN_IN_NOISE = 32  # standard deviations
_NOISE_SAMPLE_SIZE = 256  # pixels along each axis

logger = logging.getLogger(__name__)


def estimate_legacy_range(
    pixels: np.ndarray, trained_range: tuple[float, float] | None
) -> tuple[float, float]:
    """Return the values of `[H, W, C]` pixels that become 0 and 255.

    That is `trained_range` if the image is compatible with it, and otherwise the image's range.
    """
    statistics = _ImageStatistics(pixels)
    if trained_range:
        if statistics.is_compatible(trained_range):
            return trained_range
        _warn_of_incompatible_range(trained_range)
    if statistics.scale_factor:
        return 0, 255 * statistics.scale_factor
    span = max(statistics.high - statistics.low, _MIN_SPAN_IN_NOISE * statistics.noise)
    return statistics.low, statistics.low + (span or 1)


@cache
def _warn_of_incompatible_range(trained_range: tuple[float, float]) -> None:
    logger.warning(
        "Some images are outside the training images' range, %g to %g, and are scaled by their "
        "individual ranges. INPUT.PIXEL_RANGE sets one range for all images.",
        *trained_range,
    )


class _ImageStatistics:
    """An image's range and noise, without its hot and dead pixels."""

    def __init__(self, pixels: np.ndarray) -> None:
        values: Any = pixels if pixels.dtype == np.uint16 else pixels.astype(np.float32)
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            values[~is_finite] = values[is_finite].min() if is_finite.any() else 0
        filtered = cv2.medianBlur(np.ascontiguousarray(values), 3).reshape(values.shape)
        if filtered.min() == filtered.max():  # The image has only thin lines on a flat background.
            filtered = values
        levels = _find_inlier_levels(filtered)
        low, high = levels[[0, -1]].tolist()
        margin = _PEAK_MARGIN * (high - low)
        self.low = float(values.min(where=values >= low - margin, initial=low))
        self.high = float(values.max(where=values <= high + margin, initial=high))
        self.scale_factor = _find_scale_factor(levels)
        step = max(1, int((values.shape[0] * values.shape[1]) ** 0.5) // _NOISE_SAMPLE_SIZE)
        residuals = values[::step, ::step].astype(np.float64) - filtered[::step, ::step]
        self.noise = float(np.quantile(abs(residuals), 0.68))

    def is_compatible(self, trained_range: tuple[float, float]) -> bool:
        low, high = trained_range
        margin = (high - low) / 2
        has_signal = self.high - self.low > 2 * _MIN_SPAN_IN_NOISE * self.noise
        # A dim image has its camera's black level. An image of fewer bits has a lower one too,
        # which is measurable unless that level is about 0.
        max_ratio = 3 if low > high / 100 else 12
        has_fewer_bits = 0 <= self.low <= low / 2 + high / 1000 and self.high < high / max_ratio
        is_inside = low - margin <= self.low and self.high <= high + margin
        return is_inside and not (has_signal and has_fewer_bits)


def _find_inlier_levels(values: Any) -> np.ndarray:
    """Return the sorted distinct values, without a few pixels or one value beyond a wide gap."""
    levels: np.ndarray
    if values.dtype == np.uint16:
        histogram = np.bincount(values.ravel())
        levels, counts = np.flatnonzero(histogram), histogram[histogram > 0]
    else:
        levels, counts = np.unique(values, return_counts=True)
    levels = levels.astype(np.float64)
    if len(levels) < _MIN_LEVEL_COUNT:
        return levels
    gaps = np.flatnonzero(np.diff(levels) > np.ptp(np.quantile(levels, [0.1, 0.9])))
    counts_below = counts.cumsum()[gaps]
    first = gaps[(counts_below <= _MAX_OUTLIER_COUNT) | (gaps == 0)] + 1
    last = gaps[(values.size - counts_below <= _MAX_OUTLIER_COUNT) | (gaps == len(levels) - 2)]
    inliers = levels[first.max(initial=0) : last.min(initial=len(levels)) + 1]
    return inliers if len(inliers) else levels


def _find_scale_factor(levels: np.ndarray) -> float | None:
    """Return the factor between `levels` and the 8-bit values that they were made from, if any."""
    if not _MIN_LEVEL_COUNT <= len(levels) <= 256:
        return None
    for factor in _SCALE_FACTORS:
        integers = np.rint(levels / factor).clip(0, 255)
        is_narrow = factor == 1 and levels[0] > levels[-1] / 2  # Small counts are no evidence.
        if (
            np.allclose(levels / factor, integers, 0, 1e-3)
            and np.diff(integers).all()
            and not is_narrow
        ):
            return factor
    return None
