#!/usr/bin/env python
"""Trains and evaluates several models with the same input size and schedule.

Each model gets a run directory under --output. An unfinished run is resumed, and a finished run is
only evaluated.
"""

import argparse
import io
import json
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pycocotools.mask as mask_utils
from detectron2.config import CfgNode
from model_configs import MODEL_CONFIG_NAMES, MODEL_OVERRIDES, flatten_overrides
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tabulate import tabulate

from mp_polarmask import fit_config, get_config
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.engine.training import train
from mp_polarmask.evaluation.evaluator import (
    AP_NAMES,
    GROUND_TRUTH_FILE,
    RESULTS_FILE,
    PolarEvaluator,
    compute_average_precisions,
)
from mp_polarmask.evaluation.iou_upper_bound import is_concave
from mp_polarmask.logger import log_to_console
from mp_polarmask.modeling.candidate_selection import MAX_DETECTIONS

MIN_CROWDED_OBJECT_COUNT = 5  # per image
TRAINING_TIME_FILE = "minutes.json"


def build_protocol(input_size: int, batch_size: int, step_count: int) -> dict[str, Any]:
    return {
        "INPUT.MAX_SIZE_TRAIN": input_size,
        "INPUT.MIN_SIZE_TEST": input_size,
        "INPUT.MAX_SIZE_TEST": input_size,
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.REFERENCE_BATCH": batch_size,
        "SOLVER.MAX_ITER": step_count,
        "TEST.DETECTIONS_PER_IMAGE": 50,
    }


PROTOCOLS = {
    "cpu": build_protocol(input_size=256, batch_size=8, step_count=600),
    "gpu": build_protocol(input_size=512, batch_size=16, step_count=1200),
    "recipe": {},
}


def train_model(model_name: str, arguments: argparse.Namespace) -> RunDirectory:
    """Train or resume the model, unless its run is finished."""
    run = RunDirectory(arguments.output / model_name)
    settings = PROTOCOLS[arguments.protocol] | {
        "DATASETS.TRAIN_JSON": arguments.train_json,
        "DATASETS.TRAIN_IMAGES": arguments.images,
        "DATASETS.VAL_JSON": arguments.val_json or "",
        "TEST.EVAL_PERIOD": 0,
        "SEED": 1,
        "OUTPUT_DIR": run.path,
    }
    overrides = [*flatten_overrides(settings), *MODEL_OVERRIDES[model_name], *arguments.opts]
    cfg = get_config(MODEL_CONFIG_NAMES.get(model_name, arguments.config_file), overrides)
    final_output_path = run.inference / RESULTS_FILE if model_name == "yolo" else run.final
    if final_output_path.exists():
        return run
    is_resumed = run.last.exists()
    start_time = time.perf_counter()
    if model_name == "yolo":
        train_yolo(fit_config(cfg), run)
    else:
        train(cfg, resume=True)
    if not is_resumed:
        (run.path / TRAINING_TIME_FILE).write_text(str((time.perf_counter() - start_time) / 60))
    return run


def train_yolo(cfg: CfgNode, run: RunDirectory) -> None:
    """Train the YOLO baseline, and write the same evaluation files as `train` does."""
    from yolo_baseline import train_and_predict

    def save_json(file_name: str, content: Any) -> None:
        run.inference.mkdir(exist_ok=True)
        (run.inference / file_name).write_text(json.dumps(content))

    results = train_and_predict(cfg, run.path)
    for result in results:
        result["bbox"] = mask_utils.toBbox(result["segmentation"]).tolist()
    evaluator = PolarEvaluator(cfg.DATASETS.TEST[0], MAX_DETECTIONS, save_json)
    evaluator.detections = results
    evaluator.evaluate()


def compute_subset_aps(coco_gt: COCO, results: list[Any]) -> list[float | None]:
    """Return the mask AP on concave objects and on crowded images, or None for an empty subset.

    Every `area` is overwritten with 1 for a concave mask and 0 for any other, so that COCO's area
    range selects the concave objects.
    """
    if not results:
        return [0, 0]
    coco_dt = coco_gt.loadRes(results)
    for coco in (coco_gt, coco_dt):
        for annotation in coco.anns.values():
            annotation["area"] = int(is_concave(mask_utils.decode(coco.annToRLE(annotation)) > 0))
    crowded_image_ids = [
        image_id
        for image_id, annotations in coco_gt.imgToAnns.items()
        if len(annotations) >= MIN_CROWDED_OBJECT_COUNT
    ]
    aps = []
    for min_area, image_ids in [(1, coco_gt.getImgIds()), (0, crowded_image_ids)]:
        coco_eval = COCOeval(coco_gt, coco_dt, "segm")
        coco_eval.params.imgIds = image_ids
        coco_eval.params.areaRng = [[min_area, 1]]
        coco_eval.evaluate()
        coco_eval.accumulate()
        precision = coco_eval.eval["precision"][..., -1]
        aps.append(100 * precision[precision >= 0].mean() if (precision >= 0).any() else None)
    return aps


def evaluate_run(run: RunDirectory) -> list[Any]:
    """Return the run's row of the results table."""
    results = json.loads((run.inference / RESULTS_FILE).read_text())
    with redirect_stdout(io.StringIO()):
        coco_gt = COCO(run.inference / GROUND_TRUTH_FILE)
        aps = compute_average_precisions(coco_gt, results, "segm", MAX_DETECTIONS)
        subset_aps = compute_subset_aps(coco_gt, results)
    time_path = run.path / TRAINING_TIME_FILE
    minutes = float(time_path.read_text()) if time_path.exists() else None
    return [run.path.name, *(aps[name] for name in AP_NAMES), *subset_aps, minutes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-json", required=True)
    parser.add_argument("--val-json", help="default: a fraction of the training images")
    parser.add_argument("--images", required=True)
    parser.add_argument(
        "--models", nargs="+", choices=MODEL_OVERRIDES, default=["polarmask", "mp", "plus"]
    )
    parser.add_argument(
        "--protocol", choices=PROTOCOLS, default="cpu", help="`recipe` keeps the config's settings"
    )
    parser.add_argument("--config-file", default="finetune_R_18")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE")
    arguments = parser.parse_args()
    log_to_console()
    rows = [evaluate_run(train_model(model_name, arguments)) for model_name in arguments.models]
    headers = ["model", *AP_NAMES, "concave", "crowded", "minutes"]
    print(tabulate(rows, headers, floatfmt=".1f", missingval="-"))


if __name__ == "__main__":
    main()
