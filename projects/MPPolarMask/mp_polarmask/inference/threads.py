"""Divides the CPU's cores between PyTorch's OpenMP threads and other thread pools."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ..ops import release_openmp_threads

_WORKER_COUNT = 2  # Each worker adds the memory of one forward pass.


def run_in_thread_pool[Result](
    jobs: Sequence[Callable[[], Result]], device: torch.device
) -> Generator[Result, None, None]:
    """Run `jobs` without gradients, and yield their results in order.

    On a CPU, the jobs run in a pool whose workers divide PyTorch's threads equally, because much
    of the preprocessing and decoding is single-threaded. Otherwise they run sequentially.
    """
    thread_count = torch.get_num_threads()
    is_divisible = thread_count % _WORKER_COUNT == 0
    if device.type != "cpu" or len(jobs) < _WORKER_COUNT or not is_divisible:
        yield from map(_run_job, jobs)
        return
    release_openmp_threads()
    pool = ThreadPoolExecutor(
        _WORKER_COUNT, initializer=_set_thread_count, initargs=(thread_count // _WORKER_COUNT,)
    )
    try:
        yield from pool.map(_run_job, jobs)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # The workers also changed the default of new threads.


def _run_job[Result](job: Callable[[], Result]) -> Result:
    with torch.no_grad():
        return job()


def _set_thread_count(thread_count: int) -> None:
    torch.get_num_threads()  # PyTorch's lazy initialization in this thread would reset the count.
    torch.set_num_threads(thread_count)
