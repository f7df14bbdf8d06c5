"""Selects a decoder by file content, and decodes every format other than TIFF.

Pillow reads 8-bit images. It truncates or rescales higher bit depths, which imagecodecs and OpenCV
read.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .image_types import (
    MAX_TRAILING_CHANNELS,
    ImageDecoder,
    ImageHeader,
    StoredImage,
    check_pixel_count,
)

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
_8_BIT_FORMATS = ("JPEG", "MPO", "PNG", "BMP", "GIF", "WEBP", "AVIF", "HEIF")
_STORED_MODES = ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "F")


def open_decoder(path: str) -> ImageDecoder:
    try:
        return PillowDecoder(Image.open(path, formats=_PILLOW_FORMATS))
    except UnidentifiedImageError:
        pass
    import imagecodecs

    with Path(path).open("rb") as file:
        signature = file.read(64)
    if imagecodecs.tiff_check(signature):
        from .tiff_decoder import TiffDecoder

        return TiffDecoder(path)
    if imagecodecs.jpegxl_check(signature):
        array = imagecodecs.jpegxl_decode(Path(path).read_bytes())
        return ArrayDecoder(array)
    if imagecodecs.exr_check(signature):
        return ArrayDecoder(imagecodecs.exr_decode(Path(path).read_bytes()))
    _register_heif_plugin()
    try:
        return PillowDecoder(Image.open(path, formats=("HEIF",)))
    except UnidentifiedImageError:
        return ArrayDecoder(_decode_with_opencv(Path(path).read_bytes()))  # color PFM


class PillowDecoder:
    def __init__(self, image: Any) -> None:
        self._image = image
        self._decode_full_depth = _select_full_depth_decoder(image)
        self.is_8_bit_format = image.format in _8_BIT_FORMATS and not self._decode_full_depth
        # An MPO's other images are previews, depth maps or a second viewpoint.
        page_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        self.header = ImageHeader(
            image.width, image.height, get_pillow_orientation(image), page_count
        )

    def read_page(self, page_index: int, min_size: int = 0) -> StoredImage:
        image = self._image
        check_pixel_count(*image.size)
        if self._decode_full_depth:
            return self._decode_full_depth(Path(image.filename).read_bytes(), page_index)
        if self.header.page_count > 1:
            image.seek(page_index)
        if min_size and image.format in ("JPEG", "MPO"):
            width, height = (max(1, size * min_size // max(image.size)) for size in image.size)
            image.draft(None, (width, height))
        return convert_pillow_image(image)

    def close(self) -> None:
        self._image.close()


class ArrayDecoder:
    """Serves a file whose codec has no separate header reader, and that is already decoded."""

    def __init__(self, array: np.ndarray) -> None:
        is_sequence = array.ndim == 4 or (
            array.ndim == 3 and array.shape[2] > MAX_TRAILING_CHANNELS
        )
        self._pages = array if is_sequence else array[None]
        page_count, height, width = self._pages.shape[:3]
        self.header = ImageHeader(width, height, page_count=page_count)

    def read_page(self, page_index: int, min_size: int = 0) -> StoredImage:
        check_pixel_count(self.header.width, self.header.height)
        return StoredImage.from_interleaved(self._pages[page_index])

    def close(self) -> None:
        pass


def convert_pillow_image(image: Image.Image) -> StoredImage:
    check_pixel_count(*image.size)
    if image.mode not in _STORED_MODES and not image.mode.startswith("I"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    array = np.array(image)
    if image.mode == "1":
        array = array.view(np.uint8) > 0  # Pillow stores True as 255.
    stored = StoredImage.from_interleaved(array.astype(array.dtype.newbyteorder("="), copy=False))
    if stored.alpha is None and image.has_transparency_data:
        stored = replace(stored, alpha=np.array(image.convert("RGBA").getchannel("A")))
    if image.mode in ("P", "PA"):
        stored = replace(stored, palette=np.array(image.getpalette(), np.uint8).reshape(-1, 3))
    return stored


def get_pillow_orientation(image: Image.Image) -> int:
    # `getexif` decodes a PNG that has no EXIF chunk before its pixel data.
    has_exif = image.format != "PNG" or "exif" in image.info
    return image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1


def _select_full_depth_decoder(image: Any) -> Callable[[bytes, int], StoredImage] | None:
    """Return a decoder of `(file content, page index)` if Pillow would alter `image`'s values."""
    if image.format == "PNG" and image.tile and ";16" in image.tile[0].args:
        return _decode_png
    if image.format == "JPEG2000" and image.mode not in ("P", "PA", "CMYK"):
        return _decode_jpeg2000
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        is_scaled = image.tile[0].codec_name != "raw"
        max_value = image.tile[0].args[-1] if is_scaled else 65535 if image.mode == "I" else 255
        if max_value > 255:
            return lambda content, _: StoredImage.from_interleaved(_decode_with_opencv(content))
        return lambda content, _: _restore_max_value(convert_pillow_image(image), max_value)
    return None


def _decode_png(content: bytes, page_index: int) -> StoredImage:
    import imagecodecs

    return StoredImage.from_interleaved(imagecodecs.apng_decode(content, index=page_index))


def _decode_jpeg2000(content: bytes, page_index: int) -> StoredImage:
    import imagecodecs

    return StoredImage.from_interleaved(imagecodecs.jpeg2k_decode(content))


def _restore_max_value(stored: StoredImage, max_value: int) -> StoredImage:
    """Undo Pillow's scaling of a PNM file from 0 to `max_value` to 0 to 255."""
    stored_levels = np.rint(np.arange(256) * (max_value / 255)).astype(np.uint8)
    return StoredImage(stored_levels[stored.values], white_level=max_value)


def _decode_with_opencv(content: bytes) -> np.ndarray:
    array = (
        cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED) if content else None
    )
    if array is None:
        raise ValueError("it is corrupt, or is not an image")
    return array[..., [2, 1, 0, 3][: array.shape[2]]] if array.ndim == 3 else array


@cache
def _register_heif_plugin() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)
