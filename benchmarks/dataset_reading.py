#!/usr/bin/env python
"""Measures the CPU time and peak memory of `inspect` on tiny images, in each label format.

Each measurement runs in a forked process, so the import is not counted. It needs Linux.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tabulate import tabulate

from mp_polarmask.cli import main as run_command
from mp_polarmask.data.datasets import ReaderOptions, read_labels

sys.path.append(str(Path(__file__).parents[1] / "datasets"))
from write_formats import WRITERS, generate_samples

DEFAULT_LAYOUTS = ["coco", "yolo", "labelme", "masks", "directory per image", "dsb 2018", "voc"]
DEFAULT_LAYOUTS += ["via", "cvat", "label studio", "geojson", "imagej"]


def write_dataset(layout: str, root: Path, image_count: int) -> None:
    WRITERS[layout](root, generate_samples(0, image_count))


def measure_reading(root: Path, reads_only: bool) -> tuple[float, float]:
    """Return the CPU seconds, and the growth of the peak resident memory in MB."""
    start_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_time = time.process_time()
    if reads_only:
        read_labels(root, ReaderOptions())
    else:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if run_command(["inspect", str(root)]):
                raise RuntimeError(f"inspect failed on {root}: {output.getvalue()}")
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start_time, (peak_memory - start_memory) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=WRITERS, default=DEFAULT_LAYOUTS)
    parser.add_argument("--image-counts", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--read-only", action="store_true", help="skip the shape statistics")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("fork")
    rows = []
    for layout in arguments.layouts:
        measurements: list[float] = []
        for image_count in arguments.image_counts:
            with tempfile.TemporaryDirectory() as directory:
                with ProcessPoolExecutor(1, context) as pool:
                    pool.submit(write_dataset, layout, Path(directory), image_count).result()
                with ProcessPoolExecutor(1, context) as pool:
                    future = pool.submit(measure_reading, Path(directory), arguments.read_only)
                    measurements += future.result()
        rows.append([layout, *measurements])
        print(layout, *(f"{value:.1f}" for value in measurements), file=sys.stderr)
    headers = [f"{count:,}: {unit}" for count in arguments.image_counts for unit in ("s", "MB")]
    print(tabulate(rows, ["layout", *headers], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
