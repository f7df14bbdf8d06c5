"""Writes the error analysis as HTML, JSON and CSV."""

import csv
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ...data.bit_depth import IntensityNormalizer
from ...data.dataset_dicts import DatasetDict
from ...data.input_images import read_image
from ...outputs.output_files import OutputFiles
from ...outputs.result_writers import escape_formula, open_text_file
from ..evaluator import MODEL_LABELLED_NOTICE, load_ground_truth
from ..matching import CocoAnnotation, match_detections
from .error_analysis import Report, build_report
from .error_visualizer import ErrorVisualizer

REPORT_HTML_FILE = "report.html"
REPORT_JSON_FILE = "report.json"
_CSV_FILE = "classes.csv"
_MAX_RENDERED_IMAGES = 12
_MAX_RENDERED_ANNOTATION_ERRORS = 18
_MAX_MATRIX_CLASSES = 25

_ClassPair = tuple[str | None, str | None]  # true and predicted name; None is the background


class ReportWriter:
    def __init__(
        self, output_directory: Path, overwrite: bool = False, input_paths: Iterable[Path] = ()
    ) -> None:
        """Check the output paths now, so that a conflict raises `UserError` before any inference.

        Args:
            overwrite: whether to replace existing files that a report did not write.
            input_paths: files that must never be replaced.
        """
        self.output_directory = output_directory
        self.output_files = OutputFiles("report", overwrite, input_paths)
        for name in (REPORT_HTML_FILE, REPORT_JSON_FILE, _CSV_FILE):
            self.output_files.check_writable(output_directory / name)

    def write(self, cfg: CfgNode, detections: list[CocoAnnotation], threshold: float) -> Report:
        """Analyze `detections` on the first dataset of DATASETS.TEST, and write the three files.

        Args:
            detections: COCO results with the dataset's category ids, including low scores.
            threshold: the score above which a detection counts, except in AP and the curve.
        """
        dataset_name = cfg.DATASETS.TEST[0]
        records = {record["image_id"]: record for record in DatasetCatalog.get(dataset_name)}
        coco_gt = load_ground_truth(dataset_name)
        # A report may be shared, so its paths omit the directory that all images have in common.
        image_root = os.path.commonpath(
            [Path(record["file_name"]).absolute().parent for record in records.values()]
        )
        for image_id, record in records.items():
            coco_gt.imgs[image_id]["file_name"] = os.path.relpath(record["file_name"], image_root)
        matches = match_detections(coco_gt, detections)
        report = build_report(coco_gt, matches, threshold)
        read_rgb = lru_cache(1)(lambda image_id: read_record_image(records[image_id], cfg))
        visualizer = ErrorVisualizer(coco_gt, matches.filter_by_score(threshold), read_rgb)
        html = _render_html(report, visualizer)

        directory = self.output_directory
        with (
            self.output_files.write_atomically(directory / REPORT_HTML_FILE) as path,
            open_text_file(path) as file,
        ):
            file.write(html)
        with self.output_files.write_atomically(directory / REPORT_JSON_FILE) as path:
            path.write_text(json.dumps(report, indent=1))
        with (
            self.output_files.write_atomically(directory / _CSV_FILE) as path,
            open_text_file(path, "utf-8-sig") as file,
        ):
            rows: list[list[object]] = [list(report["classes"][0])]
            rows += [list(row.values()) for row in report["classes"]]
            csv.writer(file).writerows(map(escape_formula, row) for row in rows)
        return report


def read_record_image(record: DatasetDict, cfg: CfgNode) -> np.ndarray:
    """Return a dataset dict's image as `(H, W, 3)` uint8 RGB, oriented as its annotations are."""
    return read_image(
        record["file_name"], IntensityNormalizer.from_config(cfg), not record.get("ignore_exif")
    )


class _ConfusionTable(NamedTuple):
    counts: dict[_ClassPair, int]
    confused_pairs: list[_ClassPair]  # of two different classes, by descending count
    class_names: list[str]  # of the rows and columns
    is_truncated: bool


def _build_confusion_table(report: Report) -> _ConfusionTable:
    """Select up to `_MAX_MATRIX_CLASSES` classes, starting with the most confused pairs."""
    counts = {(entry["true"], entry["predicted"]): entry["count"] for entry in report["confusion"]}
    confused_pairs = [pair for pair in counts if None not in pair and pair[0] != pair[1]]
    names = (name for pair in (*confused_pairs, *counts) for name in pair if name is not None)
    ranked_names = list(dict.fromkeys(names))
    selected_names = set(ranked_names[:_MAX_MATRIX_CLASSES])
    class_names = [row["class"] for row in report["classes"] if row["class"] in selected_names]
    is_truncated = len(ranked_names) > _MAX_MATRIX_CLASSES
    return _ConfusionTable(counts, confused_pairs, class_names, is_truncated)


def _render_html(report: Report, visualizer: ErrorVisualizer) -> str:
    import jinja2  # Only a report needs it.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("page.html").render(
        report,
        model_labelled_notice=MODEL_LABELLED_NOTICE,
        matrix=_build_confusion_table(report),
        image_pairs=[
            visualizer.render_image(row["image_id"])
            for row in report["worst_images"][:_MAX_RENDERED_IMAGES]
        ],
        detail_pairs=[
            visualizer.render_detail(row["image_id"], row["bbox"])
            for row in report["likely_mistakes"][:_MAX_RENDERED_ANNOTATION_ERRORS]
        ],
    )
