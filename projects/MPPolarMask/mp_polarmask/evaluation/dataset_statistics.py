"""Computes the object counts, sizes and mask IoU upper bounds that `inspect` reports."""

import heapq
import math
import textwrap
from collections import Counter
from pathlib import Path
from typing import TypedDict

import numpy as np
from matplotlib.figure import Figure

from ..config.finetuning import MASK_HEAD_CONFIG_NAME
from ..data.datasets.validation import AnnotationSet
from ..outputs.fonts import select_font
from .iou_upper_bound import PRESETS, OracleResult, compute_oracle_results, summarize_shapes

_MIN_AREA = 1024  # pixels; the IoU of smaller objects mostly measures rounding
_MAX_MEASURED_OBJECTS = 10_000
_WORST_RESULT_COUNT = 6
_COCO_AREA_BOUNDS = (0, 32**2, 96**2, np.inf)
# Indexed by `mask + 2 * oracle_mask`: background, false negative, false positive, true positive.
_PIXEL_COLORS = np.array(
    [(255, 255, 255), (220, 60, 50), (60, 120, 230), (170, 170, 170)], np.uint8
)


class DatasetStatistics(TypedDict):
    """The keys are those of `inspect --json`."""

    images: int
    instances: int  # without crowd regions
    crowds: int
    empty_images: int
    classes: dict[str, int]  # instance counts, in descending order
    measured_instances: int  # in the sampled images, to which the keys below refer
    sizes: dict[str, int]  # instance counts, by COCO's area range
    with_holes_or_parts: int
    ceiling_instances: int  # those of at least `_MIN_AREA`
    concave_instances: int  # among those
    ceiling: dict[str, float | None]  # the mean IoU upper bound, by preset
    concave_ceiling: dict[str, float | None]
    needs_carving: bool  # whether training selects the embedding mask head
    advice: list[str]


def compute_dataset_statistics(
    annotation_set: AnnotationSet, ray_count: int
) -> tuple[DatasetStatistics, list[OracleResult]]:
    """Count all objects, and measure those in evenly spaced images, about 10,000 at most.

    Returns:
        The statistics, and the objects with the lowest IoU upper bound for the `plus` preset.
    """
    records = annotation_set.records
    annotations = [annotation for record in records for annotation in record["annotations"]]
    class_counts = Counter(
        annotation_set.categories[annotation["category_id"]]
        for annotation in annotations
        if not annotation["iscrowd"]
    )
    class_indices = {key: index for index, key in enumerate(annotation_set.categories)}
    areas: list[float] = []
    ious: list[dict[str, float]] = []
    concave_ious: list[dict[str, float]] = []
    worst_results: list[OracleResult] = []
    count_with_gaps = 0
    # The shape of an object with only a box is unknown.
    outlined_records = [
        record | {"annotations": [item for item in record["annotations"] if "is_box" not in item]}
        for record in records
    ]
    step = max(1, math.ceil(class_counts.total() / _MAX_MEASURED_OBJECTS))
    for record in outlined_records[::step]:
        results = compute_oracle_results(record, class_indices, ray_count)
        areas += [result.area for result in results]
        count_with_gaps += sum(result.has_gaps for result in results)
        results = [result for result in results if result.area >= _MIN_AREA]
        ious += [result.ious for result in results]
        concave_ious += [result.ious for result in results if result.is_concave]
        worst_results = heapq.nsmallest(
            _WORST_RESULT_COUNT, worst_results + results, key=lambda result: result.ious["plus"]
        )

    size_counts = np.histogram(areas, _COCO_AREA_BOUNDS)[0].tolist()
    shapes = summarize_shapes(outlined_records, ray_count)
    advice = f"{shapes} `train` will use the embedding mask head, with {MASK_HEAD_CONFIG_NAME}."
    statistics: DatasetStatistics = {
        "images": len(records),
        "instances": class_counts.total(),
        "crowds": len(annotations) - class_counts.total(),
        "empty_images": sum(not record["annotations"] for record in records),
        "classes": dict(class_counts.most_common()),
        "measured_instances": len(areas),
        "sizes": dict(zip(["small", "medium", "large"], size_counts)),
        "with_holes_or_parts": count_with_gaps,
        "ceiling_instances": len(ious),
        "concave_instances": len(concave_ious),
        "ceiling": _compute_mean_ious(ious),
        "concave_ceiling": _compute_mean_ious(concave_ious),
        "needs_carving": shapes.needs_mask_head,
        "advice": [advice] if shapes.needs_mask_head else [],
    }
    return statistics, worst_results


def _compute_mean_ious(ious: list[dict[str, float]]) -> dict[str, float | None]:
    return {
        preset: float(np.mean([row[preset] for row in ious])) if ious else None
        for preset in PRESETS
    }


def draw_oracle_results(results: list[OracleResult], class_names: list[str], path: Path) -> None:
    """Write a PNG file with a column for each object and a row for each preset.

    True positive pixels are gray, false negatives red, and false positives blue.
    """
    column_count = max(len(results), 1)
    figure = Figure((2.4 * column_count, 10), layout="constrained")
    columns = figure.subplots(len(PRESETS), column_count, squeeze=False).T
    for column, result in zip(columns, results):
        image_name = Path(result.record["file_name"]).name[-28:]
        heading, font = select_font(f"{class_names[result.class_id]}: {image_name}")
        heading = f"{textwrap.fill(heading, 30)}\n"
        for axes, preset in zip(column, PRESETS):
            axes.imshow(_PIXEL_COLORS[result.mask + 2 * result.oracle_masks[preset]])
            title = f"{heading}{preset}: {result.ious[preset]:.2f}"
            axes.set_title(title, font=font, fontsize=9, parse_math=False)
            axes.set_axis_off()
            heading = ""
    figure.savefig(path, format="png")
