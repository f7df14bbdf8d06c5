#!/usr/bin/env python
"""Measures the AP gain and the time overhead of the embedding mask head (CARVING.ENABLED).

It reads the `plus` and `semiconv` runs of accuracy.py. `semiconv` has no ray refiner, so the
overhead is relative to `plus` without its refiner.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
from detectron2.engine import DefaultPredictor
from timing import describe_machine, format_target_status, make_prediction_job, time_jobs

from mp_polarmask import Predictor, get_config
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.modeling import MPPolarMask

MAX_OVERHEAD = 0.15
LARGE_IMAGE_WIDTH = 3840
LARGE_IMAGE_COUNT = 20


def remove_refiner(model: MPPolarMask) -> None:
    """Remove the ray refiner, and the stride-4 feature map if nothing else reads it."""
    model.instance_decoder.refiner = None
    if model.mask_head is None:
        model.fine_map = None


def build_default_predictor(run_directory: Path) -> DefaultPredictor:
    run = RunDirectory(run_directory)
    return DefaultPredictor(get_config(run.config, ["MODEL.WEIGHTS", run.find_final_weights()]))


def read_final_ap(run_directory: Path) -> float:
    return RunDirectory(run_directory).read_metrics()[-1]["segm/AP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the --output of accuracy.py")
    parser.add_argument("images", nargs="+", help="held-out images to time")
    arguments = parser.parse_args()
    print(describe_machine())
    plus_run = arguments.output / "plus"
    semiconv_run = arguments.output / "semiconv"
    print(f"AP: plus {read_final_ap(plus_run):.1f}, semiconv {read_final_ap(semiconv_run):.1f}")

    images: list[Any] = [cv2.imread(path) for path in arguments.images]
    large_images = [
        cv2.resize(image, (LARGE_IMAGE_WIDTH, LARGE_IMAGE_WIDTH * len(image) // image.shape[1]))
        for image in images[:LARGE_IMAGE_COUNT]
    ]
    cases: list[tuple[str, Callable[[Path], Any], list[Any]]] = [
        ("Predictor", Predictor, images),
        ("DefaultPredictor", build_default_predictor, images),
        (f"Predictor, {LARGE_IMAGE_WIDTH} pixels", partial(Predictor, tile="off"), large_images),
    ]
    for case_name, build_predictor, inputs in cases:
        predictors = {
            "plus": build_predictor(plus_run),
            "unrefined": build_predictor(plus_run),
            "semiconv": build_predictor(semiconv_run),
        }
        remove_refiner(predictors["unrefined"].model)
        jobs = {
            name: make_prediction_job(predictor, inputs) for name, predictor in predictors.items()
        }
        times = time_jobs(jobs, round_count=max(len(inputs), 30), warmup_count=3)
        overhead = times["semiconv"] / times["unrefined"] - 1
        summary = ", ".join(f"{name} {time_ms:.1f} ms" for name, time_ms in times.items())
        status = format_target_status(overhead <= MAX_OVERHEAD)
        print(f"{case_name}: {summary}: {overhead:+.0%} (target {MAX_OVERHEAD:+.0%}: {status})")


if __name__ == "__main__":
    main()
