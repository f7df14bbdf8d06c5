"""Computes the content of `report.json`. Rates and APs are in percent.

`matches` covers all detections, and `kept_matches` those above the score threshold.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NotRequired, TypedDict

import numpy as np
import pycocotools.mask as mask_utils
from pycocotools.coco import COCO

from ...modeling.candidate_selection import MAX_DETECTIONS
from ..evaluator import compute_average_precisions, count_model_labelled
from ..matching import (
    DetectionMetrics,
    Matches,
    MatchType,
    compute_detection_metrics,
    compute_percentage,
)
from ..partitioning import partition_dense_images

_CURVE_POINT_COUNT = 200
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_CONFIDENT_PERCENTILE = 25  # of the true positives' scores
# The `kind` of each type of false positive in `report.json`.
_ERROR_KINDS = {
    MatchType.BACKGROUND: "false",
    MatchType.DUPLICATE: "duplicate",
    MatchType.WRONG_CLASS: "wrong_class",
    MatchType.LOCALIZATION: "poor_outline",
}


class Summary(DetectionMetrics):
    images: int
    threshold: float
    AP: float | None
    AP50: float | None
    AP75: float | None
    # Only if the ground truth has model-labelled masks: their number, and AP on the true boxes.
    model_labelled: NotRequired[int]
    box_AP: NotRequired[float]


_ClassName = TypedDict("_ClassName", {"class": str})


class ClassMetrics(_ClassName, DetectionMetrics):
    AP: float | None
    # Summed over images, so that a false negative and a false positive in two images do not cancel.
    count_error: float | None
    count_bias: float | None
    area_error: float | None
    area_bias: float | None


class ErrorMetrics(TypedDict):
    kind: str
    count: int  # above the score threshold
    AP50_lost: float


class ConfusionEntry(TypedDict):
    true: str | None  # a class name, or None for the background
    predicted: str | None
    count: int


class CurvePoint(TypedDict):
    score: float
    precision: float
    recall: float


class ImageErrors(TypedDict):
    image_id: int
    file_name: str
    objects: int
    not_found: int  # false negatives
    wrong: int  # false positives


class AnnotationError(TypedDict):
    image_id: int
    file_name: str
    predicted: str
    labelled: str | None  # None if no object is annotated there
    score: float
    bbox: list[float]  # XYWH


class Report(TypedDict):
    summary: Summary
    classes: list[ClassMetrics]
    errors: list[ErrorMetrics]
    confusion: list[ConfusionEntry]
    curve: list[CurvePoint]
    worst_images: list[ImageErrors]
    likely_mistakes: list[AnnotationError]


def build_report(coco_gt: COCO, matches: Matches, threshold: float) -> Report:
    kept_matches = matches.filter_by_score(threshold)
    partitions = partition_dense_images(coco_gt, matches.detections)
    aps = compute_average_precisions(*partitions, "segm", MAX_DETECTIONS)
    json_aps = {name: None if np.isnan(value) else value for name, value in aps.items()}
    report: Report = {
        "summary": {
            "images": len(coco_gt.imgs),
            "threshold": threshold,
            "AP": json_aps["AP"],
            "AP50": json_aps["AP50"],
            "AP75": json_aps["AP75"],
            **kept_matches.compute_metrics(),
        },
        "classes": _compute_class_metrics(coco_gt, kept_matches, aps),
        "errors": compute_error_breakdown(matches, kept_matches),
        "confusion": _compute_confusion_matrix(coco_gt, kept_matches),
        "curve": _sample_curve(matches),
        "worst_images": _rank_images(coco_gt, kept_matches),
        "likely_mistakes": _find_annotation_errors(coco_gt, kept_matches),
    }
    if mask_count := count_model_labelled(coco_gt):
        box_aps = compute_average_precisions(*partitions, "bbox", MAX_DETECTIONS)
        report["summary"]["model_labelled"] = mask_count
        report["summary"]["box_AP"] = box_aps["AP"]
    return report


def _compute_class_metrics(
    coco_gt: COCO, kept_matches: Matches, aps: dict[str, float]
) -> list[ClassMetrics]:
    detections = [kept_matches.detections[i] for i in np.flatnonzero(kept_matches.is_counted)]
    differences = Counter((item["category_id"], item["image_id"]) for item in detections)
    differences.subtract((item["category_id"], item["image_id"]) for item in kept_matches.objects)
    count_errors: Counter[int] = Counter()
    for (category_id, _), difference in differences.items():
        count_errors[category_id] += abs(difference)
    gt_counts = Counter(item["category_id"] for item in kept_matches.objects)
    detection_counts = Counter(item["category_id"] for item in detections)
    area_errors_by_category = kept_matches.compute_area_errors()
    rows: list[ClassMetrics] = []
    for category_id, category in coco_gt.cats.items():
        gt_count = gt_counts[category_id]
        detection_count = detection_counts[category_id]
        area_errors = area_errors_by_category.get(category_id, np.zeros(0))
        true_positive_count = len(area_errors)
        rows.append(
            {
                "class": category["name"],
                **compute_detection_metrics(gt_count, detection_count, true_positive_count),
                "AP": aps.get(f"AP-{category['name']}", aps["AP"]) if gt_count else None,
                "count_error": compute_percentage(count_errors[category_id], gt_count),
                "count_bias": compute_percentage(detection_count - gt_count, gt_count),
                "area_error": compute_percentage(abs(area_errors).sum(), true_positive_count),
                "area_bias": compute_percentage(area_errors.sum(), true_positive_count),
            }
        )
    return rows


def _compute_confusion_matrix(coco_gt: COCO, kept_matches: Matches) -> list[ConfusionEntry]:
    """Return the nonzero entries, by descending count."""
    gt_categories = [item["category_id"] for item in kept_matches.objects]
    pred_categories = [item["category_id"] for item in kept_matches.detections]
    paired = np.r_[
        np.flatnonzero(kept_matches.is_true_positive),
        kept_matches.find_best_candidates(MatchType.WRONG_CLASS),
    ]
    paired_gt = kept_matches.gt_indices[paired]
    unpaired = np.setdiff1d(np.flatnonzero(kept_matches.is_counted), paired)
    unpaired_gt = np.setdiff1d(np.arange(len(gt_categories)), paired_gt)
    counts: Counter[tuple[int | None, int | None]] = Counter()
    counts.update((gt_categories[i], pred_categories[j]) for i, j in zip(paired_gt, paired))
    counts.update((None, pred_categories[index]) for index in unpaired)
    counts.update((gt_categories[index], None) for index in unpaired_gt)
    names = {category_id: category["name"] for category_id, category in coco_gt.cats.items()}
    return [
        {"true": names.get(gt_category), "predicted": names.get(pred_category), "count": count}
        for (gt_category, pred_category), count in counts.most_common()
    ]


def _sample_curve(matches: Matches) -> list[CurvePoint]:
    """Sample at equal recall steps, because most detections have low scores and add no recall."""
    scores, precision, recall = matches.compute_curve()
    if not len(scores):
        return []
    indices = np.searchsorted(recall, np.linspace(0, recall.max(), _CURVE_POINT_COUNT))
    return [
        {"score": scores[index], "precision": 100 * precision[index], "recall": 100 * recall[index]}
        for index in np.unique([*indices, len(scores) - 1])
    ]


def compute_error_breakdown(matches: Matches, kept_matches: Matches) -> list[ErrorMetrics]:
    """Count each type of error, and compute the AP50 that fixing that type alone would gain, as in
    TIDE (Bolya et al., 2020)."""
    categories = [item["category_id"] for item in (*matches.objects, *matches.detections)]
    classes = np.unique(categories, return_inverse=True)[1]
    gt_classes, pred_classes = np.split(classes, [len(matches.objects)])
    is_counted = matches.is_counted
    is_true_positive = matches.is_true_positive
    baseline = _compute_ap50(gt_classes, pred_classes[is_counted], is_true_positive[is_counted])

    # Missed objects are fixed by removing them, along with their true positives of lower score.
    is_missed = ~np.isin(np.arange(len(gt_classes)), kept_matches.gt_indices)
    keep = is_counted & ~(is_true_positive & np.isin(matches.gt_indices, np.flatnonzero(is_missed)))
    ap50 = _compute_ap50(
        gt_classes[~is_missed], pred_classes[keep], is_true_positive[keep], np.unique(gt_classes)
    )
    rows: list[ErrorMetrics] = [
        {"kind": "missed", "count": int(is_missed.sum()), "AP50_lost": ap50 - baseline}
    ]
    # False positives are removed, except that an unmatched object's best candidate is corrected.
    for match_type, kind in _ERROR_KINDS.items():
        keep = is_counted & (matches.match_types != match_type)
        is_correct = is_true_positive.copy()
        fixed_classes = pred_classes.copy()
        if match_type in (MatchType.WRONG_CLASS, MatchType.LOCALIZATION):
            indices = matches.find_best_candidates(match_type)
            indices = indices[~is_missed[matches.gt_indices[indices]]]
            keep[indices] = True
            is_correct[indices] = True
            fixed_classes[indices] = gt_classes[matches.gt_indices[indices]]
        ap50 = _compute_ap50(gt_classes, fixed_classes[keep], is_correct[keep])
        count = int((kept_matches.match_types == match_type).sum())
        rows.append({"kind": kind, "count": count, "AP50_lost": ap50 - baseline})
    return rows


def _compute_ap50(
    gt_classes: np.ndarray,
    pred_classes: np.ndarray,
    is_true_positive: np.ndarray,
    classes: Iterable[int] | None = None,
) -> float:
    """Return COCO's 101-point AP of matched detections, which are sorted by descending score.

    Args:
        classes: those to average over; by default, those in `gt_classes`. A class without objects
            has no AP to lose, and scores 100.
    """
    outcomes_by_class = defaultdict(list)
    for class_id, outcome in zip(pred_classes.tolist(), is_true_positive.tolist()):
        outcomes_by_class[class_id].append(outcome)
    gt_counts = Counter(gt_classes.tolist())
    aps = []
    for class_id in gt_counts if classes is None else classes:
        if not gt_counts[class_id]:
            aps.append(1.0)
            continue
        true_positives = np.cumsum(outcomes_by_class[class_id])
        precision = true_positives / np.arange(1, len(true_positives) + 1)
        interpolated_precision = np.maximum.accumulate(precision[::-1])[::-1]
        indices = np.searchsorted(true_positives / gt_counts[class_id], _RECALL_THRESHOLDS)
        aps.append(np.r_[interpolated_precision, 0][indices].mean())
    return 100 * float(np.mean(aps or 0))


def _rank_images(coco_gt: COCO, kept_matches: Matches) -> list[ImageErrors]:
    """Return the images that have errors, by descending error count."""
    objects = kept_matches.objects
    detections = kept_matches.detections
    gt_counts = Counter(item["image_id"] for item in objects)
    false_negatives = Counter(
        objects[index]["image_id"] for index in np.flatnonzero(~kept_matches.is_gt_matched)
    )
    false_positives = Counter(
        detections[index]["image_id"] for index in np.flatnonzero(kept_matches.is_false_positive)
    )
    return [
        {
            "image_id": image_id,
            "file_name": coco_gt.imgs[image_id]["file_name"],
            "objects": gt_counts[image_id],
            "not_found": false_negatives[image_id],
            "wrong": false_positives[image_id],
        }
        for image_id, _ in (false_negatives + false_positives).most_common()
    ]


def _find_annotation_errors(coco_gt: COCO, kept_matches: Matches) -> list[AnnotationError]:
    """Return the confident detections that have no annotation, or one of another class."""
    scores = kept_matches.scores[kept_matches.is_true_positive]
    min_score = np.percentile(scores, _CONFIDENT_PERCENTILE) if len(scores) else 0
    indices = np.union1d(
        np.flatnonzero(kept_matches.match_types == MatchType.BACKGROUND),
        kept_matches.find_best_candidates(MatchType.WRONG_CLASS),
    )
    rows: list[AnnotationError] = []
    for index in indices[kept_matches.scores[indices] >= min_score].tolist():
        detection = kept_matches.detections[index]
        gt_name = None
        if (gt_index := kept_matches.gt_indices[index]) >= 0:
            gt_name = coco_gt.cats[kept_matches.objects[gt_index]["category_id"]]["name"]
        rows.append(
            {
                "image_id": detection["image_id"],
                "file_name": coco_gt.imgs[detection["image_id"]]["file_name"],
                "predicted": coco_gt.cats[detection["category_id"]]["name"],
                "labelled": gt_name,
                "score": detection["score"],
                "bbox": mask_utils.toBbox(detection["segmentation"]).tolist(),
            }
        )
    return rows
