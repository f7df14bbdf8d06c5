"""The image and object sizes that a model was trained on.

A scale factor is the number of network input pixels per image pixel. The size of an image or an
object is its longest edge.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from detectron2.config import CfgNode

from ..data.resizing import compute_resized_size, get_crop_size
from ..modeling.postprocessing import ImageSize

_SIZE_TOLERANCE = 1.25  # The default scale jitter covers this ratio.
_MIN_CLOSE_UP_FRACTION = 0.75  # of an image's size, which the large objects of close-ups reach
_DEFAULT_THRESHOLD = 0.5
_MAX_UNTILED_SIZE = 1024  # input pixels, for a model that was trained on crops
_MAX_INPUT_SIZE = 2048  # input pixels of a single pass of such a model
# For a run that stored no sizes: its images' 95th percentile and its objects' median and 99th
# percentile, as multiples of its input size.
_ASSUMED_IMAGE_RATIO = 1.4
_ASSUMED_OBJECT_RATIOS = (0.15, 0.5)


@dataclass(frozen=True)
class TrainingScale:
    test_sizes: tuple[int, int]  # INPUT.MIN_SIZE_TEST and INPUT.MAX_SIZE_TEST
    input_size: int  # of the network in training
    scale_factor: float  # the median in training
    max_trained_size: float  # image pixels, up to which an image is like the training images
    max_unprobed_size: float  # image pixels, up to which no sample tiles are predicted
    median_object_size: float  # input pixels
    max_object_size: float  # input pixels: the 99th percentile
    max_object_count: int  # per training image: the 90th percentile, or 0 if unknown
    is_cropped: bool  # whether the model was trained on crops
    has_close_ups: bool  # whether objects can fill an image, as in most photography
    score_threshold: float  # of the detections that select a scale

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "TrainingScale":
        input_cfg = cfg.INPUT
        is_cropped = input_cfg.CROP_ZOOM > 0
        max_test_size = input_cfg.MAX_SIZE_TEST
        min_test_size = min(input_cfg.MIN_SIZE_TEST or max_test_size, max_test_size)
        input_size = get_crop_size(cfg) if is_cropped else min_test_size
        scale_factor = input_cfg.TRAINED_ZOOM or 1.0
        image_sizes = input_cfg.TRAINED_SIDES
        image_sizes = image_sizes or (max_test_size, _ASSUMED_IMAGE_RATIO * max_test_size)
        assumed_sizes = [ratio * input_size for ratio in _ASSUMED_OBJECT_RATIOS]
        median_object_size, max_object_size = input_cfg.TRAINED_OBJECT_SIDES or assumed_sizes
        max_object_fraction = max_object_size / (scale_factor * image_sizes[0])
        has_close_ups = max_object_fraction >= _MIN_CLOSE_UP_FRACTION and not is_cropped
        max_trained_size = max_unprobed_size = _SIZE_TOLERANCE * image_sizes[1]
        if has_close_ups:
            # Up to this size, the median object is in the trained range at either scale.
            object_size_ratio = max_object_size / median_object_size
            max_unprobed_size = max(max_trained_size, object_size_ratio * image_sizes[0])
        threshold = cfg.MODEL.MP_POLARMASK.SCORE_THRESH_PREDICT
        return cls(
            test_sizes=(input_cfg.MIN_SIZE_TEST, max_test_size),
            input_size=input_size,
            scale_factor=scale_factor,
            max_trained_size=max_trained_size,
            max_unprobed_size=max_unprobed_size,
            median_object_size=median_object_size,
            max_object_size=max_object_size,
            max_object_count=input_cfg.TRAINED_OBJECT_COUNT,
            is_cropped=is_cropped,
            has_close_ups=has_close_ups or not input_cfg.TRAINED_OBJECT_SIDES,
            score_threshold=threshold if 0 < threshold < 1 else _DEFAULT_THRESHOLD,
        )

    @property
    def has_large_images(self) -> bool:
        """Whether the training images are themselves tiled in prediction."""
        return self.is_cropped and self.test_sizes[1] > _MAX_UNTILED_SIZE

    @property
    def tile_size(self) -> int:
        """The input pixels of a training image, or of a crop if the images were large."""
        has_small_images = self.is_cropped and not self.has_large_images
        return self.test_sizes[1] if has_small_images else self.input_size

    def compute_input_size(self, image_size: ImageSize) -> ImageSize:
        """Return the (height, width) of the network's input for a single pass over an image."""
        limits = self.test_sizes
        if self.is_cropped:
            scaled_size = round(self.scale_factor * max(image_size))
            limits = (min(max(scaled_size, 1), _MAX_INPUT_SIZE),) * 2
        height, width = compute_resized_size(torch.tensor(image_size), *limits).tolist()
        return height, width

    def compute_resize_factor(self, image_size: ImageSize) -> float:
        """Return the scale factor that gives an image the test size."""
        return int(compute_resized_size(torch.tensor(image_size), *self.test_sizes).max()) / max(
            image_size
        )

    def is_ambiguous(self, image_size: ImageSize) -> bool:
        """Whether an image may have a larger field of view or a higher resolution than in training.
        It does not matter which if the test size is large enough to keep the scale factor."""
        is_shrunk = _SIZE_TOLERANCE * self.compute_resize_factor(image_size) < self.scale_factor
        return max(image_size) > self.max_trained_size and is_shrunk

    def is_field_of_objects(self, object_sizes: Sequence[float]) -> bool:
        """Whether an image has more objects than a training image, all of a trained size.

        Args:
            object_sizes: in image pixels.
        """
        return 0 < self.max_object_count < len(object_sizes) and (
            max(object_sizes) * self.scale_factor <= _SIZE_TOLERANCE * self.max_object_size
        )

    def is_too_large_for_one_pass(self, image_size: ImageSize) -> bool:
        return self.is_cropped and self.scale_factor * max(image_size) > _MAX_UNTILED_SIZE
