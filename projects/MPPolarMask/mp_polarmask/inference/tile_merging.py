"""Merges the detections of one object from several tiles, or from several scale factors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pycocotools.mask as mask_utils
import torch
from detectron2.structures import Boxes, Instances

from ..structures import RleList, compress_rle
from ..structures.boxes import find_connected_components, find_intersecting_boxes
from ..structures.mask_crop import MaskCrop, compute_mask_areas, extract_mask_crop

_BORDER_MARGIN = 4  # input pixels, within which a detection counts as truncated by its tile
_CENTER_TOLERANCE = 0.25  # of an object's size: two tiles disagree on its centre by less
_MATCH_IOU = 0.5
_DUPLICATE_IOU = 0.7  # Above it, two detections are one object, whatever else they matched.
_MIN_COMPLETE_FRACTION = 0.7  # of the box around all detections of an object
_MIN_INSIDE_FRACTION = 0.6  # of a fragment's area, which lies inside its object
_MIN_FRAGMENT_FRACTION = 0.01  # of a large object's area. Anything smaller is an object on it.
# A coarse detection is a cluster if this many fine ones, or fine ones over this fraction of its
# area, have this ratio of its score.
_CLUSTER_COUNT = 3
_CLUSTER_FRACTION = 0.3
_CLUSTER_SCORE_RATIO = 0.9


@dataclass
class TileDetections:
    """One tile's detections, in the pixels of the complete image."""

    instances: Instances
    box: np.ndarray  # (4,): the tile, as XYXY
    pixel_size: float  # of the network's input

    def is_truncated(self) -> np.ndarray:
        """Whether each detection reaches a border of the tile that is not the image's."""
        image_box = np.array([0, 0, *self.instances.image_size[::-1]])
        margins = (get_boxes(self.instances) - self.box) * [1, 1, -1, -1]
        is_inner_border = abs(self.box - image_box) > 0.5
        return ((margins < _BORDER_MARGIN * self.pixel_size) & is_inner_border).any(1)


def merge_tiles(tiles: Sequence[TileDetections]) -> Instances:
    """Each tile contributes the objects whose centre is nearer to it than to its neighbours. An
    object that is longer than their overlap is joined from its fragments."""
    tile_boxes = np.array([tile.box for tile in tiles])
    tiles = [
        replace(tile, instances=tile.instances[_is_centered_in(box, tile.instances)])
        for tile, box in zip(tiles, _remove_overlaps(tile_boxes))
    ]
    instances = Instances.cat([tile.instances for tile in tiles])
    tile_indices = np.repeat(np.arange(len(tiles)), [len(tile.instances) for tile in tiles])
    is_truncated = np.concatenate([tile.is_truncated() for tile in tiles])
    boxes = get_boxes(instances)
    priorities = instances.scores.numpy() - is_truncated
    keep = np.ones(len(instances), bool)
    joined_instances = []
    for group in find_connected_components(_find_matches(instances, tile_indices, tile_boxes)):
        keep[group] = False
        best = group[priorities[group].argmax()]
        min_area = _MIN_COMPLETE_FRACTION * _compute_area(_compute_enclosing_box(boxes[group]))
        if not is_truncated[best] and _compute_area(boxes[best]) >= min_area:
            keep[best] = True
        else:
            joined_instances.append(_join_fragments(instances[torch.from_numpy(group)]))
    return _concatenate_by_score([instances[torch.from_numpy(keep)], *joined_instances])


def merge_scales(fine: Instances, coarse: Instances, min_size: float) -> Instances:
    """Add the `coarse` detections that are larger than `min_size` image pixels to `fine`, and
    remove their fragments from it."""
    coarse = coarse[torch.from_numpy(compute_box_sizes(coarse) > min_size)]
    fine_areas, coarse_areas = compute_mask_areas(fine), compute_mask_areas(coarse)
    fine_sizes, coarse_sizes = compute_box_sizes(fine), compute_box_sizes(coarse)
    keep_fine, keep_coarse = np.ones(len(fine), bool), np.zeros(len(coarse), bool)
    pairs = find_intersecting_boxes(get_boxes(coarse), get_boxes(fine))
    neighbors = np.split(pairs[:, 1], np.searchsorted(pairs[:, 0], np.arange(1, len(coarse))))
    for index, (rle, fine_indices) in enumerate(zip(coarse.pred_rles, neighbors)):
        score = float(coarse.scores[index])
        area = coarse_areas[index]
        scores = fine.scores.numpy()[fine_indices]
        sizes = fine_sizes[fine_indices]
        rles = [fine.pred_rles[fine_index] for fine_index in fine_indices.tolist()]
        inside_fractions = np.ravel(mask_utils.iou(rles, [rle], [1]))
        intersections = inside_fractions * fine_areas[fine_indices]
        ious = intersections / (fine_areas[fine_indices] + area - intersections)
        is_same_class = fine.pred_classes.numpy()[fine_indices] == int(coarse.pred_classes[index])
        # A thin object's coarse mask overlaps it little, but is as long.
        is_as_long = abs(sizes / coarse_sizes[index] - 1) < 0.15
        is_as_long &= inside_fractions >= _MATCH_IOU / 2
        is_match = is_same_class & (is_as_long | (ious >= _MATCH_IOU))
        if not is_match.any():  # The two scales may disagree on the class.
            is_match = ious >= _DUPLICATE_IOU
        is_inside = is_same_class & ~is_match & (inside_fractions >= _MIN_INSIDE_FRACTION)
        is_better = is_match & (scores >= score)
        is_member = is_inside & (scores >= _CLUSTER_SCORE_RATIO * score)
        is_cluster = is_member.sum() >= _CLUSTER_COUNT or (
            is_member.sum() > 1 and intersections[is_member].sum() >= _CLUSTER_FRACTION * area
        )
        if not is_better.any() and not is_cluster:
            keep_coarse[index] = True
            is_fragment = is_inside & (intersections >= _MIN_FRAGMENT_FRACTION * area)
            is_fragment &= (scores <= score) | (sizes > min_size / 2)
            keep_fine[fine_indices[is_match | is_fragment]] = False
    if not keep_coarse.any():  # Saves a copy of all polygons.
        return fine
    groups = [fine[torch.from_numpy(keep_fine)], coarse[torch.from_numpy(keep_coarse)]]
    return _concatenate_by_score(groups)


