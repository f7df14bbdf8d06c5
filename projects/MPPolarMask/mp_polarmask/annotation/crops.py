"""Groups an image's boxes into few crops, in which small objects keep their resolution."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# An object's size is the square root of its box's area. Its target size in SAM's input is its own
# size, clamped to this range, in pixels.
_TARGET_SIZE_RANGE = (48, 96)
_MAX_SCALE = 2  # input pixels per image pixel, in a crop
_MAX_BOX_FRACTION = 0.5  # of a crop's edge
_MAX_GROUP_FRACTION = 0.9  # of a crop's edge. The remainder is context.


class Crop(NamedTuple):
    window: tuple[int, int, int, int]  # XYXY, in image pixels
    box_indices: np.ndarray


def plan_crops(boxes: np.ndarray, width: int, height: int, input_size: int) -> list[Crop]:
    """Assign each of the `(N, 4)` XYXY `boxes`, which are inside the image, to one crop.

    Level 0 is the entire image, and each further level halves the crops' edge. A box gets the
    highest level that does not magnify it beyond its target size.
    """
    image_size = np.array([width, height])
    extents = boxes[:, 2:] - boxes[:, :2]
    sizes = np.sqrt(extents.prod(1))
    scales = np.minimum(sizes.clip(*_TARGET_SIZE_RANGE) / sizes, _MAX_SCALE)
    min_edges = np.maximum(input_size / scales, extents.max(1) / _MAX_BOX_FRACTION)
    levels = np.log2(image_size.max() / min_edges).clip(0).astype(int)
    crops = []
    for level in np.unique(levels):
        crop_size = np.minimum(np.ceil(image_size.max() / 2**level), image_size).astype(int)
        max_spans = np.where(crop_size < image_size, _MAX_GROUP_FRACTION * crop_size, np.inf)
        for column in _group_intervals(
            boxes[:, 0::2], np.flatnonzero(levels == level), max_spans[0]
        ):
            for group in _group_intervals(boxes[:, 1::2], column, max_spans[1]):
                center = (boxes[group, :2].min(0) + boxes[group, 2:].max(0)) / 2
                corner = (center - crop_size / 2).clip(0, image_size - crop_size).round()
                left, top, right, bottom = map(int, (*corner, *(corner + crop_size)))
                crops.append(Crop((left, top, right, bottom), group))
    return crops


def _group_intervals(
    intervals: np.ndarray, indices: np.ndarray, max_span: float
) -> Iterator[np.ndarray]:
    """Partition `indices`, so that each group's (start, end) `intervals` fit in `max_span`."""
    indices = indices[np.argsort(intervals[indices, 0], kind="stable")]
    first = 0
    for position, index in enumerate(indices):
        if intervals[index, 1] - intervals[indices[first], 0] > max_span:
            yield indices[first:position]
            first = position
    yield indices[first:]
