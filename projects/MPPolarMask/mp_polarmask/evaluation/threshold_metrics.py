"""Selects the score threshold with the best F1, and measures the mask area errors above it."""

from typing import TypedDict

import numpy as np
from pycocotools.coco import COCO

from .matching import CocoAnnotation, PrecisionRecallCurve, match_detections


class BestF1(TypedDict):
    F1: float  # percent
    threshold: float


class ThresholdMetrics(TypedDict, total=False):
    best_f1: BestF1
    # By class name, in percent, over the true positives above the threshold:
    area_error: dict[str, float]  # the mean of |predicted area / true area - 1|
    area_bias: dict[str, float]  # the mean of predicted area / true area - 1


def compute_threshold_metrics(coco_gt: COCO, detections: list[CocoAnnotation]) -> ThresholdMetrics:
    """Return the metrics at the best threshold; none if there is no object or no detection."""
    matches = match_detections(coco_gt, detections)
    curve = matches.compute_curve()
    if not len(curve.scores) or not matches.objects:
        return {}
    threshold = _select_threshold(curve)
    kept_matches = matches.filter_by_score(threshold)
    f1 = kept_matches.compute_metrics()["F1"]
    assert f1 is not None  # There are objects.
    metrics: ThresholdMetrics = {"best_f1": {"F1": f1, "threshold": threshold}}
    area_errors = kept_matches.compute_area_errors()
    for category_id, category in coco_gt.cats.items():
        if category_id in area_errors:
            errors = 100 * area_errors[category_id]
            metrics.setdefault("area_error", {})[category["name"]] = float(abs(errors).mean())
            metrics.setdefault("area_bias", {})[category["name"]] = float(errors.mean())
    return metrics


def _select_threshold(curve: PrecisionRecallCurve) -> float:
    scores, precision, recall = curve
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    # The midpoint between consecutive scores has the largest margin to both.
    next_scores = np.r_[scores[1:], 0.8 * scores[-1]]
    thresholds = ((scores + next_scores) / 2).round(4)
    # A rounded threshold cannot separate scores that are equal or nearly equal.
    is_separating = (next_scores <= thresholds) & (thresholds < scores)
    return float(thresholds[(f1 * is_separating).argmax()])
