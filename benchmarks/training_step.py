#!/usr/bin/env python
"""Times a training step at 256 pixels, with data loading, in this checkout and in another.

Each checkout trains for two step counts, and the difference of the times excludes the startup. The
native extension must be built in both.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import describe_machine, format_speedup

ROOT = Path(__file__).parents[1]
_SHORT_STEP_COUNT = 30
_LONG_STEP_COUNT = 90


def time_training(checkout: Path, train_arguments: list[str], step_count: int) -> float:
    """Return the seconds that `mp-polarmask train` from `checkout` takes."""
    environment = os.environ | {"PYTHONPATH": str(checkout / "projects/MPPolarMask")}
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "mp_polarmask", "train", *train_arguments]
        command += ["SOLVER.MAX_ITER", str(step_count), "OUTPUT_DIR", output_directory]
        start_time = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        return time.perf_counter() - start_time


def measure_step_seconds(checkout: Path, train_arguments: list[str]) -> float:
    short_seconds = time_training(checkout, train_arguments, _SHORT_STEP_COUNT)
    long_seconds = time_training(checkout, train_arguments, _LONG_STEP_COUNT)
    return (long_seconds - short_seconds) / (_LONG_STEP_COUNT - _SHORT_STEP_COUNT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the checkout to compare with")
    parser.add_argument("labels", type=Path, help="a COCO file next to an `images` directory")
    parser.add_argument("--config-file", default="finetune_R_18")
    arguments = parser.parse_args()
    train_arguments = ["--config-file", arguments.config_file]
    train_arguments += ["--train-json", str(arguments.labels)]  # Every release has this flag.
    train_arguments += ["--train-images", str(arguments.labels.parent / "images")]
    train_arguments += ["INPUT.MAX_SIZE_TRAIN", "256", "DATASETS.VAL_FRACTION", "0", "SEED", "1"]
    print(describe_machine())
    baseline_seconds = measure_step_seconds(arguments.baseline.absolute(), train_arguments)
    print(f"baseline: {baseline_seconds:.2f} s")
    for name, uses_amp, target in [("mixed precision", True, 2), ("float32", False, 1.4)]:
        seconds = measure_step_seconds(
            ROOT, [*train_arguments, "SOLVER.AMP.ENABLED", str(uses_amp)]
        )
        print(f"{name}: {seconds:.2f} s, {format_speedup(baseline_seconds / seconds, target)}")


if __name__ == "__main__":
    main()
