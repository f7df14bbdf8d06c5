"""Partitions dense images for evaluation.

COCO matching compares every detection of an image with every object. A dense image is therefore
split into partitions between which no pair can match, which leaves the metrics unchanged.
"""

import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils
from pycocotools.coco import COCO

from ..structures.boxes import find_connected_components, find_intersecting_boxes
from .matching import CocoAnnotation

_MAX_PAIR_COUNT = 250_000  # of an object and a detection, in an image that is not partitioned
_MIN_PARTITION_SIZE = 200  # objects and detections


def partition_dense_images(
    coco_gt: COCO, detections: list[CocoAnnotation]
) -> tuple[COCO, list[CocoAnnotation]]:
    """Return the ground truth and detections with each partition as a separate image.

    If any image is partitioned, all images get new ids. The arguments are not modified.
    """
    detections_by_image = defaultdict(list)
    for detection in detections:
        detections_by_image[detection["image_id"]].append(detection)
    dense_image_ids = {
        image_id
        for image_id, image_detections in detections_by_image.items()
        if len(image_detections) * len(coco_gt.imgToAnns[image_id]) > _MAX_PAIR_COUNT
    }
    if not dense_image_ids:
        return coco_gt, detections
    images: list[dict[str, Any]] = []
    new_annotations: list[CocoAnnotation] = []
    new_detections: list[CocoAnnotation] = []
    for image_id, image in coco_gt.imgs.items():
        gt_count = len(coco_gt.imgToAnns[image_id])
        items = [*coco_gt.imgToAnns[image_id], *detections_by_image[image_id]]
        partitions: Sequence[Sequence[int]] = [range(len(items))]
        if image_id in dense_image_ids:
            partitions = _partition_image(coco_gt, items, gt_count)
        for partition in partitions:
            new_image_id = len(images) + 1
            images.append(image | {"id": new_image_id})
            for index in partition:
                destination = new_annotations if index < gt_count else new_detections
                destination.append(items[index] | {"image_id": new_image_id})
    dataset = coco_gt.dataset | {"images": images, "annotations": new_annotations}
    return build_coco_index(dataset), new_detections


def build_coco_index(dataset: dict[str, Any]) -> COCO:
    """Wrap the content of a COCO JSON file, without pycocotools' progress output."""
    coco = COCO()
    coco.dataset = dataset
    with redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco


def _partition_image(coco_gt: COCO, items: list[CocoAnnotation], gt_count: int) -> list[list[int]]:
    """Group the indices of `items`: `gt_count` annotations, followed by the detections."""
    masks = [coco_gt.annToRLE(item) for item in items[:gt_count]]
    masks += [item["segmentation"] for item in items[gt_count:]]
    areas = np.array([mask_utils.area(mask) for mask in masks], float)
    # The IoU with a crowd region does not depend on that region's area.
    areas[:gt_count] *= [not item.get("iscrowd") for item in items[:gt_count]]
    # (N, 2, 4): each item's `bbox` and its mask's box, since either can be matched.
    boxes = np.array([[item["bbox"], mask_utils.toBbox(mask)] for item, mask in zip(items, masks)])
    boxes[..., 2:] += boxes[..., :2]
    bounds = np.c_[boxes[..., :2].min(1), boxes[..., 2:].max(1)]
    pairs = find_intersecting_boxes(bounds[:gt_count], bounds[gt_count:]) + np.array([0, gt_count])
    intersections = (bounds[pairs, 2:].min(1) - bounds[pairs, :2].max(1)).prod(1)
    min_areas = np.minimum(areas, (boxes[:, 0, 2:] - boxes[:, 0, :2]).prod(1))
    # An IoU of 0.5 needs an intersection of at least half the larger area.
    edges = pairs[intersections >= min_areas[pairs].max(1) / 2].tolist()
    edges += [[index, index] for index in range(len(items))]
    partitions: list[list[int]] = [[]]
    for component in find_connected_components(edges):
        if len(partitions[-1]) >= _MIN_PARTITION_SIZE:
            partitions.append([])
        partitions[-1] += component.tolist()
    return list(map(sorted, partitions))
