"""Caches decoded training images, so that they are not decoded again in every epoch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np

from .dataset_dicts import DatasetDict

# Pixels, and the (width, height) to which the annotations' coordinates refer.
DecodedImage = tuple[np.ndarray, np.ndarray]
_KEY_FIELDS = ("file_name", "ignore_exif", "width", "height")


@dataclass
class ImageCache:
    """Nothing is evicted, as every image is equally likely to be requested next."""

    max_size: int  # the longest edge in pixels that augmentation can resize an image to
    free_bytes: int
    images: dict[tuple, DecodedImage] = field(default_factory=dict)

    def read_image(
        self, record: DatasetDict, decode: Callable[[DatasetDict], DecodedImage]
    ) -> DecodedImage:
        key = tuple(map(record.get, _KEY_FIELDS))
        if key in self.images:
            image, annotated_size = self.images[key]
        else:
            image, annotated_size = decode(record)
            image = self._downscale_image(image)
            if image.nbytes <= self.free_bytes:
                self.images[key] = image, annotated_size
                self.free_bytes -= image.nbytes
        return image.copy(), annotated_size  # A user's augmentation may modify it in place.

    def _downscale_image(self, image: np.ndarray) -> np.ndarray:
        """Downscale by an integer factor, rounding sizes up as a JPEG decoder does."""
        factor = max(max(image.shape[:2]) // self.max_size, 1)
        size = [-(-length // factor) for length in image.shape[1::-1]]
        return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
