import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from mp_polarmask.inference.threads import run_in_thread_pool


def test_thread_pool_keeps_job_order_and_restores_thread_count(four_threads):
    barrier = threading.Barrier(2)  # It breaks unless two jobs run concurrently.

    def run_job(index):
        barrier.wait(timeout=5)
        return index, torch.get_num_threads(), torch.is_grad_enabled()

    jobs = [partial(run_job, index) for index in range(4)]
    results = list(run_in_thread_pool(jobs, torch.device("cpu")))
    assert results == [(index, 2, False) for index in range(4)]
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(torch.get_num_threads).result() == 4
