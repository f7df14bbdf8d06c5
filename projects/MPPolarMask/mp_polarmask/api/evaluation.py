"""`evaluate_model`, the function behind `mp-polarmask evaluate`."""

import os
from pathlib import Path
from typing import Unpack

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..checkpoint.model_loading import load_split_assignment
from ..config import clone_mutable_config
from ..data import register_data
from ..data.catalog import set_sources
from ..errors import UserError
from ..evaluation.evaluator import map_to_category_ids
from ..evaluation.report.error_analysis import Report
from ..evaluation.report.writer import ReportWriter, read_record_image
from ..inference.predictor import Predictor
from ..inference.scale_selection import TileOption
from ..outputs.result_writers import convert_to_coco_results
from ..progress import ProgressBar
from .options import (
    Overrides,
    PathLike,
    Paths,
    ReaderArguments,
    get_reader_fields,
    list_paths,
    load_model,
)
from .process_state import isolate_process_state

DEFAULT_REPORT_DIRECTORY = "output/report"
_AP_SCORE_THRESHOLD = 0.05  # AP also needs the low-score detections.


class EvaluationMetrics(Report):
    """The result of `evaluate_model`: a dict with the content of `report.json`, in percent.

    Attributes:
        segm: the mask "AP", "AP50" and "AP75", under the same keys as in `TrainingResult.metrics`.
        summary: those, and the precision, recall and F1 at the score threshold.
        classes: the metrics of each class, as rows for `pandas.DataFrame`.
        errors, confusion, curve, worst_images, likely_mistakes: the report's other tables.
    """

    segm: dict[str, float | None]


@isolate_process_state()
def evaluate_model(
    model: PathLike | None = None,
    data: Paths | None = None,
    *,
    output_directory: PathLike = DEFAULT_REPORT_DIRECTORY,
    images: PathLike | None = None,
    threshold: float | None = None,
    image_size: int | None = None,
    device: str | None = None,
    tile: TileOption = "auto",
    precision: str | None = None,
    overrides: Overrides = (),
    overwrite: bool = False,
    **reader_arguments: Unpack[ReaderArguments],
) -> EvaluationMetrics:
    """Score a model and write its error analysis, as `mp-polarmask evaluate` does.

    Args:
        data: labels in any supported format. If they have splits, the validation split is used.
            The default is the run's validation data.
        output_directory: for report.html, report.json and classes.csv.
        images: the image directory of `data`, if it is elsewhere.
        model, threshold, image_size, device, tile, precision, overrides, overwrite: as for
            `predict_files`.
        reader_arguments: see `ReaderArguments`.

    Raises:
        UserError: if the model, the data or an argument is invalid.
    """
    artifact = load_model(model, threshold, image_size, device, overrides)
    cfg = clone_mutable_config(artifact.cfg)
    datasets_cfg = cfg.DATASETS
    data_paths = list_paths(data)
    run_paths = _list_label_paths(datasets_cfg)
    has_new_data = any(str(Path(path).absolute()) not in run_paths for path in data_paths)
    if data_paths:
        datasets_cfg.TRAIN_JSON = datasets_cfg.TRAIN_IMAGES = ""
        set_sources(datasets_cfg, "VAL", [[path, os.fspath(images or "")] for path in data_paths])
    elif images:
        raise UserError("--images requires --data.")
    for field, value in get_reader_fields(reader_arguments, with_defaults=has_new_data).items():
        datasets_cfg[field.upper()] = value
    label_paths = _list_label_paths(datasets_cfg)
    cfg.OUTPUT_DIR = os.fspath(output_directory)  # for the cache of model-labelled masks
    writer = ReportWriter(Path(output_directory), overwrite, map(Path, label_paths))
    try:
        assignment = load_split_assignment(artifact.checkpoint, cfg.MODEL.WEIGHTS)
        register_data(cfg, training=False, split_assignment=assignment, allows_new_classes=True)
    except UserError as error:
        if data_paths:
            raise
        reason = f" {error}" if any(label_paths) else ""
        raise UserError(
            f"Give --data: the model's validation data is not available.{reason}"
        ) from error
    if len(datasets_cfg.TEST) != 1:
        raise UserError(f"The model has {len(datasets_cfg.TEST)} validation sets. Give --data.")

    dataset_name = datasets_cfg.TEST[0]
    model_cfg = artifact.cfg.MODEL.MP_POLARMASK
    report_threshold = model_cfg.SCORE_THRESH_TEST
    model_cfg.SCORE_THRESH_TEST = min(report_threshold, _AP_SCORE_THRESHOLD)
    predictor = Predictor(artifact, masks="rle", tile=tile, precision=precision)
    detections = []
    for record in ProgressBar(DatasetCatalog.get(dataset_name), "Evaluating", unit="image"):
        instances = predictor(read_record_image(record, cfg)[:, :, ::-1])["instances"]
        detections += convert_to_coco_results(instances, record["image_id"])
    report = writer.write(cfg, map_to_category_ids(dataset_name, detections), report_threshold)
    summary = report["summary"]
    aps = {"AP": summary["AP"], "AP50": summary["AP50"], "AP75": summary["AP75"]}
    return {"segm": aps, **report}


def _list_label_paths(datasets_cfg: CfgNode) -> list[str]:
    more_paths = [path for path, _ in datasets_cfg.MORE_VAL]
    return [datasets_cfg.TRAIN_JSON, datasets_cfg.VAL_JSON, *more_paths]
