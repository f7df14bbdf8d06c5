"""The pass that resolves a config's automatic values, before the model is built."""

import logging
import math
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from ..checkpoint.model_loading import get_config, load_checkpoint, load_split_assignment
from ..checkpoint.run_directory import RunDirectory
from ..checkpoint.serialization import Checkpoint
from ..config import clone_mutable_config
from ..config.auto_values import (
    DETECTIONS_PER_IMAGE,
    FLIP,
    MASK_HEAD_ENABLED,
    NORMALIZATION,
    QUARTER_TURNS,
    TOPK_CANDIDATES,
    TRAINED_RANGE,
    WORKER_COUNT,
    get_config_value,
    get_resolved_value,
    is_auto,
    is_user_set,
    replace_auto_value,
    reset_auto_values,
    set_auto_value,
    set_config_value,
)
from ..data.catalog import register_data, validate_objects
from ..data.dataset_dicts import DatasetDict, SerializedDataset, load_training_records
from ..data.split import SplitAssignment, count_objects
from ..data.transforms import get_flip_mode
from ..errors import UserError
from ..evaluation.iou_upper_bound import ShapeSummary, summarize_shapes
from ..modeling.candidate_selection import DEFAULT_MAX_DETECTIONS, TopKLimits
from .auto_input_size import compute_samples_per_image, resolve_input_sizes
from .auto_model import select_backbone, select_mask_representation
from .initial_weights import adapt_to_initial_weights

_MAX_WARMUP_STEPS = 100
_MIN_EVAL_PERIOD = 100  # steps
_VALIDATIONS_PER_RUN = 4
_MAX_WORKER_COUNT = 12
# The dataset statistics come from this many images, and from contours with this many rays.
_MAX_STATISTICS_IMAGES = 2000
_STATISTICS_RAY_COUNT = 36
_DETECTIONS_PER_OBJECT = 2  # so that false positives do not displace true positives

logger = logging.getLogger(__name__)


def fit_config(cfg: CfgNode) -> CfgNode:
    """Resolve a config's "auto" values as `train` would, for use with another trainer.

    It also registers the config's annotation files in Detectron2's catalogs. In distributed
    training, every process must call it.

    Args:
        cfg: a config with MP-PolarMask's keys. It is not modified, and may be frozen.

    Returns:
        A resolved, mutable copy of `cfg`.
    """
    cfg = clone_mutable_config(cfg)
    prepare_training(cfg)
    cfg.SOLVER.AMP.ENABLED &= cfg.MODEL.DEVICE != "cpu"  # Detectron2's AMPTrainer needs a GPU.
    return cfg


class TrainingInputs(NamedTuple):
    records: SerializedDataset  # the training set's dataset dicts
    split_assignment: (
        SplitAssignment  # of these images, and of those that `checkpoint` was trained on
    )
    checkpoint: Checkpoint | None  # the initial weights, or the state to resume


def prepare_training(cfg: CfgNode, resume_from: Path | None = None) -> TrainingInputs:
    """Register the data, and resolve `cfg` in place, to the same values in every process.

    Args:
        resume_from: the checkpoint to resume. None starts a new run, from MODEL.WEIGHTS if set.
    """
    cfg.MODEL.WEIGHTS = cfg.MODEL.WEIGHTS or cfg.MODEL.INITIAL_WEIGHTS
    checkpoint_path = resume_from or cfg.MODEL.WEIGHTS
    checkpoint = load_checkpoint(checkpoint_path) if checkpoint_path else None
    stored_assignment = load_split_assignment(checkpoint or {}, checkpoint_path)
    split_assignment = register_data(cfg, training=True, split_assignment=stored_assignment)
    records = load_training_records(cfg)
    resolve_config(cfg, records, checkpoint, resume_from)
    _broadcast_config(cfg)
    return TrainingInputs(records, split_assignment, checkpoint)


def resolve_config(
    cfg: CfgNode,
    records: SerializedDataset | list[DatasetDict],
    checkpoint: Checkpoint | None = None,
    resume_from: Path | None = None,
) -> None:
    """Resolve every automatic value that training reads, in dependency order.

    Args:
        records: the training set's dataset dicts.
        checkpoint: the initial weights, or the state to resume.
        resume_from: the path of `checkpoint`, if the run is resumed.
    """
    is_resumed = resume_from is not None
    model_cfg = cfg.MODEL.MP_POLARMASK
    is_polar_model = cfg.MODEL.META_ARCHITECTURE == "MPPolarMask"
    if not is_polar_model:
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = model_cfg.NUM_CLASSES
    if not is_resumed:
        reset_auto_values(cfg, "SOLVER.WARMUP_ITERS", NORMALIZATION, TRAINED_RANGE)
    validate_objects(records, model_cfg.CLASS_NAMES)
    _resolve_limits(cfg, max(count_objects(records)))

    sample_stride = math.ceil(len(records) / _MAX_STATISTICS_IMAGES)
    sampled_records = [records[index] for index in range(0, len(records), sample_stride)]
    allows_mask_head = not is_user_set(cfg, MASK_HEAD_ENABLED) or model_cfg.CARVING.ENABLED
    shape_summary = ShapeSummary()
    if is_polar_model and allows_mask_head and not cfg.DATASETS.BOX_SUPERVISION:
        shape_summary = summarize_shapes(sampled_records, _STATISTICS_RAY_COUNT)
    select_mask_representation(cfg, shape_summary, checkpoint)
    relative_thickness = shape_summary.relative_thickness if model_cfg.ASSEMBLY == "envelope" else 1
    resolve_input_sizes(cfg, sampled_records, relative_thickness, is_resumed)
    select_backbone(cfg, checkpoint)
    _resolve_schedule(cfg, len(records) * compute_samples_per_image(cfg, sampled_records))
    _resolve_orientation(cfg, resume_from)

    if not is_resumed:
        adapt_to_initial_weights(cfg, checkpoint)
    _resolve_normalization(cfg, checkpoint if is_resumed else None)
    setup_runtime(cfg)


