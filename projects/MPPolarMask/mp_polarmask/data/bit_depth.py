"""Converts images of over 8 bits, and floats, to the uint8 pixels that the network takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from ..config import get_option
from ..config.auto_values import NORMALIZATION, TRAINED_RANGE, get_resolved_value, is_user_set
from ..errors import UserError
from .legacy_bit_depth import estimate_legacy_range

ValueRange = tuple[float, float]  # the values that become 0 and 255

_IMAGE_PERCENTILES = (1, 99)
_FOREGROUND_PERCENTILES = (25, 75)
_FOREGROUND_THRESHOLD = 5  # distance from the median, in standard deviations of the noise
_HEADROOM = 0.5  # above the high percentile, as a fraction of its distance from the median
_MIN_SPAN = 32  # standard deviations of the noise, so that an empty field stays flat
_FILL_DISTANCE = 2  # from all other values, as a multiple of their span
_MIN_SAMPLE_COUNT = 2**18  # pixels, to which a larger image is subsampled
# Relates the mean of the smallest 90% of |a - b| to the deviation of Gaussian noise in a and b.
_TRIMMED_MEAN_TO_DEVIATION = 1.076


@dataclass(frozen=True)
class IntensityNormalizer:
    """
    Attributes:
        fixed_range: INPUT.PIXEL_RANGE, which replaces the estimate for every image.
        is_legacy: use the rule of format versions 1 and 2.
        trained_range: INPUT.TRAINED_RANGE, which only that rule reads.
    """

    fixed_range: ValueRange | None = None
    is_legacy: bool = False
    trained_range: ValueRange | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "IntensityNormalizer":
        fixed_range = tuple(cfg.INPUT.PIXEL_RANGE)
        if fixed_range and not (len(fixed_range) == 2 and fixed_range[0] < fixed_range[1]):
            raise UserError(f"INPUT.PIXEL_RANGE takes (black, white), not {fixed_range}.")
        name = get_resolved_value(cfg, NORMALIZATION, "percentile")
        is_legacy = get_option(NORMALIZATION, name, {"percentile": False, "legacy": True})
        trained_range = tuple(get_resolved_value(cfg, TRAINED_RANGE, ()))
        # A config that Detectron2's `merge_from_file` read has not been migrated.
        is_legacy |= bool(trained_range) and not is_user_set(cfg, NORMALIZATION)
        return cls(fixed_range or None, is_legacy, (is_legacy and trained_range) or None)

    def convert_to_uint8(
        self, pixels: np.ndarray, is_transparent: np.ndarray | None = None
    ) -> np.ndarray:
        """Scale `[H, W, C]` pixels linearly, with one range for all channels. NaN becomes 0.

        uint8 pixels are returned as they are. `is_transparent` pixels do not affect the range.
        """
        if pixels.dtype == np.uint8:
            return pixels
        if self.fixed_range:
            low, high = self.fixed_range
        elif self.is_legacy:
            low, high = estimate_legacy_range(pixels, self.trained_range)
        else:
            low, high = estimate_range(pixels, is_transparent)
        with np.errstate(over="ignore"):  # A no-data value may be the largest float.
            scaled = np.subtract(pixels, low, dtype=np.result_type(pixels, np.float32))
            scaled *= 255 / (high - low)
        np.nan_to_num(scaled, copy=False).clip(0, 255, scaled)
        return np.rint(scaled, scaled).astype(np.uint8)


class _ChannelStatistics(NamedTuple):
    low: float
    median: float
    high: float
    noise: float  # standard deviation


def estimate_range(pixels: np.ndarray, is_transparent: np.ndarray | None = None) -> ValueRange:
    """Return the values of `[H, W, C]` pixels that become 0 and 255.

    The range moves with a camera's offset and gain, so neither changes the uint8 result.
    """
    step = max(math.isqrt(pixels.shape[0] * pixels.shape[1] // _MIN_SAMPLE_COUNT), 1)
    samples = pixels[::step, ::step].astype(np.float64)
    neighbors = pixels[::step, 1::step].astype(np.float64)  # the next pixel in each sample's row
    if is_transparent is not None:
        samples[is_transparent[::step, ::step]] = np.nan
    if white_level := _find_8_bit_white_level(samples, pixels.dtype):
        return 0, white_level
    channels = [
        statistics
        for index in range(pixels.shape[2])
        if (statistics := _measure_channel(samples[..., index], neighbors[..., index]))
    ]
    if not channels:  # No channel varies in the samples.
        finite_values = pixels[np.isfinite(pixels)]
        low = float(finite_values.min()) if finite_values.size else 0.0
        high = float(finite_values.max(initial=low))
        return low, high if high > low else low + max(abs(low), 1)
    low = min(channel.low for channel in channels)
    brightest = max(channels, key=lambda channel: channel.high)
    high = brightest.high + _HEADROOM * (brightest.high - brightest.median)
    span = max(high - low, _MIN_SPAN * max(channel.noise for channel in channels))
    has_bright_background = brightest.median - low > 2 * (brightest.high - brightest.median)
    return (high - span, high) if has_bright_background else (low, low + span)


def _measure_channel(samples: np.ndarray, neighbors: np.ndarray) -> _ChannelStatistics | None:
    """Return None for a constant channel. Values that are not finite are ignored."""
    values = samples[np.isfinite(samples)]
    if not values.size or values.min() == values.max():
        return None
    values = _remove_fill_values(values)
    low, median, high = np.percentile(values, [_IMAGE_PERCENTILES[0], 50, _IMAGE_PERCENTILES[1]])
    noise = _estimate_noise(samples[:, : neighbors.shape[1]], neighbors)
    # In a sparse field, both percentiles of the full image lie in the background.
    foreground = values[abs(values - median) > _FOREGROUND_THRESHOLD * noise]
    if foreground.size:
        foreground_low, foreground_high = np.percentile(foreground, _FOREGROUND_PERCENTILES)
        low = min(low, foreground_low)
        high = max(high, foreground_high)
    return _ChannelStatistics(float(low), float(median), float(high), noise)


def _remove_fill_values(values: np.ndarray) -> np.ndarray:
    """Drop a no-data value of 0 or less, and a saturation value, if far from all other values."""
    is_min = values == values.min()
    is_max = values == values.max()
    inner_values = values[~(is_min | is_max)]
    if inner_values.size < values.size / 2:  # An extreme value is the background.
        return values
    low, high = inner_values.min(), inner_values.max()
    max_distance = _FILL_DISTANCE * (high - low) or np.inf
    is_fill = (is_min & (values <= 0) & (values < low - max_distance)) | (
        is_max & (values > high + max_distance)
    )
    return values[~is_fill]


def _estimate_noise(samples: np.ndarray, neighbors: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        differences = abs(samples - neighbors)
    differences = differences[np.isfinite(differences)]
    if not differences.size:
        return 0.0
    trimmed_differences = differences[differences <= np.percentile(differences, 90)]
    return _TRIMMED_MEAN_TO_DEVIATION * float(trimmed_differences.mean())


def _find_8_bit_white_level(samples: np.ndarray, dtype: np.dtype) -> float | None:
    """Return 65535 or 1 if `samples` are 8-bit values after the standard conversion to `dtype`."""
    if dtype != np.uint16 and dtype.kind != "f":
        return None
    white_level = 65535 if dtype == np.uint16 else 1
    levels = samples[np.isfinite(samples)] * (255 / white_level)
    if not levels.size or levels.min() < 0 or not 0.5 < levels.max() <= 255.001:
        return None
    return white_level if abs(levels - np.rint(levels)).max() < 1e-3 else None
