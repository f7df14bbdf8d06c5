"""Restores the process-wide state that training and evaluation change."""

import os
import random
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..config import TRAIN_DATASET_NAME, VAL_DATASET_NAME
from ..huge_pages import HUGE_PAGES_VARIABLE, enable_huge_pages
from ..logger import log_to_console_by_default


@contextmanager
def isolate_process_state() -> Iterator[None]:
    """Set the process up as a command does, and undo that on exit. It also is a decorator."""
    cudnn = torch.backends.cudnn
    gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as stack:
        stack.enter_context(log_to_console_by_default())
        for catalog in (DatasetCatalog, MetadataCatalog):
            stack.enter_context(_restore_items(catalog.data, TRAIN_DATASET_NAME, VAL_DATASET_NAME))
        # Detectron2's `seed_all_rng` sets PYTHONHASHSEED.
        stack.enter_context(_restore_items(os.environ, HUGE_PAGES_VARIABLE, "PYTHONHASHSEED"))
        enable_huge_pages()  # This must precede the first tensor, which `fork_rng` may allocate.
        stack.enter_context(torch.random.fork_rng(gpu_indices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        yield


@contextmanager
def _restore_items(mapping: MutableMapping[str, Any], *keys: str) -> Iterator[None]:
    previous_items = {key: mapping[key] for key in keys if key in mapping}
    try:
        yield
    finally:
        for key in keys:
            mapping.pop(key, None)
        mapping.update(previous_items)