def get_boxes(instances: Instances) -> np.ndarray:
    return instances.pred_boxes.tensor.numpy()


def compute_box_sizes(instances: Instances) -> np.ndarray:
    """Return the longest edge of each detection's box."""
    boxes = get_boxes(instances)
    return (boxes[:, 2:] - boxes[:, :2]).max(1)


def _remove_overlaps(tile_boxes: np.ndarray) -> np.ndarray:
    """Return the (T, 4) tiles of a grid, cut back to the middle of each overlap."""
    boxes = np.empty_like(tile_boxes)
    for axis in (0, 1):
        intervals, indices = np.unique(tile_boxes[:, axis::2], axis=0, return_inverse=True)
        borders = np.r_[-np.inf, (intervals[1:, 0] + intervals[:-1, 1]) / 2, np.inf]
        boxes[:, axis] = borders[indices.ravel()]
        boxes[:, axis + 2] = borders[indices.ravel() + 1]
    return boxes


def _is_centered_in(box: np.ndarray, instances: Instances) -> torch.Tensor:
    top_left, bottom_right = np.split(get_boxes(instances), 2, 1)
    centers = (top_left + bottom_right) / 2
    tolerances = _CENTER_TOLERANCE * (bottom_right - top_left)
    is_inside = (centers + tolerances >= box[:2]) & (centers - tolerances < box[2:])
    return torch.from_numpy(is_inside.all(1))


def _find_matches(
    instances: Instances, tile_indices: np.ndarray, tile_boxes: np.ndarray
) -> Iterator[list[int]]:
    """Yield the pairs of detections from two tiles that agree in the overlap of those tiles.

    A detection has one match per tile, unless a second one of its class is a duplicate too. It
    matches another class only if neither has a match of the same class in the other's tile.
    """
    boxes = get_boxes(instances)
    classes = instances.pred_classes.numpy()
    pairs = find_intersecting_boxes(boxes, boxes)
    pairs = pairs[tile_indices[pairs[:, 0]] < tile_indices[pairs[:, 1]]]
    order = np.lexsort([-instances.scores.numpy()[pairs].sum(1), np.not_equal(*classes[pairs.T])])
    matched: set[tuple[int, int]] = set()  # a detection, and the tile of its match
    for pair in pairs[order].tolist():
        matches = {(index, tile_indices[other]) for index, other in (pair, pair[::-1])}
        is_same_class = classes[pair[0]] == classes[pair[1]]
        is_unmatched = matched.isdisjoint(matches)
        if not (is_same_class or is_unmatched):
            continue
        pair_tiles = tile_boxes[tile_indices[pair]]
        overlap = np.r_[pair_tiles[:, :2].max(0), pair_tiles[:, 2:].min(0)].round().astype(int)
        crops = [
            extract_mask_crop(instances, index).clip_to_box(overlap.tolist()) for index in pair
        ]
        min_iou = _MATCH_IOU if is_same_class and is_unmatched else _DUPLICATE_IOU
        if _compute_iou(*crops) >= min_iou:
            matched |= matches
            yield pair


def _compute_iou(first: MaskCrop, second: MaskCrop) -> float:
    intersection = int(
        (first.clip_to_box(second.box).pixels & second.clip_to_box(first.box).pixels).sum()
    )
    return intersection / max(first.area + second.area - intersection, 1)


def _join_fragments(fragments: Instances) -> Instances:
    """Return one detection, with the polygons of all `fragments` and the rays of the best."""
    instance = fragments[int(fragments.scores.argmax())]
    box = _compute_enclosing_box(get_boxes(fragments))
    instance.pred_boxes = Boxes(torch.from_numpy(box)[None])
    instance.pred_polygons = fragments.pred_polygons.flatten(0, 1)[None]
    instance.pred_rles = RleList([compress_rle(mask_utils.merge(list(fragments.pred_rles)))])
    return instance


def _concatenate_by_score(groups: list[Instances]) -> Instances:
    """Removes `pred_polygons` from `groups`, so that padding and sorting copy them only once."""
    group_polygons = [group.get_fields().pop("pred_polygons") for group in groups]
    instances = Instances.cat(groups)
    order = instances.scores.argsort(descending=True, stable=True)
    part_count = max(polygons.shape[1] for polygons in group_polygons)
    first = group_polygons[0]
    padded = first.new_empty(len(instances), part_count, *first.shape[2:])
    group_indices = order.argsort().split(list(map(len, group_polygons)))
    for indices, polygons in zip(group_indices, group_polygons):
        padded[indices, : polygons.shape[1]] = polygons
        # A polygon of one repeated vertex is empty.
        padded[indices, polygons.shape[1] :] = polygons[:, :1, :1]
    instances = instances[order]
    instances.pred_polygons = padded
    return instances


def _compute_enclosing_box(boxes: np.ndarray) -> np.ndarray:
    return np.r_[boxes[:, :2].min(0), boxes[:, 2:].max(0)]


def _compute_area(box: np.ndarray) -> float:
    return float((box[2:] - box[:2]).prod())
