"""Matches detections to ground truth as COCO does: greedily by score, at a mask IoU of 0.5."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pycocotools.mask as mask_utils
from pycocotools.coco import COCO

# An annotation or a detection in COCO's JSON format.
CocoAnnotation = dict[str, Any]
_MATCH_IOU = 0.5
_BACKGROUND_IOU = 0.1  # below which a detection is unrelated to an object
_CHUNK_SIZE = 500  # detections per IoU matrix


class MatchType(IntEnum):
    """The outcome of a detection. If several apply, it is the one with the lowest value."""

    TRUE_POSITIVE = 0
    IGNORED = 1  # inside a crowd region of its class: neither a true nor a false positive
    DUPLICATE = 2  # The object is already matched.
    WRONG_CLASS = 3
    LOCALIZATION = 4  # the right class, but an IoU below `_MATCH_IOU`
    BACKGROUND = 5


class DetectionMetrics(TypedDict):
    """Counts, and rates in percent. A rate is None if its denominator is 0."""

    objects: int
    detections: int
    correct: int
    precision: float | None
    recall: float | None
    F1: float | None


class PrecisionRecallCurve(NamedTuple):
    """One value in [0, 1] per detection that is not ignored, by descending score."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


@dataclass
class Matches:
    """The outcomes of D detections against G ground-truth objects, over an entire dataset."""

    objects: list[CocoAnnotation]  # with RLE masks, without crowd regions
    detections: list[CocoAnnotation]  # by descending score
    match_types: np.ndarray  # (D,) `MatchType`
    gt_indices: np.ndarray  # (D,) the object that determines the match type, or -1

    def __post_init__(self) -> None:
        self.scores = np.array([detection["score"] for detection in self.detections], float)
        self.is_true_positive = self.match_types == MatchType.TRUE_POSITIVE
        self.is_false_positive = self.match_types > MatchType.IGNORED
        self.is_counted = self.match_types != MatchType.IGNORED
        # (G,) whether an object has a true positive
        self.is_gt_matched = np.isin(
            np.arange(len(self.objects)), self.gt_indices[self.is_true_positive]
        )

    def filter_by_score(self, threshold: float) -> "Matches":
        """Keep the detections with a score above `threshold`."""
        count = int((self.scores > threshold).sum())
        return Matches(
            self.objects, self.detections[:count], self.match_types[:count], self.gt_indices[:count]
        )

    def find_best_candidates(self, match_type: MatchType) -> np.ndarray:
        """Return the index of each unmatched object's highest-scoring detection of `match_type`."""
        indices = np.flatnonzero(self.match_types == match_type)
        indices = indices[~self.is_gt_matched[self.gt_indices[indices]]]
        return indices[np.unique(self.gt_indices[indices], return_index=True)[1]]

    def compute_area_errors(self) -> dict[int, np.ndarray]:
        """Return predicted area / true area - 1 of the true positives, by category id."""
        errors = defaultdict(list)
        for index in np.flatnonzero(self.is_true_positive).tolist():
            detection = self.detections[index]
            rles = [detection["segmentation"], self.objects[self.gt_indices[index]]["segmentation"]]
            predicted_area, gt_area = mask_utils.area(rles).astype(float)
            errors[detection["category_id"]].append(predicted_area / gt_area - 1)
        return {category_id: np.array(values) for category_id, values in errors.items()}

    def compute_curve(self) -> PrecisionRecallCurve:
        true_positives = self.is_true_positive[self.is_counted].cumsum()
        return PrecisionRecallCurve(
            scores=self.scores[self.is_counted],
            precision=true_positives / np.arange(1, len(true_positives) + 1),
            recall=true_positives / max(len(self.objects), 1),
        )

    def compute_metrics(self) -> DetectionMetrics:
        return compute_detection_metrics(
            len(self.objects), int(self.is_counted.sum()), int(self.is_true_positive.sum())
        )


