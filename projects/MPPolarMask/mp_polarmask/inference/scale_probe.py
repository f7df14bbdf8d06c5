"""Tells a larger field of view from a higher resolution, by predicting at both scales."""

from dataclasses import replace

import numpy as np
import torch
from detectron2.structures import Instances

from ..modeling.candidate_selection import TopKLimits
from .tile_merging import TileDetections, compute_box_sizes, get_boxes
from .tiling import SIZE_DIVISIBILITY, ScaledImage, Tile, TileBatch, Tiler
from .training_scale import TrainingScale

# The centres of the sample tiles, as (x, y) fractions of the image.
_SAMPLE_CENTERS = np.array([[0.25, 0.25], [0.75, 0.75], [0.75, 0.25], [0.25, 0.75]])
_OBJECTS_PER_TILE_EDGE = 3  # of the median size, so that many are complete
_MIN_CROWD_COUNT = 16
# Objects above this multiple of the median trained size are enlarged if their scores in the tiles
# are below this fraction of those in the resized image.
_MAX_TYPICAL_SIZE_RATIO = 1.5
_MIN_SCORE_RATIO = 0.97


def probe_field_of_view(tiler: Tiler, image: ScaledImage) -> bool | None:
    """Predict on the resized image, and on sample tiles of `image` at the training scale factor.

    Returns:
        Whether the image should be tiled, or None if neither scale shows an object.
    """
    scale = tiler.training_scale
    resized_image = replace(image, scale_factor=scale.compute_resize_factor(image.pixels.shape[:2]))
    (resized,) = _predict_tiles(tiler, resized_image, [Tile(0, 0, *resized_image.size[::-1])])
    boxes = get_boxes(resized.instances)
    sizes = compute_box_sizes(resized.instances) * image.scale_factor
    if scale.has_close_ups and len(sizes):
        median_size = np.median(sizes)
        resized_size = median_size * resized_image.scale_factor / image.scale_factor
        if median_size > scale.max_object_size and resized_size > scale.median_object_size / 2:
            return False

    # A crowd is counted in evenly spaced tiles, but a sparse field has objects in few locations.
    tiles = _select_sample_tiles(image, scale, boxes[: 0 if scale.has_close_ups else 1])
    samples = _predict_tiles(tiler, image, tiles)
    sample_boxes = np.concatenate([get_boxes(sample.instances) for sample in samples])
    if not len(boxes) and not len(sample_boxes):
        return None
    if not scale.has_close_ups:
        return _has_trained_object_sizes(resized, samples, scale)
    is_fragment = _is_center_inside(sample_boxes, boxes[sizes > scale.max_object_size]).any(1)
    sampled_area = sum((tile.right - tile.left) * (tile.bottom - tile.top) for tile in tiles)
    return is_crowd(image, scale, (~is_fragment).sum() * np.prod(image.size) / sampled_area)


def _has_trained_object_sizes(
    resized: TileDetections, samples: list[TileDetections], scale: TrainingScale
) -> bool:
    """Whether the complete objects in the sample tiles have a typical size, or else a trained size
    and about the scores that the resized image has in the same regions."""
    tile_boxes = np.array([sample.box for sample in samples])
    is_sampled = _is_center_inside(get_boxes(resized.instances), tile_boxes).any(1)
    if not is_sampled.any():
        return True
    complete = Instances.cat(
        [sample.instances[torch.from_numpy(~sample.is_truncated())] for sample in samples]
    )
    if not len(complete):
        return False
    median_size = np.median(compute_box_sizes(complete)) * scale.scale_factor
    score_ratio = complete.scores.mean() / resized.instances.scores.numpy()[is_sampled].mean()
    is_typical = median_size <= _MAX_TYPICAL_SIZE_RATIO * scale.median_object_size
    is_confident = score_ratio >= _MIN_SCORE_RATIO
    return bool(median_size <= scale.max_object_size and (is_typical or is_confident))


def is_crowd(image: ScaledImage, scale: TrainingScale, object_count: float) -> bool:
    """Whether `image`, at the training scale factor, has many objects, and at least one for each
    area of a training image."""
    area_ratio = np.prod(image.size) / scale.tile_size**2
    return bool(object_count >= max(area_ratio, _MIN_CROWD_COUNT))


def _is_center_inside(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return an (N, R) mask for N boxes and R regions, both XYXY."""
    centers = (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
    return ((regions[:, :2] <= centers) & (centers < regions[:, 2:])).all(2)


def _predict_tiles(tiler: Tiler, image: ScaledImage, tiles: list[Tile]) -> list[TileDetections]:
    limits = TopKLimits(score_threshold=tiler.training_scale.score_threshold)
    return list(tiler.predict_tiles([TileBatch(image, tiles, limits)], "polygon"))


def _select_sample_tiles(image: ScaledImage, scale: TrainingScale, boxes: np.ndarray) -> list[Tile]:
    """`boxes`: (N, 4) detections in image pixels, on which the first N tiles are centred."""
    image_size = np.array(image.size[::-1])
    edge = max(scale.tile_size, _OBJECTS_PER_TILE_EDGE * scale.median_object_size)
    tile_size = np.minimum(SIZE_DIVISIBILITY * max(round(edge / SIZE_DIVISIBILITY), 1), image_size)
    scaled_boxes = boxes * image.scale_factor
    centers = np.r_[(scaled_boxes[:, :2] + scaled_boxes[:, 2:]) / 2, _SAMPLE_CENTERS * image_size]
    corners = (centers[: len(_SAMPLE_CENTERS)] - tile_size / 2).clip(0, image_size - tile_size)
    corners = np.unique(corners.astype(int) // 4 * 4, axis=0)  # `Placement` takes multiples of 4.
    return [Tile(*corner.tolist(), *(corner + tile_size).tolist()) for corner in corners]
