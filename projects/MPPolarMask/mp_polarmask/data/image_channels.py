"""Maps a page's stored channels, palette and alpha to the network's grayscale or RGB input."""

from dataclasses import dataclass

import numpy as np

from ..errors import UserError
from .image_types import StoredImage

# The largest difference between adjacent entries of a continuous lookup table, of 255.
_MAX_LOOKUP_TABLE_STEP = 16


@dataclass(frozen=True)
class Page:
    """One image: a file's page, a video frame or an array.

    Attributes:
        values: `[H, W, C]`, in which intensities are measured.
        pixels: `[H, W, 1 or 3]` grayscale or RGB of any bit depth, the source of the network's
            input. It is `values` itself for most files.
        is_transparent: `[H, W]`, or None if no pixel has alpha 0.
    """

    values: np.ndarray
    pixels: np.ndarray
    is_transparent: np.ndarray | None = None

    @property
    def visible_values(self) -> np.ndarray:
        """`values`, as a masked array if some pixels are transparent."""
        if self.is_transparent is None:
            return self.values
        mask = np.broadcast_to(self.is_transparent[..., None], self.values.shape)
        return np.ma.masked_array(self.values, mask)


def build_page(stored: StoredImage) -> Page:
    """Raises `UserError` if a channel would be dropped."""
    values = stored.values
    channel_count = values.shape[2]
    if stored.alpha is not None and stored.is_alpha_ambiguous and not _is_opacity(stored.alpha):
        raise UserError(
            f"it has {channel_count + 1} channels, and channel {channel_count + 1} does not look "
            "like alpha. Keep only the 1, 2 or 3 channels to segment"
        )
    if channel_count > 3:
        raise UserError(
            f"it has {channel_count} channels, and the network takes 1, 2 or 3. Keep only the "
            "channels to segment"
        )
    if stored.palette is not None and not (
        stored.is_measurement or _is_lookup_table(stored.palette)
    ):
        values = pixels = stored.palette.take(values[..., 0], axis=0, mode="clip")
    else:
        pixels = _convert_to_brightness(stored)
    if channel_count == 2:  # Two stains are red and green.
        pixels = np.dstack([pixels, np.full_like(pixels[..., 0], np.nanmin(pixels))])
    if stored.alpha is None or stored.alpha.all():
        return Page(values, pixels)
    return Page(values, pixels, stored.alpha == 0)


def _convert_to_brightness(stored: StoredImage) -> np.ndarray:
    """Scale values of under 8 bits to 0 to 255, and invert a scanner's MinIsWhite."""
    pixels = stored.values
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    elif stored.white_level != 255:
        pixels = np.rint(pixels * (255 / stored.white_level)).astype(np.uint8)
    if stored.is_min_white and not stored.is_measurement:
        return -pixels if pixels.dtype.kind == "f" else ~pixels
    return pixels


def _is_opacity(alpha: np.ndarray) -> bool:
    """Whether most visible pixels are equally opaque, which is never true of a measured channel."""
    return bool(2 * np.count_nonzero(alpha == alpha.max()) > np.count_nonzero(alpha) > 0)


def _is_lookup_table(palette: np.ndarray) -> bool:
    """Whether `palette` is a continuous dark-to-bright ramp, unlike a quantized image's colors."""
    colors = palette.astype(int)
    is_continuous = (
        len(colors) >= 256 and abs(np.diff(colors, axis=0)).max() <= _MAX_LOOKUP_TABLE_STEP
    )
    return bool(is_continuous and colors[0].sum() < colors[-1].sum())
