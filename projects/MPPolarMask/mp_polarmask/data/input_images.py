"""Converts a path, a PIL image, an array or a page to the 8-bit pixels that the network takes."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ..errors import UserError
from .bit_depth import IntensityNormalizer
from .image_channels import Page, build_page
from .image_decoders import convert_pillow_image, get_pillow_orientation
from .image_io import open_image, orient_page, read_oriented_pages
from .image_types import StoredImage, check_pixel_count

# Replaces pixels of alpha 0. Both dark and bright objects contrast with it.
TRANSPARENT_FILL = 128

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputImage:
    """
    Attributes:
        pixels: `[H, W, 3]` uint8, contiguous and writable, as PyTorch requires.
        channel_order: "RGB" or "BGR".
        page: the source of `pixels`, also in `channel_order`.
    """

    pixels: np.ndarray
    page: Page
    channel_order: str = "RGB"

    @property
    def is_transparent(self) -> np.ndarray | None:
        return self.page.is_transparent

    @property
    def rgb(self) -> np.ndarray:
        is_rgb = self.channel_order == "RGB"
        return self.pixels if is_rgb else cv2.cvtColor(self.pixels, cv2.COLOR_BGR2RGB)

    @property
    def stored_values(self) -> np.ndarray:
        """The page's `visible_values`, with colors in RGB order."""
        values = self.page.visible_values
        return values if self.channel_order == "RGB" else values[..., ::-1]


class ImageReference:
    """An image file that is decoded again on demand, so that its pixels take no memory."""

    def __init__(self, path: Path, normalizer: IntensityNormalizer) -> None:
        self._path = path.absolute()
        self._normalizer = normalizer
        self._signature = self._read_signature()

    def load_image(self) -> InputImage:
        if self._read_signature() != self._signature:
            raise UserError(f"{self._path} was modified or removed after its prediction.")
        return load_input_image(self._path, self._normalizer)

    def _read_signature(self) -> tuple[int, int] | None:
        status = self._path.stat() if self._path.exists() else None
        return status and (status.st_size, status.st_mtime_ns)


ImageLike = np.ndarray | Image.Image | str | Path | InputImage


def read_image(
    path: str | Path,
    normalizer: IntensityNormalizer,
    applies_orientation: bool = True,
    min_size: int = 0,
) -> np.ndarray:
    """Return a single-page file as `[H, W, 3]` uint8 RGB. See `ImageDecoder` for `min_size`."""
    return convert_page(_read_single_page(path, applies_orientation, min_size), normalizer).pixels


def read_pages(path: str | Path) -> Iterator[np.ndarray]:
    """Yield each page of a file as an array that `Predictor` takes, in the file's bit depth.

    A page is `[H, W, 1]` grayscale or `[H, W, 3]` BGR, or BGRA if it has transparent pixels.
    """
    for page in read_oriented_pages(path):
        pixels = page.pixels
        if page.is_transparent is not None:
            bgr = np.broadcast_to(pixels, (*pixels.shape[:2], 3))[..., ::-1]
            opaque_value = 255 if pixels.dtype == np.uint8 else 1
            yield np.dstack([bgr, (~page.is_transparent * opaque_value).astype(pixels.dtype)])
        elif pixels.dtype == np.uint8 and pixels.shape[2] == 3:
            yield cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)  # ten times as fast as NumPy's copy
        else:
            yield pixels[..., ::-1]


def load_input_image(source: ImageLike, normalizer: IntensityNormalizer) -> InputImage:
    """An array is grayscale, BGR or BGRA."""
    if isinstance(source, InputImage):
        return source
    if isinstance(source, (str, Path)):
        return convert_page(_read_single_page(source), normalizer)
    if isinstance(source, Image.Image):
        return convert_page(_read_pillow_page(source), normalizer)
    if not isinstance(source, np.ndarray):
        raise UserError(
            f"Expected a path, a PIL image or a NumPy array, got {type(source).__name__}."
        )
    channel_count = source.shape[2] if source.ndim == 3 else int(source.ndim == 2)
    if channel_count not in (1, 3, 4) or source.dtype.kind not in "uif":
        raise UserError(
            f"Expected numbers, [H, W] or [H, W, 1, 3 or 4]: not {source.dtype} "
            f"{list(source.shape)}."
        )
    check_pixel_count(source.shape[1], source.shape[0])
    try:
        page = build_page(StoredImage.from_interleaved(source))
    except UserError as error:
        raise UserError(f"Cannot use the array of shape {list(source.shape)}: {error}") from error
    return replace(convert_page(page, normalizer), channel_order="BGR")


def convert_page(page: Page, normalizer: IntensityNormalizer) -> InputImage:
    pixels = normalizer.convert_to_uint8(page.pixels, page.is_transparent)
    if pixels.shape[2] == 1:
        pixels = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB)
    if page.is_transparent is not None:
        if page.is_transparent.all():
            logger.warning("An image has alpha 0 in every pixel, so nothing in it is visible.")
        pixels = np.where(page.is_transparent[..., None], np.uint8(TRANSPARENT_FILL), pixels)
    # A flipped view of one row or column counts as contiguous, and PyTorch rejects it.
    is_usable = pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) >= 0
    return InputImage(pixels if is_usable else pixels.copy(), page)


def _read_single_page(
    path: str | Path, applies_orientation: bool = True, min_size: int = 0
) -> Page:
    with open_image(path) as file:
        if file.header.page_count > 1:
            raise UserError(
                f"{path} has {file.header.page_count} pages. The predict command reads them all, "
                "and Predictor takes `read_pages(path)`"
            )
        page = file.read_page(0, min_size)
    return orient_page(page, file.header.orientation if applies_orientation else 1)


def _read_pillow_page(image: Any) -> Page:
    """Pillow truncates 16-bit color and takes channels for pages, so a file that it has not
    decoded yet is read by path."""
    is_undecoded_file = getattr(image, "tile", None) and getattr(image, "filename", None)
    if is_undecoded_file and image.format in ("PNG", "TIFF", "PPM", "JPEG2000"):
        with open_image(image.filename) as file:
            # After `seek`, the page is the caller's choice, which only Pillow's numbering gives.
            if not image.tell() or file.header.page_count == getattr(image, "n_frames", 1):
                return orient_page(file.read_page(image.tell()), file.header.orientation)
    page = build_page(convert_pillow_image(image))  # Decoding a TIFF applies its orientation.
    return orient_page(page, get_pillow_orientation(image))
