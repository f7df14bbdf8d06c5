#!/usr/bin/env python
"""Times `finetune_mobile` on every backend against Ultralytics's smallest segmentation models, from
a 640 x 480 image to full-size masks. It needs `pip install ultralytics openvino onnxruntime`.

All models have 80 classes and untrained heads. NMS receives 10 candidates per detection, and
MP-PolarMask's objects are about 100 pixels wide.
"""

import argparse
import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
import torch
from detectron2.structures import Instances
from model_configs import flatten_overrides
from tabulate import tabulate
from timing import Job, describe_machine, format_speedup, time_jobs
from untrained_models import TEST_SIZE_640_OVERRIDES, save_untrained_model
from yolo_baseline import import_ultralytics_offline

from mp_polarmask import Predictor
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.export.onnx_export import export_onnx_model
from mp_polarmask.inference.onnx_runtimes import create_runtime, import_openvino
from mp_polarmask.ops import rasterize_polygons, release_openmp_threads

BASELINES = ("yolo11n-seg", "yolo26n-seg")
# The target speedups of our OpenVINO backend over the faster baseline on each of its backends.
PYTORCH_TARGET = 2.5
OPENVINO_TARGETS = {5: 1.3, 100: 3}  # by detection count
_CANDIDATES_PER_DETECTION = 10
_FULL_GRAPH_JOB = "MP-PolarMask, full graph in ONNX Runtime"


def build_polar_jobs(image: np.ndarray, detection_count: int, directory: Path) -> dict[str, Job]:
    """Return a job for each of MP-PolarMask's backends."""
    limits = {
        "TEST.DETECTIONS_PER_IMAGE": detection_count,
        "MODEL.MP_POLARMASK.TOPK_CANDIDATES": _CANDIDATES_PER_DETECTION * detection_count,
    }
    overrides = [*TEST_SIZE_640_OVERRIDES, *flatten_overrides(limits)]
    cfg = save_untrained_model("finetune_mobile", overrides, directory, log_ray_offset=math.log(3))
    onnx_path = directory / f"mobile_{detection_count}.onnx"
    onnx.save(export_onnx_model(load_model_artifact(cfg)), onnx_path)
    predictors = {
        "MP-PolarMask, PyTorch": Predictor(cfg),
        "MP-PolarMask, PyTorch in float32": Predictor(cfg, precision="float32"),
        "MP-PolarMask, ONNX Runtime": Predictor(onnx_path, runtime="onnxruntime"),
        "MP-PolarMask, OpenVINO in float32": Predictor(
            onnx_path, runtime="openvino", precision="float32"
        ),
        "MP-PolarMask, OpenVINO": Predictor(onnx_path, runtime="openvino"),
    }
    full_graph = create_runtime("onnxruntime").compile_model(onnx_path.read_bytes(), "float32")

    def predict_instances(predictor: Predictor) -> Instances:
        return predictor(image)["instances"]

    def run_full_graph() -> torch.Tensor:
        """Run the file as a program without PyTorch does, except for the rasterizer."""
        outputs = full_graph({"image": cv2.cvtColor(image, cv2.COLOR_BGR2RGB)})
        masks = rasterize_polygons(torch.from_numpy(outputs["polygons"]), *image.shape[:2])
        release_openmp_threads()
        return masks

    jobs: dict[str, Job] = {
        name: partial(predict_instances, predictor) for name, predictor in predictors.items()
    }
    return jobs | {_FULL_GRAPH_JOB: run_full_graph}


def build_baseline_models(name: str, image: np.ndarray, directory: Path) -> dict[str, Any]:
    """Return a YOLO model in PyTorch and in OpenVINO, at its default precision."""
    torch.manual_seed(0)
    ultralytics = import_ultralytics_offline(directory)
    model = ultralytics.YOLO(f"{name}.yaml")
    # With the initial batch norm statistics, the activations vanish and every location predicts
    # the same empty mask. One forward pass with momentum 1 replaces them with those of `image`.
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.model.train()(torch.from_numpy(image).permute(2, 0, 1)[None].flip(1) / 255)
    model.model.eval()
    model.save(directory / f"{name}.pt")
    model = ultralytics.YOLO(directory / f"{name}.pt")
    exported = ultralytics.YOLO(model.export(format="openvino", imgsz=image.shape[:2]), "segment")
    return {f"{name}, PyTorch": model, f"{name}, OpenVINO": exported}


def build_baseline_job(model: Any, image: np.ndarray, detection_count: int) -> Job:
    """Return a job whose score threshold passes `_CANDIDATES_PER_DETECTION` per detection."""
    predict = partial(model.predict, image, imgsz=image.shape[:2], verbose=False)
    candidates = predict(conf=1e-9, iou=1, max_det=_CANDIDATES_PER_DETECTION * detection_count)[0]
    score_threshold = float(candidates.boxes.conf.min())

    def predict_instances() -> Any:
        release_openmp_threads()  # Our backends do this too, and YOLO also gains from it.
        return predict(conf=score_threshold, max_det=detection_count)[0]

    return predict_instances


def print_speedups(times: dict[str, float], openvino_target: float) -> None:
    for backend, target in [("PyTorch", PYTORCH_TARGET), ("OpenVINO", openvino_target)]:
        speedup = (
            min(times[f"{name}, {backend}"] for name in BASELINES) / times["MP-PolarMask, OpenVINO"]
        )
        print(f"Our OpenVINO against YOLO in {backend}:", format_speedup(speedup, target))
    for backend in ("PyTorch", "PyTorch in float32"):
        speedup = times[f"MP-PolarMask, {backend}"] / times[_FULL_GRAPH_JOB]
        print(f"The full graph in ONNX Runtime against {backend}:", format_speedup(speedup, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    image = cv2.resize(np.asarray(cv2.imread(arguments.image)), (640, 480))
    thread_count = torch.get_num_threads()
    import_openvino()
    os.environ["YOLO_VERBOSE"] = "0"
    with tempfile.TemporaryDirectory() as directory:
        baseline_models: dict[str, Any] = {}
        for name in BASELINES:
            baseline_models |= build_baseline_models(name, image, Path(directory))
        for detection_count, openvino_target in OPENVINO_TARGETS.items():
            jobs = {
                name: build_baseline_job(model, image, detection_count)
                for name, model in baseline_models.items()
            }
            torch.set_num_threads(thread_count)  # Ultralytics lowers it by one.
            jobs |= build_polar_jobs(image, detection_count, Path(directory))
            times = time_jobs(jobs, arguments.rounds, warmup_count=8, repeat_count=3)
            print(f"\n{detection_count} detections: {describe_machine()}")
            rows = [[name, time_ms, len(jobs[name]())] for name, time_ms in times.items()]
            print(tabulate(rows, ["backend", "ms", "detections"], floatfmt=".1f"))
            print_speedups(times, openvino_target)


if __name__ == "__main__":
    main()
