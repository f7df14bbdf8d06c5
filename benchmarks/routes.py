#!/usr/bin/env python
"""Measures a run's mask AP and inference time on each backend, with `export` and `evaluate`."""

import argparse
import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import cv2
from tabulate import tabulate
from timing import describe_machine, format_target_status, make_prediction_job, time_jobs

from mp_polarmask import Predictor, cli
from mp_polarmask.evaluation.report.writer import REPORT_JSON_FILE

MAX_AP_LOSS = {"float32": 0.3, "bfloat16": 0.3, "int8": 1.0}  # relative to PyTorch in float32
TIMED_IMAGE_COUNT = 10


def run_quietly(*arguments: Any) -> None:
    argv = list(map(str, arguments))
    with redirect_stdout(io.StringIO()):
        if exit_status := cli.main(argv):
            raise SystemExit(f"mp-polarmask {' '.join(argv)} exited with status {exit_status}.")


def evaluate_mask_ap(model: Path, precision: str, annotation_path: Path, directory: Path) -> float:
    options = ["--model", model, "--precision", precision, "--data", annotation_path]
    run_quietly("evaluate", *options, "--output", directory)
    return json.loads((directory / REPORT_JSON_FILE).read_bytes())["summary"]["AP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a run directory")
    parser.add_argument("labels", type=Path, help="a COCO file next to an `images` directory")
    arguments = parser.parse_args()
    images = [
        cv2.imread(str(arguments.labels.parent / "images" / image_info["file_name"]))
        for image_info in json.loads(arguments.labels.read_bytes())["images"][:TIMED_IMAGE_COUNT]
    ]
    print(describe_machine())
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        int8_path = Path(directory, "int8.onnx")
        run_quietly("export", "--model", arguments.model, "--output", float_path)
        run_quietly("export", "--model", arguments.model, "--output", int8_path, "--int8")
        # Backend, data type, model and --precision.
        cases = [
            ("PyTorch", "float32", arguments.model, "float32"),
            ("PyTorch", "bfloat16", arguments.model, "bfloat16"),
            ("OpenVINO", "float32", float_path, "float32"),
            ("OpenVINO", "bfloat16", float_path, "bfloat16"),
            ("OpenVINO", "int8", int8_path, "float32"),
        ]
        aps = {}
        ap_statuses = {}
        jobs = {}
        for backend, data_type, model, precision in cases:
            name = f"{backend}, {data_type}"
            aps[name] = evaluate_mask_ap(model, precision, arguments.labels, Path(directory))
            ap_loss = aps["PyTorch, float32"] - aps[name]
            ap_statuses[name] = format_target_status(ap_loss <= MAX_AP_LOSS[data_type])
            jobs[name] = make_prediction_job(Predictor(model, precision=precision), images)
        for data_type, model in [("float32", float_path), ("int8", int8_path)]:
            predictor = Predictor(model, runtime="onnxruntime")
            jobs[f"ONNX Runtime, {data_type}"] = make_prediction_job(predictor, images)
        times = time_jobs(jobs, 3 * len(images), warmup_count=len(images), repeat_count=3)
    rows = [
        [name, time_ms, aps.get(name), ap_statuses.get(name)] for name, time_ms in times.items()
    ]
    print(tabulate(rows, ["backend", "ms", "AP", "AP target"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
