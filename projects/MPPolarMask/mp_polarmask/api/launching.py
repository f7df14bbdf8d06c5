"""Runs a training or evaluation in this process, under torchrun, or in one process per GPU."""

import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import torch
import torch.distributed as dist
from detectron2.engine import launch
from detectron2.utils import comm
from torch.multiprocessing import ProcessExitedException

from ..engine.signals import handle_stop_signals
from ..errors import UserError
from ..evaluation.evaluator import EvaluationResults
from ..logger import log_to_console

type Job = Callable[[], EvaluationResults]


def launch_job(
    job: Job, device: str, num_gpus: int, num_machines: int, machine_rank: int, dist_url: str
) -> EvaluationResults:
    """Call the picklable `job` in every process. Only the machine with rank 0 gets its results."""
    is_torchrun = "LOCAL_RANK" in os.environ
    if not is_torchrun and num_gpus * num_machines <= 1:
        return job()
    if device not in ("cpu", "cuda"):
        raise UserError(
            f"Several processes cannot share the device {device}. Select their GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    if is_torchrun:
        return _run_under_torchrun(job, device)
    if num_gpus > torch.cuda.device_count():
        raise UserError(
            f"--num-gpus {num_gpus}, but this machine has {torch.cuda.device_count()}. "
            "For several CPU processes, use torchrun."
        )
    if num_machines > 1 and dist_url == "auto":
        raise UserError(
            f"--num-machines {num_machines} needs --dist-url tcp://HOST:PORT of the machine with "
            "rank 0."
        )
    is_stopped = False
    other_children = set(multiprocessing.active_children())

    def stop_workers(signal_number: int, frame: FrameType | None) -> None:
        nonlocal is_stopped
        is_stopped = True
        for process in set(multiprocessing.active_children()) - other_children:
            process.terminate()  # On SIGTERM, training saves a checkpoint and exits.

    with tempfile.TemporaryDirectory() as directory, handle_stop_signals(stop_workers):
        path = Path(directory, "results.pkl")
        try:
            launch(_run_child, num_gpus, num_machines, machine_rank, dist_url, args=(job, path))
        except ProcessExitedException as error:
            if not is_stopped:
                raise UserError(str(error)) from error
        if is_stopped:
            raise KeyboardInterrupt
        return pickle.loads(path.read_bytes()) if path.exists() else {}


def _run_under_torchrun(job: Job, device: str) -> EvaluationResults:
    if dist.is_initialized():  # The caller owns the process group.
        return _run_worker(job)
    if device != "cpu":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        return _run_worker(job)
    finally:
        dist.destroy_process_group()


def _run_child(job: Job, results_path: Path) -> None:
    log_to_console()
    try:
        results = _run_worker(job)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")
    if comm.is_main_process():
        results_path.write_bytes(pickle.dumps(results))


def _run_worker(job: Job) -> EvaluationResults:
    if not comm.is_main_process():
        log_to_console(is_main_process=False)
    results = job()
    # A process that exits directly after a gather can abort, and the launcher then kills the main
    # process before it has saved the model.
    comm.synchronize()
    return results
