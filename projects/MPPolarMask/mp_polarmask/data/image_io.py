"""Reads image files: headers, stored values, and pages in their display orientation."""

import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import UserError
from .image_channels import Page, build_page
from .image_decoders import PillowDecoder, open_decoder
from .image_types import TRANSPOSED_ORIENTATIONS, ImageDecoder, ImageHeader, StoredImage

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".hif", ".avif", ".webp", ".jxl"),
    *(".png", ".apng", ".gif", ".bmp", ".tga", ".pbm", ".pgm", ".ppm", ".pnm", ".pfm"),
    *(".tif", ".tiff", ".btf", ".jp2", ".j2c", ".j2k", ".jpf", ".jpx", ".exr"),
}
# What the codec libraries raise for corrupt files.
_DECODE_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    EOFError,
    RuntimeError,
    AssertionError,
    struct.error,
    cv2.error,
    Image.DecompressionBombError,
)
# By EXIF orientation: the axes to reverse, after any transposition.
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


class ImageFile:
    """An open image file. Every method raises `UserError`, with the path, if decoding fails."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        with self._translate_errors():
            self._decoder: ImageDecoder = open_decoder(str(path))
        self.header = self._decoder.header

    def read_stored_values(self, page_index: int = 0) -> StoredImage:
        """Return a page as stored, for use as a label mask. See `StoredImage`."""
        with self._translate_errors():
            return self._decoder.read_page(page_index)

    def read_page(self, page_index: int = 0, min_size: int = 0) -> Page:
        """Return a page for use as a network input, without its EXIF orientation applied.

        It raises for channels that the network cannot take. See `ImageDecoder` for `min_size`.
        """
        with self._translate_errors():
            return build_page(self._decoder.read_page(page_index, min_size))

    def read_hash_pixels(self) -> np.ndarray:
        """Return the first page as `[H, W, 1 or 3]`, in the layout that image digests are of.

        Runs store those digests, so the layout is fixed: Pillow's 8-bit grayscale is RGB.
        """
        pixels = self.read_page().pixels
        is_expanded = isinstance(self._decoder, PillowDecoder) and self._decoder.is_8_bit_format
        if is_expanded and pixels.shape[2] == 1:
            return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        return pixels

    def close(self) -> None:
        self._decoder.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (UserError, *_DECODE_ERRORS) as error:
            raise UserError(f"Cannot read the image {self.path}: {error}") from error


def open_image(path: str | Path) -> closing[ImageFile]:
    """Open an image file of any supported format, whatever its suffix, as a context manager."""
    return closing(ImageFile(path))


def read_header(path: str | Path) -> ImageHeader:
    """Return a file's size, EXIF orientation and page count."""
    with open_image(path) as file:
        return file.header


def read_stored_values(path: str | Path) -> tuple[StoredImage, ImageHeader]:
    """Return the first page of a label mask as stored, and the file's header.

    Palette indices and TIFF values are returned unchanged: no lookup table, MinIsWhite or EXIF
    orientation is applied. The dtype is the file's: bool, any integer type or a float type. The
    caller checks `header.page_count`. See `StoredImage` for the alpha channel and the palette.
    """
    with open_image(path) as file:
        return file.read_stored_values(), file.header


def read_oriented_pages(path: str | Path) -> Iterator[Page]:
    """Yield each page of a file, with its EXIF orientation applied."""
    with open_image(path) as file:
        orientation = file.header.orientation
        last_index = file.header.page_count - 1
        for page_index in range(last_index):
            yield orient_page(file.read_page(page_index), orientation)
        last_page = orient_page(file.read_page(last_index), orientation)
    yield last_page  # The open file would hold a second copy of it.


def orient_page(page: Page, orientation: int) -> Page:
    if orientation == 1:
        return page
    arrays = {name: array for name, array in vars(page).items() if array is not None}
    return replace(
        page, **{name: apply_exif_orientation(array, orientation) for name, array in arrays.items()}
    )


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `[H, W, ...]` pixels as they are displayed."""
    pixels = pixels.swapaxes(0, 1) if orientation in TRANSPOSED_ORIENTATIONS else pixels
    return np.flip(pixels, _FLIPPED_AXES.get(orientation, ()))
