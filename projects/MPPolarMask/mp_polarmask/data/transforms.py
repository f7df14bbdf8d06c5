"""Resizing, scale jitter, color jitter and mosaics, as Detectron2 transforms."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from numpy.typing import ArrayLike
from PIL import Image

from ..config import get_option
from ..config.auto_values import (
    FLIP,
    QUARTER_TURNS,
    TEST_SIZES,
    TRAIN_SIZES,
    get_resolved_value,
    is_user_set,
    require_resolved,
)
from ..errors import UserError
from .annotations import EdgeAnnotations
from .resizing import compute_resized_size

_PADDING_VALUE = 115  # about ImageNet's mean, which is what batches are padded with
_MOSAIC_SCALE_RANGE = (0.6, 0.9)
_MOSAIC_CENTER_RANGE = (0.3, 0.7)  # fractions of the canvas size
_RGB_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


class ScaleTranslateTransform(T.Transform):
    """Resizes an image and translates it on a canvas, which crops or pads it.

    Only the visible region is resampled, and only once.
    """

    def __init__(
        self,
        source_size: ArrayLike,
        scaled_size: ArrayLike,
        offset: ArrayLike,
        canvas_size: ArrayLike,
    ) -> None:
        """
        Args:
            source_size: the (width, height) of the input.
            scaled_size: the (width, height) to resize the input to.
            offset: the (x, y) of the resized image's top left corner on the canvas.
            canvas_size: the (width, height) of the output.
        """
        super().__init__()
        self.source_size = np.array(source_size)
        self.scaled_size = np.array(scaled_size)
        self.offset = np.array(offset)
        self.canvas_size = np.array(canvas_size)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return coords * (self.scaled_size / self.source_size) + self.offset

    def apply_image(self, img: np.ndarray) -> np.ndarray:
        return self._render_canvas(img, Image.Resampling.BILINEAR, _PADDING_VALUE)

    def apply_segmentation(self, segmentation: np.ndarray) -> np.ndarray:
        return self._render_canvas(segmentation, Image.Resampling.NEAREST, 0)

    def _render_canvas(
        self, image: np.ndarray, resampling: Image.Resampling, padding_value: int
    ) -> np.ndarray:
        start = np.maximum(self.offset, 0)  # The visible region, on the canvas.
        end = np.minimum(self.offset + self.scaled_size, self.canvas_size)
        scale_factors = self.scaled_size / self.source_size
        source_box = (np.stack([start, end]) - self.offset) / scale_factors
        # Pillow copies its input, so it gets only the visible region plus the filter's radius.
        margin = np.maximum(1 / scale_factors, 1) + 1
        crop_start = (source_box[0] - margin).clip(0).astype(int)
        crop_end = (source_box[1] + margin).astype(int)
        crop = image[crop_start[1] : crop_end[1], crop_start[0] : crop_end[0]]
        box = np.minimum(source_box - crop_start, crop.shape[1::-1])
        region = _resize_region(crop.astype(np.uint8, copy=False), box, end - start, resampling)
        if (end - start == self.canvas_size).all():
            return region
        canvas = np.full((*self.canvas_size[::-1], *region.shape[2:]), padding_value, np.uint8)
        canvas[start[1] : end[1], start[0] : end[0]] = region
        return canvas


def _resize_region(
    image: np.ndarray, box: np.ndarray, size: np.ndarray, resampling: Image.Resampling
) -> np.ndarray:
    """Resize the region between the two corners in `box` to `size`. All are (x, y), in pixels."""
    step = (box[1] - box[0]) / size
    if resampling == Image.Resampling.BILINEAR and (step <= 1).all():
        # Upsampling needs no antialiasing, and OpenCV does it several times as fast as Pillow.
        matrix = np.c_[np.diag(step), box[0] + (step - 1) / 2]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, matrix, size.tolist(), None, flags, cv2.BORDER_REPLICATE)
    return np.array(Image.fromarray(image).resize(size.tolist(), resampling, tuple(box.ravel())))


class PredictionResize(T.Augmentation):
    """`ResizeShortestEdge` with the rounding of `Predictor` and of exported models."""

    def __init__(self, min_size: int, max_size: int) -> None:
        super().__init__()
        self.min_size = min_size
        self.max_size = max_size

    def get_transform(self, image: np.ndarray) -> T.Transform:
        source_size = image.shape[1::-1]
        size = compute_resized_size(torch.tensor(source_size), self.min_size, self.max_size).numpy()
        return ScaleTranslateTransform(source_size, size, (0, 0), size)


class ScaleJitter(T.Augmentation):
    """Scales the output of `resize` by a random factor in `scale_range`, then crops or pads it to
    `fixed_size` (width, height) or, without one, back to the size that `resize` gave."""

    def __init__(
        self,
        resize: T.ResizeShortestEdge,
        scale_range: tuple[float, float],
        fixed_size: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.resize = resize
        self.scale_range = scale_range
        self.fixed_size = fixed_size

    def get_transform(self, image: np.ndarray) -> T.Transform:
        resize = self.resize.get_transform(image)
        base_size = np.maximum([resize.new_w, resize.new_h], 1)
        scale_factor = np.random.uniform(*self.scale_range)
        scaled_size = np.maximum(base_size * scale_factor, 1).round().astype(int)
        canvas_size = np.array(self.fixed_size) if self.fixed_size else base_size
        offset = _sample_offset(scaled_size, canvas_size)
        return ScaleTranslateTransform(image.shape[1::-1], scaled_size, offset, canvas_size)


class ColorJitter(T.Augmentation):
    """Scales brightness, contrast and saturation by random factors within 1 ± `strength`, in one
    pass. Hue is unchanged, because it may distinguish classes."""

    def __init__(self, strength: float, image_format: str = "RGB") -> None:
        super().__init__()
        self.strength = strength
        self.image_format = image_format

    def get_transform(self, image: np.ndarray) -> T.Transform:
        factors = np.random.uniform(max(1 - self.strength, 0), 1 + self.strength, 3)
        brightness, contrast, saturation = factors
        luma_weights = _RGB_LUMA_WEIGHTS[:: -1 if self.image_format == "BGR" else 1]
        saturation_matrix = saturation * np.eye(3) + (1 - saturation) * luma_weights
        mean_luma = np.full(3, luma_weights @ cv2.mean(image)[:3])
        matrix = brightness * np.c_[contrast * saturation_matrix, (1 - contrast) * mean_luma]
        return T.ColorTransform(partial(cv2.transform, m=matrix))


def compose_mosaic(
    samples: list[tuple[np.ndarray, EdgeAnnotations]],
) -> tuple[np.ndarray, EdgeAnnotations]:
    """Split a canvas into quadrants at a random point, and fill each with a crop of one sample.

    Args:
        samples: four images with their annotations. The canvas has the size of the first.
    """
    canvas = np.empty_like(samples[0][0])
    canvas_size = np.array(canvas.shape[1::-1])
    center = (canvas_size * np.random.uniform(*_MOSAIC_CENTER_RANGE, 2)).astype(int)
    if not center.all():
        return samples[0]
    quadrant_annotations = []
    for (image, annotations), is_after_center in zip(samples, np.ndindex(2, 2)):
        start = np.where(is_after_center, center, 0)
        end = np.where(is_after_center, canvas_size, center)
        quadrant_size = end - start
        source_size = np.array(image.shape[1::-1])
        scale_factor = max(np.random.uniform(*_MOSAIC_SCALE_RANGE), *(quadrant_size / source_size))
        scaled_size = np.ceil(source_size * scale_factor).astype(int)
        offset = _sample_offset(scaled_size, quadrant_size)
        transform = ScaleTranslateTransform(source_size, scaled_size, offset, quadrant_size)
        canvas[start[1] : end[1], start[0] : end[0]] = transform.apply_image(image)
        quadrant_annotations.append(
            annotations.apply_transform(transform).clip_to_image(*quadrant_size)
        )
        quadrant_annotations[-1].edges += start
    return canvas, EdgeAnnotations.cat(quadrant_annotations)


def _sample_offset(image_size: np.ndarray, canvas_size: np.ndarray) -> np.ndarray:
    """Return a random (x, y) at which, along each axis, the smaller extent lies in the larger."""
    return ((canvas_size - image_size) * np.random.rand(2)).round().astype(int)


def get_flip_mode(cfg: CfgNode) -> str:
    """Return INPUT.RANDOM_FLIP if it is user-set, else "none", or "horizontal" for COCO.

    A flip turns a left arrow into a right one, and the annotations do not show whether that changes
    an object's class. None of COCO's classes depends on it.
    """
    if is_user_set(cfg, FLIP):
        return cfg.INPUT.RANDOM_FLIP
    names = cfg.DATASETS.TRAIN
    is_coco = names and all(name.startswith(("coco_2014", "coco_2017")) for name in names)
    return "horizontal" if is_coco else "none"


def build_augmentations(cfg: CfgNode, is_train: bool = True) -> list[T.Augmentation | T.Transform]:
    """Build the augmentations that `cfg.INPUT` selects.

    Mosaics and copy-paste are not among them: `PolarDatasetMapper` applies those.
    """
    input_cfg = cfg.INPUT
    if not is_train:
        require_resolved(cfg, TEST_SIZES if input_cfg.MIN_SIZE_TEST else ())  # 0 disables resizing.
        return [PredictionResize(input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST)]
    require_resolved(cfg, (*TRAIN_SIZES, "INPUT.SCALE_JITTER"))
    flip = get_flip_mode(cfg)
    get_option(FLIP, flip, dict.fromkeys(["horizontal", "vertical", "none"]))
    _validate_fixed_size(input_cfg.FIXED_SIZE)
    resize = T.ResizeShortestEdge(
        input_cfg.MIN_SIZE_TRAIN, input_cfg.MAX_SIZE_TRAIN, input_cfg.MIN_SIZE_TRAIN_SAMPLING
    )
    augmentations = []
    if input_cfg.CROP.ENABLED:
        augmentations.append(T.RandomCrop(input_cfg.CROP.TYPE, input_cfg.CROP.SIZE))
    augmentations.append(ScaleJitter(resize, input_cfg.SCALE_JITTER, input_cfg.FIXED_SIZE))
    if flip != "none":
        is_vertical = flip == "vertical"
        augmentations.append(T.RandomFlip(horizontal=not is_vertical, vertical=is_vertical))
    if get_resolved_value(cfg, QUARTER_TURNS, 0) > 0:
        rotation = T.RandomRotation([0, 90, 180, 270], sample_style="choice")
        augmentations.append(T.RandomApply(rotation, min(input_cfg.QUARTER_TURNS, 1)))
    if input_cfg.COLOR_JITTER:
        augmentations.append(ColorJitter(input_cfg.COLOR_JITTER, input_cfg.FORMAT))
    return augmentations


def _validate_fixed_size(fixed_size: Sequence[object]) -> None:
    # `isinstance` would accept True and False.
    has_positive_integers = all(type(size) is int and size > 0 for size in fixed_size)
    if len(fixed_size) not in (0, 2) or not has_positive_integers:
        raise UserError(
            "INPUT.FIXED_SIZE must be empty, or two positive integers (width, height), "
            f"not {fixed_size}."
        )
