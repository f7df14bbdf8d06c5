"""Samples training crops from large images, which are decoded once for many crops."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .annotations import EdgeAnnotations
from .dataset_dicts import DatasetDict
from .transforms import ScaleTranslateTransform

DEFAULT_POOL_BYTES = 2 << 30  # for all loader workers together
_MIN_IMAGE_COUNT = 2  # in a pool, whatever their size
_MAX_CROP_QUOTA = 64
# Of a crop containing a random object. If objects are sparse, uniform crops are nearly all empty.
_OBJECT_CROP_PROBABILITY = 0.5


class _PooledImage:
    def __init__(
        self, record: DatasetDict, image: np.ndarray, annotations: EdgeAnnotations, crop_size: int
    ) -> None:
        self.record = {key: value for key, value in record.items() if key != "annotations"}
        self.image = image
        self.classes = annotations.classes
        self.is_box = annotations.is_box
        self.masks = annotations.to_masks(*image.shape[:2])
        self.boxes = self.masks.get_bounding_boxes().tensor.numpy()
        self.remaining_crops = min(image.shape[0] * image.shape[1] / crop_size**2, _MAX_CROP_QUOTA)

    def sample_crop(self, crop_size: int) -> tuple[np.ndarray, EdgeAnnotations]:
        image_size = np.array(self.image.shape[1::-1])
        point = np.random.rand(2) * image_size
        if len(self.boxes) and np.random.rand() < _OBJECT_CROP_PROBABILITY:
            point = self.boxes[np.random.randint(len(self.boxes))].reshape(2, 2).mean(0)
        max_corner = (image_size - crop_size).clip(0)
        corner = (point - np.random.rand(2) * crop_size).clip(0, max_corner).astype(int)
        keep = ((self.boxes[:, :2] < corner + crop_size) & (self.boxes[:, 2:] > corner)).all(1)
        transform = ScaleTranslateTransform(image_size, image_size, -corner, (crop_size, crop_size))
        annotations = EdgeAnnotations.from_masks(
            self.masks[keep], self.classes[keep], self.is_box[keep]
        )
        annotations = annotations.apply_transform(transform).clip_to_image(crop_size, crop_size)
        self.remaining_crops -= 1
        return transform.apply_image(self.image), annotations


@dataclass
class CropPool:
    """A cache of decoded images, from which square crops are sampled.

    An image can be evicted once it has supplied its quota: about as many crops as would tile it.
    While the pool is full and none can be evicted, a request for a new image gets a crop of a
    random pooled image instead.
    """

    crop_size: int  # image pixels
    max_bytes: int = DEFAULT_POOL_BYTES
    images: dict[str, _PooledImage] = field(default_factory=dict)  # by file name

    def sample_crop(
        self,
        record: DatasetDict,
        load_sample: Callable[[DatasetDict], tuple[np.ndarray, EdgeAnnotations]],
    ) -> tuple[DatasetDict, np.ndarray, EdgeAnnotations]:
        """Sample a crop, of `record`'s image if possible.

        Args:
            load_sample: returns a record's decoded image and annotations.

        Returns:
            The record of the image that was cropped, the crop, and the crop's annotations.
        """
        file_name = record["file_name"]
        if file_name not in self.images and self._ensure_capacity():
            self.images[file_name] = _PooledImage(record, *load_sample(record), self.crop_size)
        source = self.images.get(file_name)
        if source is None:
            source = list(self.images.values())[np.random.randint(len(self.images))]
        return source.record, *source.sample_crop(self.crop_size)

    def _ensure_capacity(self) -> bool:
        """Return whether an image can be added, after evicting one if necessary and allowed."""
        used_bytes = sum(entry.image.nbytes for entry in self.images.values())
        if len(self.images) < _MIN_IMAGE_COUNT or used_bytes < self.max_bytes:
            return True
        file_name = min(self.images, key=lambda name: self.images[name].remaining_crops)
        if self.images[file_name].remaining_crops > 0:
            return False
        del self.images[file_name]
        return True