def compute_detection_metrics(
    gt_count: int, detection_count: int, true_positive_count: int
) -> DetectionMetrics:
    return {
        "objects": gt_count,
        "detections": detection_count,
        "correct": true_positive_count,
        "precision": compute_percentage(true_positive_count, detection_count),
        "recall": compute_percentage(true_positive_count, gt_count),
        "F1": compute_percentage(2 * true_positive_count, gt_count + detection_count),
    }


def compute_percentage(numerator: float, denominator: float) -> float | None:
    return 100 * float(numerator) / denominator if denominator else None


def match_detections(coco_gt: COCO, detections: list[CocoAnnotation]) -> Matches:
    """Match `detections`, which have RLE masks and may be in any order."""
    detections = sorted(detections, key=lambda item: (-item["score"], item["image_id"]))
    indices_by_image = defaultdict(list)
    for index, detection in enumerate(detections):
        indices_by_image[detection["image_id"]].append(index)
    match_types = np.full(len(detections), MatchType.BACKGROUND)
    gt_indices = np.full(len(detections), -1)
    objects: list[CocoAnnotation] = []
    for image_id in coco_gt.imgs:
        annotations = [
            annotation | {"segmentation": coco_gt.annToRLE(annotation)}
            for annotation in coco_gt.imgToAnns[image_id]
        ]
        annotations.sort(key=lambda annotation: annotation.get("iscrowd", 0))
        indices = indices_by_image[image_id]
        image_detections = [detections[index] for index in indices]
        for index, match_type, gt_index in _match_image(annotations, image_detections):
            match_types[indices[index]] = match_type
            if match_type != MatchType.IGNORED:
                gt_indices[indices[index]] = len(objects) + gt_index
        objects += [annotation for annotation in annotations if not annotation.get("iscrowd")]
    return Matches(objects, detections, match_types, gt_indices)


def _match_image(
    annotations: list[CocoAnnotation], detections: list[CocoAnnotation]
) -> Iterator[tuple[int, MatchType, int]]:
    """Yield the index, match type and annotation index of each detection that is not background."""
    if not annotations:
        return
    gt_masks = [annotation["segmentation"] for annotation in annotations]
    is_crowd = [annotation.get("iscrowd", 0) for annotation in annotations]
    overlaps = defaultdict(list)  # (annotation index, IoU) pairs, by detection index
    for start in range(0, len(detections), _CHUNK_SIZE):
        masks = [detection["segmentation"] for detection in detections[start : start + _CHUNK_SIZE]]
        ious = np.asarray(mask_utils.iou(masks, gt_masks, is_crowd))
        for row, gt_index in np.argwhere(ious >= _BACKGROUND_IOU).tolist():
            overlaps[start + row].append((gt_index, ious[row, gt_index]))
    matched_gt_indices = set()
    for index, pairs in overlaps.items():
        candidates = []
        for gt_index, iou in pairs:
            is_same_class = annotations[gt_index]["category_id"] == detections[index]["category_id"]
            is_matched = gt_index in matched_gt_indices
            match_type = _classify_pair(iou, is_same_class, is_crowd[gt_index], is_matched)
            # Among equal IoUs, pycocotools takes the last annotation.
            candidates.append((match_type, -iou, -gt_index))
        match_type, _, negated_gt_index = min(candidates)
        if match_type == MatchType.TRUE_POSITIVE:
            matched_gt_indices.add(-negated_gt_index)
        if match_type != MatchType.BACKGROUND:
            yield index, match_type, -negated_gt_index


def _classify_pair(iou: float, is_same_class: bool, is_crowd: bool, is_matched: bool) -> MatchType:
    if iou < _MATCH_IOU:
        return MatchType.LOCALIZATION if is_same_class and not is_crowd else MatchType.BACKGROUND
    if is_crowd:
        return MatchType.IGNORED if is_same_class else MatchType.BACKGROUND
    if not is_same_class:
        return MatchType.WRONG_CLASS
    return MatchType.DUPLICATE if is_matched else MatchType.TRUE_POSITIVE
