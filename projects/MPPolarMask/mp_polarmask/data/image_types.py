"""The data types that image decoders return, and the image size limit."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from ..errors import UserError

MAX_PIXELS = 80_000_000
# In an array without axis names, a last axis of up to this length can hold channels.
MAX_TRAILING_CHANNELS = 31
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


@dataclass(frozen=True)
class ImageHeader:
    """Properties of an image file. The size is that of the first page, as stored.

    Attributes:
        orientation: EXIF orientation, 1 to 8.
        page_count: time points, slices or animation frames. Channels are never counted as pages.
        has_unnamed_axis: the file is an array whose metadata does not say what its pages are.
    """

    width: int
    height: int
    orientation: int = 1
    page_count: int = 1
    has_unnamed_axis: bool = False

    @property
    def oriented_size(self) -> tuple[int, int]:
        """`(width, height)` after `orientation` is applied."""
        is_transposed = self.orientation in TRANSPOSED_ORIENTATIONS
        return (self.height, self.width) if is_transposed else (self.width, self.height)


@dataclass(frozen=True)
class StoredImage:
    """One page's values as the file stores them, with its display settings not applied.

    Attributes:
        values: `[H, W, C]`, without the alpha channel, of the file's dtype in native byte order.
            C is 1 for grayscale and for palette indices, 3 for RGB (CMYK and YCbCr are converted),
            and any number for a multichannel TIFF. A 1-bit image is `bool`.
        alpha: `[H, W]`, 0 where transparent. It includes a PNG's or GIF's transparent color.
        palette: `[N, 3]` uint8 RGB, if `values` are indices into a palette or lookup table.
        is_min_white: the file displays its lowest value as white.
        white_level: the value that is displayed as white, for a uint8 image of under 8 bits.
        is_measurement: the file declares `palette` and `is_min_white` to be display settings only.
        is_alpha_ambiguous: the file's writer labels any fourth channel as alpha.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    palette: np.ndarray | None = None
    is_min_white: bool = False
    white_level: int = 255
    is_measurement: bool = False
    is_alpha_ambiguous: bool = False

    @classmethod
    def from_interleaved(cls, array: np.ndarray) -> "StoredImage":
        """Split an array of grayscale, grayscale and alpha, RGB or RGBA pixels."""
        array = np.atleast_3d(array)
        if array.shape[2] not in (2, 4):
            return cls(array)
        if array.dtype == np.uint8 and array.shape[2] == 4:  # NumPy copies these slices slowly.
            return cls(cv2.cvtColor(array, cv2.COLOR_RGBA2RGB), cv2.extractChannel(array, 3))
        return cls(array[..., :-1], array[..., -1], is_alpha_ambiguous=array.dtype != np.uint8)


class ImageDecoder(Protocol):
    header: ImageHeader

    def read_page(self, page_index: int, min_size: int = 0) -> StoredImage:
        """Decode one page.

        With `min_size`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size, which is faster, as
        long as its longer edge keeps `min_size` pixels.
        """

    def close(self) -> None: ...


def check_pixel_count(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UserError(f"{width} x {height} pixels is outside the limit of 1 to {MAX_PIXELS:,}")
