"""Builds the training and test loaders."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MapDataset, build_detection_train_loader
from detectron2.data.build import trivial_batch_collator, worker_init_reset_seed
from detectron2.data.samplers import GroupedBatchSampler, InferenceSampler
from detectron2.utils import comm
from torch.utils.data import BatchSampler, DataLoader

from ..config import clone_mutable_config
from ..modeling.training_batch import TrainingBatch
from .dataset_dicts import DatasetDict, SerializedDataset
from .dataset_mapper import PolarDatasetMapper
from .samplers import ShapeSortedSampler


def build_train_loader(cfg: CfgNode, records: SerializedDataset) -> DataLoader:
    """Return an infinite loader of `TrainingBatch`es or, for a meta-architecture other than
    `MPPolarMask`, of lists of mapper outputs."""
    # Newer Detectron2 seeds its sampler with SEED, so a resumed run would repeat the image order.
    cfg = clone_mutable_config(cfg)
    cfg.SEED = int(comm.shared_random_seed())
    mapper = PolarDatasetMapper(cfg, True, mosaic_records=records)
    sampler = build_detection_train_loader.from_config(cfg, mapper, dataset=records)["sampler"]
    batch_size = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size()
    if cfg.DATALOADER.ASPECT_RATIO_GROUPING and not (mapper.crops or cfg.INPUT.FIXED_SIZE):
        sampler = ShapeSortedSampler(
            sampler, records.image_sizes, batch_size, cfg.INPUT.MAX_SIZE_TRAIN
        )
        heights, widths = records.image_sizes.T
        is_landscape = (widths > heights).astype(int)
        batch_sampler = GroupedBatchSampler(sampler, is_landscape, batch_size)
    else:
        batch_sampler = BatchSampler(sampler, batch_size, drop_last=True)
    is_collated = cfg.MODEL.META_ARCHITECTURE == "MPPolarMask"
    return DataLoader(
        MapDataset(records, mapper),
        batch_sampler=batch_sampler,
        collate_fn=TrainingBatch.from_inputs if is_collated else trivial_batch_collator,
        pin_memory=is_collated and torch.device(cfg.MODEL.DEVICE).type == "cuda",
        worker_init_fn=_initialize_worker,
        **_get_worker_options(cfg),
    )


def build_test_loader(
    cfg: CfgNode, name: str, mapper: Callable[[DatasetDict], DatasetDict]
) -> DataLoader:
    """Return a loader of this process's shard of the dataset `name`, one image at a time."""
    records = DatasetCatalog.get(name)
    return DataLoader(
        MapDataset(records, mapper),
        sampler=InferenceSampler(len(records)),
        collate_fn=trivial_batch_collator,
        **_get_worker_options(cfg),
    )


def _get_worker_options(cfg: CfgNode) -> dict[str, Any]:
    """Workers are forked on Linux, whatever the default start method. Under `forkserver` and
    `spawn`, each would run the caller's script again, and get a copy of the dataset."""
    worker_count = cfg.DATALOADER.NUM_WORKERS
    start_method = "fork" if worker_count and sys.platform == "linux" else None
    return {"num_workers": worker_count, "multiprocessing_context": start_method}


def _initialize_worker(worker_id: int) -> None:
    """Seed the worker, and make it ignore SIGINT, and any SIGTERM that is not the trainer's.

    Terminals and schedulers signal every process, but the trainer needs data to finish its step.
    """
    worker_init_reset_seed(worker_id)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_wait_for_sigterm, args=[os.getppid()], daemon=True).start()


def _wait_for_sigterm(trainer_pid: int) -> None:
    """Exit the process when `trainer_pid` sends SIGTERM."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer_pid:
        pass
    os._exit(0)
