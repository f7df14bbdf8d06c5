"""Decides what becomes of the objects that have only a bounding box, after all sources are read."""

from collections.abc import Sequence
from pathlib import Path

from ...annotation.sam import is_sam_installed
from .diagnostics import Problem
from .options import ReaderOptions
from .validation import AnnotationSet


def select_box_mode(boxes: str) -> str:
    """Return "segment" or "ignore" for a value of DATASETS.BOXES."""
    if boxes != "auto":
        return boxes
    return "segment" if is_sam_installed() else "ignore"


def resolve_boxes(
    annotation_sets: Sequence[AnnotationSet], options: ReaderOptions, keeps_boxes: bool = False
) -> None:
    """Make each box an ignore region or a rectangular object, or keep its `is_box` for SAM.

    Args:
        keeps_boxes: keep `is_box` for DATASETS.BOX_SUPERVISION instead. Like ignoring the boxes,
            that is a fatal problem if there are no other objects.
    """
    has_outlines = any(
        not annotation["iscrowd"] and "is_box" not in annotation
        for annotation_set in annotation_sets
        for record in annotation_set.records
        for annotation in record["annotations"]
    )
    if keeps_boxes and has_outlines:
        return
    is_segmented = not keeps_boxes and select_box_mode(options.boxes) == "segment"
    ignore_problem = Problem.IGNORED_BOX if has_outlines else Problem.BOX_ONLY
    problem = Problem.SEGMENTED_BOX if is_segmented else ignore_problem
    for annotation_set in annotation_sets:
        for record in annotation_set.records:
            for annotation in record["annotations"]:
                if not annotation.pop("is_box", False) or options.shapes == "as-drawn":
                    continue
                annotation |= {"is_box": True} if is_segmented else {"iscrowd": 1}
                class_name = annotation_set.categories[annotation["category_id"]]
                left, top = annotation["bbox"][:2]
                location = f"{Path(record['file_name']).name} at x {left:.0f}, y {top:.0f}"
                annotation_set.diagnostics.add(problem, f"{class_name!r} in {location}")
