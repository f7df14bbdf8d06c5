"""Runs all GPU tests and benchmarks in under 8 minutes, and writes a report to send us."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

ROOT = Path(__file__).resolve().parents[1]
PYTEST_ARGV = [Path(pytest.__file__).with_name("__main__.py"), "-q", "-m", "gpu", "--tb=short"]
TRAIN_SCRIPT = ROOT / "projects/MPPolarMask/train_net.py"
TOTAL_TIMEOUT = 465  # seconds
_REPORTED_LINE_COUNT = 80  # from the end of each step's output
_ENVIRONMENT_SCRIPT = """
import sys, detectron2, torch, torchvision
from mp_polarmask.ops import HAS_CUDA_KERNELS
print("Python", sys.version.split()[0], "CUDA", torch.version.cuda)
print(*(f"{module.__name__} {module.__version__}" for module in (torch, torchvision, detectron2)))
if not torch.cuda.is_available():
    sys.exit("PyTorch finds no GPU.")
print(torch.cuda.get_device_properties(0), "bfloat16:", torch.cuda.is_bf16_supported(False))
print("CUDA kernels:", "built" if HAS_CUDA_KERNELS else "NOT BUILT, so the CPU kernels are used")
"""

Status = Literal["passed", "FAILED", "TIMED OUT", "skipped"]


@dataclass
class StepResult:
    name: str
    status: Status
    seconds: float = 0
    output: str = ""


class GpuCheck:
    def __init__(self, arguments: argparse.Namespace, temporary_directory: Path) -> None:
        self.python_command = shlex.split(arguments.python)
        self.overrides = arguments.opts
        self.round_count = arguments.rounds
        self.directory = temporary_directory
        self.deadline = time.monotonic() + arguments.seconds
        self.timeout_scale = arguments.seconds / TOTAL_TIMEOUT
        self.results: list[StepResult] = []

    def run_all_steps(self) -> None:
        environment_script = self.directory / "print_environment.py"
        environment_script.write_text(_ENVIRONMENT_SCRIPT)
        if not self.run_step("Environment", [environment_script], timeout=25):
            return
        self.run_step("CUDA tests", PYTEST_ARGV, timeout=130)
        self.run_sanitizer()
        self.run_training()
        self.run_speed_benchmark()

    def run_sanitizer(self) -> None:
        name = "compute-sanitizer"
        if sanitizer := shutil.which(name):
            # PyTorch's caching allocator would hide an out-of-bounds read.
            prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode", "1"]
            self.run_step(name, [*PYTEST_ARGV, "tests/ops"], timeout=60, prefix=prefix)
        else:
            self.results.append(StepResult(name, "skipped", output=f"{name} is not on PATH."))

    def run_training(self) -> None:
        dataset = self.generate_dataset("small", "--size", 160)
        annotation_path = dataset / "train.json"
        image_directory = dataset / "images"
        overrides = ["SOLVER.AMP.ENABLED", True, "TEST.EVAL_PERIOD", 0, *self.overrides]
        # Training from scratch needs no download.
        overrides += ["MODEL.BACKBONE.PRETRAINED", "", "MODEL.BACKBONE.FREEZE_AT", 0]
        overrides += ["MODEL.RESNETS.NORM", "BN"]

        output = ["OUTPUT_DIR", self.directory / "run"]
        argv: list[Any] = [TRAIN_SCRIPT, "--data", annotation_path]
        argv += ["--train-images", image_directory]
        argv += [*overrides, *output, "SOLVER.MAX_ITER", 10 * self.round_count]
        if self.run_step("Mixed-precision training", argv, timeout=45):
            argv = [TRAIN_SCRIPT, "--resume", *output, "SOLVER.MAX_ITER", 15 * self.round_count]
            self.run_step("Resumed training", argv, timeout=35)

        output = ["OUTPUT_DIR", self.directory / "default"]
        argv = ["examples/default_trainer.py", annotation_path, annotation_path, image_directory]
        argv += [*overrides, *output, "SOLVER.MAX_ITER", 2 * self.round_count]
        self.run_step("Detectron2's AMPTrainer", argv, timeout=40)

    def run_speed_benchmark(self) -> None:
        dataset = self.generate_dataset("large", "--size", 640, "--polygons")
        argv: list[Any] = ["benchmarks/speed.py", "--rounds", self.round_count]
        argv += ["--annotations", dataset / "train.json", "--images", dataset / "images"]
        if self.overrides:
            argv += ["--opts", *self.overrides]
        for part in ("prediction", "training"):
            self.run_step(f"Speed: {part}", [*argv, "--parts", part], timeout=65)

    def generate_dataset(self, name: str, *options: Any) -> Path:
        """Run make_shapes.py with `options`, and return the dataset's directory."""
        directory = self.directory / name
        command = [sys.executable, ROOT / "datasets/make_shapes.py", directory, *options]
        subprocess.run([*map(str, command), "--train", "64", "--val", "0"], check=True)
        return directory

    def run_step(
        self, name: str, argv: Sequence[Any], timeout: float, prefix: Sequence[str] = ()
    ) -> bool:
        """Run a Python script, record its result, and return whether it passed.

        Args:
            argv: the script and its arguments.
            timeout: seconds, scaled by --seconds, after which its process group is killed.
            prefix: a command that runs the interpreter.
        """
        print(f"{name} ...", end=" ", flush=True)
        start_time = time.monotonic()
        timeout = min(timeout * self.timeout_scale, self.deadline - start_time)
        log_path = self.directory / "step.log"
        command = [*prefix, *self.python_command, *map(str, argv)]
        status: Status
        with log_path.open("w") as log_file:
            process = subprocess.Popen(
                command, cwd=ROOT, stdout=log_file, stderr=log_file, start_new_session=True
            )
            try:
                status = "FAILED" if process.wait(timeout) else "passed"
            except subprocess.TimeoutExpired:
                status = "TIMED OUT"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        lines = log_path.read_text(errors="replace").splitlines()[-_REPORTED_LINE_COUNT:]
        self.results.append(
            StepResult(name, status, time.monotonic() - start_time, "\n".join(lines))
        )
        print(status)
        return status == "passed"

    def format_report(self) -> str:
        header = ["# MP-PolarMask's GPU check", "", "| step | result | seconds |", "|---|---|---|"]
        rows = [f"| {step.name} | {step.status} | {step.seconds:.0f} |" for step in self.results]
        sections = [f"\n## {step.name}\n\n```\n{step.output}\n```" for step in self.results]
        text = "\n".join([*header, *rows, *sections, ""])
        # The user sends the report to others, so it must not contain the user's directories.
        return text.replace(str(ROOT), ".").replace(f"{Path.home()}/", "~/")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "output/gpu-check.md")
    parser.add_argument(
        "--seconds", type=int, default=TOTAL_TIMEOUT, help="total timeout (default: %(default)s)"
    )
    parser.add_argument(
        "--rounds", type=int, default=10, help="timing rounds; training runs 15 steps per round"
    )
    parser.add_argument(
        "--python", default=shlex.quote(sys.executable), help="the command that runs each script"
    )
    parser.add_argument(
        "--opts", nargs="+", default=[], metavar="KEY VALUE", help="for training and timing"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        check = GpuCheck(arguments, Path(temporary_directory))
        try:
            check.run_all_steps()
        finally:
            arguments.output.parent.mkdir(parents=True, exist_ok=True)
            arguments.output.write_text(check.format_report())
    print(f"Wrote the report to {arguments.output}.")
    return int(any(step.status not in ("passed", "skipped") for step in check.results))


if __name__ == "__main__":
    sys.exit(main())
