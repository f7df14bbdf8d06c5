#!/usr/bin/env python
"""Compares the CPU time of each Python function with that of its `mp-polarmask` command."""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from timing import describe_machine

import mp_polarmask


def list_calls(
    model: Path, labels: Path, boxes: Path
) -> dict[str, tuple[list[Any], dict[str, Any]]]:
    """Return the command line and the keyword arguments of each function, by its name."""
    images = labels.parent / "images"
    return {
        "inspect_dataset": (
            ["inspect", labels, "--images", images],
            {"data": labels, "images": images},
        ),
        "annotate_boxes": (
            ["annotate", "--data", boxes, "--images", images, "--output", "masks.json"],
            {"data": boxes, "images": images, "output": "masks.json"},
        ),
        "train_model": (
            ["train", "--from", model, "--data", labels, "--epochs", 1],
            {"parent_run": model, "data": labels, "epochs": 1},
        ),
        "evaluate_model": (
            ["evaluate", "--model", model, "--data", labels],
            {"model": model, "data": labels},
        ),
        "predict_files": (
            ["predict", "--model", model, "--input", images, "--results", "objects.csv"],
            {"model": model, "inputs": images, "results": "objects.csv"},
        ),
        "export_model": (
            ["export", "--model", model, "--output", "model.onnx"],
            {"model": model, "output_path": "model.onnx"},
        ),
    }


def write_first_boxes(labels: Path, output_path: Path) -> None:
    """Write a COCO file with the first image of `labels`, and its objects without masks."""
    content = json.loads(labels.read_bytes())
    image = content["images"][0]
    boxes = [
        {key: value for key, value in annotation.items() if key != "segmentation"}
        for annotation in content["annotations"]
        if annotation["image_id"] == image["id"]
    ]
    output_path.write_text(json.dumps(content | {"images": [image], "annotations": boxes}))


def call_command(argv: list[Any]) -> None:
    from mp_polarmask.cli import main

    assert main(list(map(str, argv))) == 0


def call_function(name: str, arguments: dict[str, Any]) -> None:
    getattr(mp_polarmask, name)(**arguments)


def run_quietly(job: Callable[[], None], directory: str) -> None:
    os.chdir(directory)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    job()


def measure_cpu_seconds(job: Callable[[], None]) -> float:
    """Run `job` in an empty directory and a new process, which has only imported the package."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as directory:
        process = multiprocessing.get_context("fork").Process(
            target=run_quietly, args=(job, directory)
        )
        process.start()
        process.join()
    assert process.exitcode == 0
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds


def compare_interfaces(
    name: str, argv: list[Any], keywords: dict[str, Any], round_count: int
) -> None:
    """Print the median CPU times. The order of the two alternates between rounds."""
    jobs = [partial(call_command, argv), partial(call_function, name, keywords)]
    seconds: list[list[float]] = [[], []]
    for round_index in range(round_count):
        for job_index in (1, 0) if round_index % 2 else (0, 1):
            seconds[job_index].append(measure_cpu_seconds(jobs[job_index]))
    command_seconds, function_seconds = map(statistics.median, seconds)
    print(
        f"{name}: {function_seconds:.2f} s, against {command_seconds:.2f} s for `{argv[0]}`: "
        f"{function_seconds / command_seconds:.2f}x",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a run directory")
    parser.add_argument("labels", type=Path, help="a COCO file next to an `images` directory")
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--functions", nargs="+", metavar="NAME", help="default: all")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        boxes = Path(directory, "boxes.json")
        write_first_boxes(arguments.labels, boxes)
        calls = list_calls(arguments.model.absolute(), arguments.labels.absolute(), boxes)
        for name in arguments.functions or calls:
            compare_interfaces(name, *calls[name], arguments.rounds)
    print(describe_machine())  # Last, because a process cannot fork once it has used CUDA.


if __name__ == "__main__":
    main()
