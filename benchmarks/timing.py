"""Timing and reporting functions for all benchmarks."""

import itertools
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Job = Callable[[], Any]

# The process reads its peak memory itself: the value from `getrusage` includes the parent's peak.
_COMMAND_SCRIPT = """
import sys
from mp_polarmask.cli import main
exit_status = main(sys.argv[1:])
print(open("/proc/self/status").read())
sys.exit(exit_status)
"""


def time_jobs(
    jobs: Mapping[str, Job], round_count: int, warmup_count: int = 1, repeat_count: int = 1
) -> dict[str, float]:
    """Return each job's median time in milliseconds.

    The jobs are interleaved, so that a change in machine load affects all of them equally.

    Args:
        round_count: the number of timed rounds. A round runs every job.
        warmup_count: the number of untimed rounds before those.
        repeat_count: consecutive calls of a job in a round. Only the last is timed, by when the
            threads of the previous job's library have stopped spinning.
    """
    times_ms: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(warmup_count + round_count):
        for name, job in jobs.items():
            for _ in range(repeat_count - 1):
                job()
            start_time = time.perf_counter()
            job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times_ms[name].append(1000 * (time.perf_counter() - start_time))
    return {name: statistics.median(values[warmup_count:]) for name, values in times_ms.items()}


def run_command(*arguments: Any) -> tuple[float, float]:
    """Run `mp-polarmask` in a subprocess. Return its time in seconds and its peak memory in GB."""
    command = [sys.executable, "-c", _COMMAND_SCRIPT, *map(str, arguments)]
    start_time = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds = time.perf_counter() - start_time
    peak_kib = int(output.split("VmHWM:")[1].split()[0])
    return seconds, peak_kib * 1024 / 1e9


def make_prediction_job(predictor: Callable[[Any], Any], images: Sequence[Any]) -> Job:
    """Return a job that cycles through `images`, and predicts one of them per call."""
    image_cycle = itertools.cycle(images)
    return lambda: predictor(next(image_cycle))


def format_target_status(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def format_speedup(speedup: float, target: float | None) -> str:
    if target is None:
        return f"{speedup:.2f}x"
    return f"{speedup:.2f}x (target {target:g}x: {format_target_status(speedup >= target)})"


def describe_machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{cpu}, {torch.get_num_threads()} threads, {gpu}, PyTorch {torch.__version__}"
