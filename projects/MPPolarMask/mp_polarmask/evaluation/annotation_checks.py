"""Finds valid annotations that are probably mistakes: duplicates, and classes with few objects."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils

from ..config.defaults import DEFAULT_VAL_FRACTION
from ..data.dataset_dicts import DatasetDict
from ..data.datasets.diagnostics import Diagnostics, Problem
from ..data.datasets.validation import AnnotationSet
from ..structures.boxes import find_intersecting_boxes
from .matching import CocoAnnotation

_DUPLICATE_MASK_IOU = 0.8
_CANDIDATE_BOX_IOU = 0.6  # above which two masks are compared
_MIN_TRAIN_OBJECTS = 10  # per class
_MIN_VAL_OBJECTS = 3  # per class
_MAX_PAIRWISE_OBJECTS = 200  # per image; more are searched through a spatial index


def find_annotation_problems(splits: list[tuple[str | None, AnnotationSet]]) -> Diagnostics:
    """Report duplicate objects, duplicate images, and classes with too few objects.

    Args:
        splits: pairs of a split name and its annotations. The name is "train", "val", or None for
            images that training will split.
    """
    problems = Diagnostics(splits[0][1].diagnostics.name)
    image_by_digest: dict[str, str] = {}
    counts: dict[str | None, Counter[str]] = {split: Counter() for split in ("train", "val", None)}
    for split, annotation_set in splits:
        categories = annotation_set.categories
        for record in annotation_set.records:
            image_name = record.get("listed_as") or Path(record["file_name"]).name
            annotations = [item for item in record["annotations"] if not item["iscrowd"]]
            counts[split].update(categories[item["category_id"]] for item in annotations)
            for pair in _find_duplicate_pairs(record, annotations):
                names = dict.fromkeys(repr(categories[item["category_id"]]) for item in pair)
                kind = Problem.DUPLICATE_OBJECT if len(names) == 1 else Problem.CONFLICTING_CLASSES
                x, y = pair[0]["bbox"][:2]
                problems.add(kind, f"{' and '.join(names)} in {image_name} at x {x:.0f}, y {y:.0f}")
            if (digest := record.get("digest")) in image_by_digest:
                problems.add(Problem.DUPLICATE_IMAGE, f"{image_name} and {image_by_digest[digest]}")
            elif digest:
                image_by_digest[digest] = image_name
    for name in sorted(sum(counts.values(), Counter[str]())):
        train_count = counts["train"][name] + counts[None][name]
        val_count = counts["val"][name] + int(DEFAULT_VAL_FRACTION * counts[None][name])
        if train_count < _MIN_TRAIN_OBJECTS:
            problems.add(Problem.TOO_FEW_TO_LEARN, f"{name!r} has {train_count}")
        elif val_count < _MIN_VAL_OBJECTS:
            problems.add(Problem.TOO_FEW_TO_VALIDATE, f"{name!r} gets about {val_count}")
    return problems


def _find_duplicate_pairs(
    record: DatasetDict, annotations: list[CocoAnnotation]
) -> Iterator[tuple[CocoAnnotation, CocoAnnotation]]:
    if len(annotations) < 2:
        return
    xywh = np.array([annotation["bbox"] for annotation in annotations], float)
    xyxy = np.c_[xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]
    if len(annotations) <= _MAX_PAIRWISE_OBJECTS:
        pairs = np.argwhere(mask_utils.iou(xywh, xywh, [0] * len(xywh)) > _CANDIDATE_BOX_IOU)
    else:
        pairs = find_intersecting_boxes(xyxy, xyxy)
    if record["width"]:
        height, width = record["height"], record["width"]
    else:  # The image was not read, so any canvas that contains the boxes will do.
        width, height = np.ceil(xyxy[:, 2:].max(0)).clip(1).astype(int).tolist()
    for first, second in pairs[pairs[:, 0] < pairs[:, 1]].tolist():
        first_rle = _convert_to_rle(annotations[first]["segmentation"], height, width)
        second_rle = _convert_to_rle(annotations[second]["segmentation"], height, width)
        if mask_utils.iou([first_rle], [second_rle], [0])[0, 0] >= _DUPLICATE_MASK_IOU:
            yield annotations[first], annotations[second]


def _convert_to_rle(segmentation: Any, height: int, width: int) -> Any:
    if isinstance(segmentation, dict):
        return segmentation
    polygons = [polygon.tolist() for polygon in segmentation]
    return mask_utils.merge(mask_utils.frPyObjects(polygons, height, width))