def setup_runtime(cfg: CfgNode) -> None:
    """Resolve DATALOADER.NUM_WORKERS, and apply CUDNN_BENCHMARK and FLOAT32_PRECISION."""
    cpus_per_process = _count_usable_cpus() // max(torch.cuda.device_count(), 1)
    if cfg.MODEL.DEVICE == "cpu":  # The network needs far more CPU time than the loader.
        worker_count = cpus_per_process // 8
    else:
        worker_count = min(max(cpus_per_process - 1, 0), _MAX_WORKER_COUNT)
    replace_auto_value(cfg, WORKER_COUNT, worker_count)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if precision := cfg.get("FLOAT32_PRECISION"):  # Detectron2 0.6 does not have this key.
        torch.set_float32_matmul_precision(precision)


def _count_usable_cpus() -> int:
    """Equivalent to `os.process_cpu_count`, which Python 3.12 does not have."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _broadcast_config(cfg: CfgNode) -> None:
    """Replace all of `cfg` but MODEL.DEVICE with the main process's values."""
    device = cfg.MODEL.DEVICE
    cfg.update(comm.all_gather(cfg)[0])
    cfg.MODEL.DEVICE = device


def _resolve_normalization(cfg: CfgNode, resumed_state: Checkpoint | None) -> None:
    """A resumed run keeps its intensity normalization. Any other run uses percentiles."""
    stored_settings = (resumed_state or {}).get("settings", {})
    for key, default in [(NORMALIZATION, "percentile"), (TRAINED_RANGE, ())]:
        if key in stored_settings:
            replace_auto_value(cfg, key, stored_settings[key])
        set_auto_value(cfg, key, default)


def _resolve_limits(cfg: CfgNode, max_object_count: int) -> None:
    """Set the finite limits that Detectron2's tools need. `Predictor` ignores auto-selected ones.

    `max_object_count` is the largest number of objects in a training image.
    """
    reset_auto_values(cfg, TOPK_CANDIDATES, DETECTIONS_PER_IMAGE)
    if is_auto(cfg, DETECTIONS_PER_IMAGE):
        for name in cfg.DATASETS.TEST:
            max_object_count = max([max_object_count, *count_objects(DatasetCatalog.get(name))])
    limits = TopKLimits.from_config(cfg).apply_default_limits(
        max(DEFAULT_MAX_DETECTIONS, _DETECTIONS_PER_OBJECT * max_object_count)
    )
    set_auto_value(cfg, TOPK_CANDIDATES, limits.max_candidates)
    set_auto_value(cfg, DETECTIONS_PER_IMAGE, limits.max_detections)
    if max_object_count > cfg.TEST.DETECTIONS_PER_IMAGE:
        logger.warning(
            f"An image has {max_object_count} objects, but {DETECTIONS_PER_IMAGE} is "
            f"{limits.max_detections}. Set it and {TOPK_CANDIDATES} to auto to remove the limit."
        )


def _resolve_orientation(cfg: CfgNode, resume_from: Path | None) -> None:
    """Resolve the flip and the 90° rotations. A resumed run keeps those in its config.yaml."""
    config_path = RunDirectory(resume_from.parent).config if resume_from else None
    stored_cfg = get_config(config_path) if config_path and config_path.is_file() else None
    hints = []
    for key, default, enabled_value in [
        (FLIP, get_flip_mode(cfg), "horizontal"),
        (QUARTER_TURNS, 0.0, 1),
    ]:
        if is_user_set(cfg, key):
            continue
        if stored_cfg and get_resolved_value(stored_cfg, key, default) != default:
            set_config_value(cfg, key, get_config_value(stored_cfg, key))
            continue
        replace_auto_value(cfg, key, default)
        if default in ("none", 0):
            hints.append(f"{key} {enabled_value}")
    if hints and get_flip_mode(cfg) == "none":
        logger.info(
            "Flips and rotations are off unless set, as they can change an object's class. If "
            "orientation does not matter in your data, add %s.",
            " and ".join(hints),
        )


def _resolve_schedule(cfg: CfgNode, samples_per_epoch: float) -> None:
    """Resolve the step counts, and scale them and the batch size to the number of processes."""
    solver_cfg = cfg.SOLVER
    step_count = solver_cfg.EPOCHS * samples_per_epoch / max(solver_cfg.IMS_PER_BATCH, 1)
    set_auto_value(cfg, "SOLVER.MAX_ITER", int(np.clip(step_count, *solver_cfg.ITER_RANGE)))
    set_auto_value(cfg, "SOLVER.WARMUP_ITERS", min(_MAX_WARMUP_STEPS, solver_cfg.MAX_ITER // 5))
    eval_period = max(math.ceil(solver_cfg.MAX_ITER / _VALIDATIONS_PER_RUN), _MIN_EVAL_PERIOD)
    replace_auto_value(cfg, "TEST.EVAL_PERIOD", eval_period)
    world_size = comm.get_world_size()
    cfg.update(DefaultTrainer.auto_scale_workers(cfg, world_size))
    batch_size = cfg.SOLVER.IMS_PER_BATCH
    if batch_size < 1 or batch_size % world_size:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH must be a positive multiple of {world_size}, the number of "
            f"processes, not {batch_size}."
        )
