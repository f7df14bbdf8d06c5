"""Builds the config of a training or evaluation from the arguments of `train_model`."""

import itertools
import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint.model_loading import get_config
from ..checkpoint.run_directory import RunDirectory
from ..config import AUTO
from ..config.auto_values import TEST_SIZES, mark_auto_selected, reset_auto_values
from ..config.finetuning import DEFAULT_CONFIG_NAME
from ..errors import UserError
from .options import OverrideBuilder, PathLike

logger = logging.getLogger(__name__)

_FULL_RATE_ITER = 300  # SOLVER.FULL_RATE_ITER for the trained weights of `parent_run`
_UNLIMITED_ITER_RANGE = (1, 10**9)


def build_training_config(
    config_file: PathLike | None,
    parent_run: PathLike | None,
    overrides: list[Any],
    resume: bool,
    eval_only: bool,
) -> CfgNode:
    if config_file and parent_run:
        raise UserError("Give config_file or parent_run, not both.")
    override_keys = overrides[::2]
    config_path = Path(config_file or DEFAULT_CONFIG_NAME)
    if parent_run:
        cfg = _build_config_from_run(Path(parent_run), overrides)
    else:
        cfg = get_config(config_path, overrides)
    source_run = RunDirectory.find_by_config(config_path)
    if source_run and "OUTPUT_DIR" not in override_keys:
        cfg.OUTPUT_DIR = str(source_run.path)  # The run may have been moved.
    output_run = RunDirectory(cfg.OUTPUT_DIR)
    # With the stored config, OUTPUT_DIR is enough to resume or evaluate a run.
    uses_stored_config = resume or (eval_only and not (config_file or parent_run))
    if uses_stored_config and output_run.config.exists():
        source_run = output_run
        cfg = get_config(output_run.config, [*overrides, "OUTPUT_DIR", output_run.path])
        logger.info("Using the settings in %s.", output_run.config)
    if eval_only and source_run and "MODEL.WEIGHTS" not in override_keys:
        cfg.MODEL.WEIGHTS = str(source_run.find_final_weights())
    return cfg


def _build_config_from_run(path: Path, overrides: list[Any]) -> CfgNode:
    """Derive a new run's config from the run at `path`. Auto-selected values are selected again."""
    parent_run = RunDirectory.from_path(path)
    override_keys = overrides[::2]
    is_checkpoint = path.is_file() and path != parent_run.config
    weights = path if is_checkpoint else parent_run.find_final_weights()
    full_rate_iteration = 0 if "SOLVER.BASE_LR" in override_keys else _FULL_RATE_ITER
    settings: list[Any] = ["MODEL.WEIGHTS", weights, "SOLVER.FULL_RATE_ITER", full_rate_iteration]
    if not get_config(parent_run.config).SOLVER.STEPS:
        settings += ["SOLVER.MAX_ITER", AUTO]
    settings += ["OUTPUT_DIR", get_config(DEFAULT_CONFIG_NAME).OUTPUT_DIR]
    cfg = get_config(parent_run.config, [*settings, *overrides])
    reset_auto_values(cfg, "SOLVER.MAX_ITER")
    if cfg.DATASETS.VAL_JSON and "DATASETS.VAL_JSON" not in override_keys:
        # `register_data` then drops it if it is unreadable or has classes that the new data lacks.
        mark_auto_selected(cfg, "DATASETS.VAL_JSON")
    return cfg


def set_epochs(builder: OverrideBuilder, epochs: int | None) -> None:
    """Train for `epochs`, whatever step count or range of step counts the config has."""
    if epochs is not None:
        builder.set_integer("--epochs", "SOLVER.EPOCHS", epochs)
        builder.set_value("--epochs", "SOLVER.MAX_ITER", AUTO)
        builder.set_value("--epochs", "SOLVER.ITER_RANGE", _UNLIMITED_ITER_RANGE)


def set_training_size(builder: OverrideBuilder, image_size: int | None) -> None:
    """Train at `image_size`. The test sizes follow it, unless an override sets them."""
    if image_size is not None:
        builder.set_image_size(["INPUT.MAX_SIZE_TRAIN"], image_size)
        builder.set_value("--image-size", "INPUT.MIN_SIZE_TRAIN", AUTO)
        builder.defaults |= dict.fromkeys(TEST_SIZES, AUTO)


def set_label_sources(
    builder: OverrideBuilder, split: str, paths: list[str], directories: list[str]
) -> None:
    """Set the label `paths` and image `directories` of "TRAIN" or "VAL"."""
    images_flag = f"--{split.lower()}-images"
    if len(directories) not in (0, 1, len(paths)):
        raise UserError(f"Give {images_flag} once, or once for each set of labels.")
    if directories:
        builder.set_value(images_flag, f"DATASETS.{split}_IMAGES", directories[0])
    if not paths:
        return
    if builder.values.keys() & {"DATASETS.TRAIN", "DATASETS.TEST"}:
        raise UserError("Give files or registered data sets (DATASETS.TRAIN, TEST), not both.")
    flag = "--data" if split == "TRAIN" else "--val-data"
    builder.set_value(flag, f"DATASETS.{split}_JSON", paths[0])
    # New labels reset the config's directory, which may have other images with the same names.
    builder.defaults[f"DATASETS.{split}_IMAGES"] = ""
    sources = [list(pair) for pair in zip(paths, itertools.cycle(directories or [""]))]
    builder.defaults[f"DATASETS.MORE_{split}"] = sources[1:]
