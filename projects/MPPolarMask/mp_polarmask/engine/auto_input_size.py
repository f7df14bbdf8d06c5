"""Resolves the network's input size and the crop scale, from the sizes of images and objects."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode

from ..config.auto_values import (
    CROP_ZOOM,
    DEFAULT_INPUT_SIZE,
    TEST_SIZES,
    TOKEN_STRIDE,
    TRAIN_SIZES,
    TRAINED_SCALE,
    get_resolved_value,
    is_auto,
    is_auto_selected,
    reset_auto_values,
    set_auto_test_sizes,
    set_auto_value,
)
from ..data.dataset_dicts import DatasetDict, list_box_sizes
from ..data.resizing import get_crop_size

# Sizes are in pixels of the network's input.
_MIN_INPUT_SIZE = 256
_MAX_INPUT_SIZE = 1024
_MIN_OBJECT_SIZE = 20  # over two strides of the finest pyramid level
_TARGET_OBJECT_SIZE = 36  # for crops; it improved the accuracy on nuclei
# A thin object is as hard to detect as a compact one of this many times its thickness.
_SIZE_PER_THICKNESS = 4
_MAX_CROP_SCALE = 2.5
# The size of a crop, relative to the 99th percentile of the boxes' longest edges.
_CROP_TO_OBJECT_RATIO = 1.5
# Upscaling beyond this factor adds no information, so it does not lengthen an epoch.
_MAX_EPOCH_SCALE = 1.5
_TARGET_TOKENS_PER_EDGE = 24
_TOKEN_STRIDE_RANGE = (11, 16)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _DatasetSizes:
    """The sizes of N images and their M objects, in pixels of the original images."""

    image_sizes: np.ndarray  # (N, 2): the shortest and the longest edge, after INPUT.CROP
    box_sizes: np.ndarray  # (M, 2): width and height
    image_indices: np.ndarray  # (M,)

    @classmethod
    def from_records(cls, records: Sequence[DatasetDict], crop_cfg: CfgNode) -> "_DatasetSizes":
        """Crowd regions are ignored. Without any object, the first image counts as one."""
        rows = [
            [*box_size, image_index]
            for image_index, record in enumerate(records)
            for box_size in list_box_sizes(record)
        ]
        table = np.array(rows or [[records[0]["width"], records[0]["height"], 0]])
        image_sizes = np.array([sorted([record["width"], record["height"]]) for record in records])
        return cls(
            image_sizes=_compute_mean_crop_sizes(image_sizes, crop_cfg),
            box_sizes=table[:, :2].clip(1),
            image_indices=table[:, 2].astype(int),
        )

    @property
    def longest_edges(self) -> np.ndarray:
        """The longest edge of each image, of shape (N,)."""
        return self.image_sizes[:, 1]

    def compute_required_crop_size(self, scale_factor: float) -> float:
        """Return the crop size, after scaling by `scale_factor`, that large objects need."""
        large_box_size = np.percentile(self.box_sizes.max(1), 99)
        return float(_CROP_TO_OBJECT_RATIO * scale_factor * large_box_size)


def resolve_input_sizes(
    cfg: CfgNode,
    records: Sequence[DatasetDict],
    relative_thickness: float = 1,
    is_resumed: bool = False,
) -> None:
    """Resolve the training and test sizes, INPUT.CROP_ZOOM, INPUT.TRAINED_* and the token stride.

    Args:
        records: the training set's dataset dicts, or a sample of them.
        relative_thickness: the median ratio of an object's thickness to the size of its box.
        is_resumed: keep the auto-selected training sizes, crop scale and token stride. In a new
            run they are resolved again, since the config may come from a run on other data.
    """
    reset_auto_values(cfg, *TEST_SIZES, *TRAINED_SCALE)
    if not is_resumed:
        reset_auto_values(cfg, CROP_ZOOM, TOKEN_STRIDE)
    if not (is_resumed and all(is_auto_selected(cfg, key) for key in TRAIN_SIZES)):
        reset_auto_values(cfg, *TRAIN_SIZES)
    input_cfg = cfg.INPUT
    sizes = _DatasetSizes.from_records(records, input_cfg.CROP)
    _resolve_training_sizes(cfg, sizes, relative_thickness)

    if input_cfg.CROP_ZOOM:
        logger.info("Training on crops, at %g times the original resolution.", input_cfg.CROP_ZOOM)
        scale_factors = np.full(len(records), input_cfg.CROP_ZOOM)
        # Tools that do not tile, such as DefaultPredictor, then resize by the same factor.
        test_size = round(input_cfg.CROP_ZOOM * np.median(sizes.longest_edges))
        set_auto_test_sizes(cfg, test_size, test_size)
    else:
        size_limits = max(input_cfg.MIN_SIZE_TRAIN), input_cfg.MAX_SIZE_TRAIN
        scale_factors = (size_limits / sizes.image_sizes).min(1)
        set_auto_test_sizes(cfg, *size_limits)
    token_stride = round(input_cfg.MAX_SIZE_TRAIN / _TARGET_TOKENS_PER_EDGE)
    set_auto_value(cfg, TOKEN_STRIDE, int(np.clip(token_stride, *_TOKEN_STRIDE_RANGE)))
    _record_training_scale(cfg, sizes, scale_factors)


def compute_samples_per_image(cfg: CfgNode, records: Sequence[DatasetDict]) -> float:
    """Return the mean number of training samples that one epoch takes from an image.

    It is 1 without crops. With crops, an image counts as many times as crops are needed to cover
    it, but at most once per object, and at least once.
    """
    crops_per_pixel = (min(cfg.INPUT.CROP_ZOOM, _MAX_EPOCH_SCALE) / get_crop_size(cfg)) ** 2
    crop_counts = [crops_per_pixel * record["width"] * record["height"] for record in records]
    object_counts = [len(record.get("annotations", [])) for record in records]
    return float(np.minimum(crop_counts, object_counts).clip(min=1).mean())


def _resolve_training_sizes(cfg: CfgNode, sizes: _DatasetSizes, relative_thickness: float) -> None:
    """Resolve INPUT.CROP_ZOOM, MAX_SIZE_TRAIN and MIN_SIZE_TRAIN."""
    thickness_factor = min(_SIZE_PER_THICKNESS * relative_thickness, 1)
    object_sizes = np.sqrt(sizes.box_sizes.prod(1)) * thickness_factor
    object_to_image_ratio = np.median(object_sizes / sizes.longest_edges[sizes.image_indices])
    base_size = np.clip(np.median(sizes.longest_edges), _MIN_INPUT_SIZE, DEFAULT_INPUT_SIZE)
    has_small_objects = object_to_image_ratio * base_size < _MIN_OBJECT_SIZE
    crop_scale = _select_crop_scale(cfg, sizes, np.median(object_sizes), has_small_objects)
    set_auto_value(cfg, CROP_ZOOM, _round_significant(crop_scale))

    input_cfg = cfg.INPUT
    if is_auto(cfg, "INPUT.MAX_SIZE_TRAIN"):
        if input_cfg.CROP_ZOOM:
            required_size = sizes.compute_required_crop_size(input_cfg.CROP_ZOOM)
            input_size = np.clip(required_size, _MIN_INPUT_SIZE, DEFAULT_INPUT_SIZE)
        else:
            required_size = _MIN_OBJECT_SIZE / object_to_image_ratio
            input_size = np.clip(required_size, base_size, _MAX_INPUT_SIZE)
        aligned_size = 32 * math.ceil(input_size / 32)
        min_sizes = get_resolved_value(cfg, "INPUT.MIN_SIZE_TRAIN", [aligned_size])
        set_auto_value(cfg, "INPUT.MAX_SIZE_TRAIN", max(min_sizes))
    set_auto_value(cfg, "INPUT.MIN_SIZE_TRAIN", (input_cfg.MAX_SIZE_TRAIN,))


def _select_crop_scale(
    cfg: CfgNode, sizes: _DatasetSizes, median_object_size: float, has_small_objects: bool
) -> float:
    """Return the scale factor of training crops, or 0 to train on full images.

    `has_small_objects` means that the objects are below `_MIN_OBJECT_SIZE` in a full image of at
    most the default input size.
    """
    has_auto_sizes = all(is_auto(cfg, key) for key in (*TRAIN_SIZES, *TEST_SIZES))
    # For small objects, crops cost less than an enlarged image, but large objects must fit in them.
    if has_small_objects and has_auto_sizes and not cfg.INPUT.CROP.ENABLED:
        target_scale = min(_TARGET_OBJECT_SIZE / median_object_size, _MAX_CROP_SCALE)
        if sizes.compute_required_crop_size(target_scale) <= DEFAULT_INPUT_SIZE:
            return target_scale
    # Otherwise crop only if a full image at the minimum scale would exceed the largest input.
    min_scale = min(_MIN_OBJECT_SIZE / median_object_size, _MAX_CROP_SCALE)
    max_input_size = max(_MAX_INPUT_SIZE, get_resolved_value(cfg, "INPUT.MAX_SIZE_TRAIN", 0))
    return min_scale if min_scale * np.median(sizes.longest_edges) > max_input_size else 0.0


def _record_training_scale(cfg: CfgNode, sizes: _DatasetSizes, scale_factors: np.ndarray) -> None:
    """Resolve INPUT.TRAINED_*. `scale_factors`, of shape (N,), resize each image to the input."""
    image_percentiles = np.percentile(sizes.longest_edges, [50, 95])
    scaled_box_sizes = sizes.box_sizes.max(1) * scale_factors[sizes.image_indices]
    box_percentiles = np.percentile(scaled_box_sizes, [50, 99])
    set_auto_value(cfg, "INPUT.TRAINED_SIDES", [round(size) for size in image_percentiles])
    set_auto_value(cfg, "INPUT.TRAINED_ZOOM", _round_significant(np.median(scale_factors)))
    set_auto_value(
        cfg, "INPUT.TRAINED_OBJECT_SIDES", [_round_significant(size) for size in box_percentiles]
    )
    object_counts = np.bincount(sizes.image_indices, minlength=len(sizes.image_sizes))
    object_count = max(math.ceil(np.percentile(object_counts, 90)), 1)
    set_auto_value(cfg, "INPUT.TRAINED_OBJECT_COUNT", object_count)


def _compute_mean_crop_sizes(image_sizes: np.ndarray, crop_cfg: CfgNode) -> np.ndarray:
    """Return the mean size of Detectron2's `RandomCrop` for each of the (N, 2) `image_sizes`."""
    if not crop_cfg.ENABLED:
        return image_sizes
    is_range = crop_cfg.TYPE.endswith("range")
    crop_size = np.mean(crop_cfg.SIZE) if is_range else np.sort(crop_cfg.SIZE)
    if crop_cfg.TYPE.startswith("absolute"):
        return np.minimum(image_sizes, crop_size)
    return image_sizes * ((1 + crop_size) / 2 if is_range else crop_size)


def _round_significant(value: float) -> float:
    """Round to three significant digits."""
    return float(f"{value:.3g}")
