"""Checks of OUTPUT_DIR that keep training and evaluation from overwriting a run."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint.lock import lock_directory
from ..checkpoint.model_loading import get_config
from ..checkpoint.run_directory import RunDirectory
from ..checkpoint.serialization import Checkpoint
from ..config.node import flatten_settings
from ..errors import UserError


@contextmanager
def lock_on_main_process(run_directory: RunDirectory) -> Iterator[None]:
    """Hold the directory's lock in the main process. If that fails, every process raises."""
    with ExitStack() as stack:
        error_message = None
        try:
            if comm.is_main_process():
                stack.enter_context(lock_directory(run_directory.path))
        except UserError as error:
            error_message = str(error)
        if error_message := comm.all_gather(error_message)[0]:
            raise UserError(error_message)
        yield


def check_new_run(run_directory: RunDirectory, cfg: CfgNode, resume: bool, overwrite: bool) -> None:
    """Raise `UserError` unless training may start from step 0 in `run_directory`.

    `resume` allows it only for a run that stopped before its first checkpoint. `overwrite` allows
    it only for files that have the names of a run's outputs, but belong to no run.
    """
    if not run_directory.has_run_files():
        output_paths = (
            run_directory.curves,
            run_directory.training_batch,
            run_directory.validation,
            run_directory.inference,
        )
        for path in output_paths:
            if path.exists() and not overwrite:
                raise UserError(
                    f"{path} already exists. Choose another --output, or add --overwrite."
                )
    elif not resume:
        raise UserError(
            f"{run_directory.path} already holds a run. Add --resume, or choose another --output."
        )
    elif not _is_before_first_checkpoint(run_directory, cfg.SOLVER.CHECKPOINT_PERIOD):
        raise UserError(
            f"{run_directory.path} has no {run_directory.last.name} to resume from. Choose another "
            "--output."
        )


def is_run_finished(run_directory: RunDirectory, cfg: CfgNode, checkpoint: Checkpoint) -> bool:
    """Whether the run's last `checkpoint` has reached SOLVER.MAX_ITER, and has been validated.

    Raises:
        UserError: if the classes or SOLVER.MAX_ITER of `cfg` do not allow resuming `checkpoint`.
    """
    class_names = cfg.MODEL.MP_POLARMASK.CLASS_NAMES
    if checkpoint["class_names"] != class_names:
        raise UserError(
            f"The run in {run_directory.path} has other classes: {checkpoint['class_names']}, "
            f"not {class_names}."
        )
    step_count = checkpoint["iteration"] + 1
    max_iter = cfg.SOLVER.MAX_ITER
    if step_count >= max_iter and checkpoint["is_finished"] and run_directory.final.exists():
        return True
    if step_count > max_iter:
        raise UserError(
            f"SOLVER.MAX_ITER must be at least the saved step, {step_count}, not {max_iter}."
        )
    return False


def is_final_validation(run_directory: RunDirectory, cfg: CfgNode) -> bool:
    """Whether `cfg` has the weights, data and settings of the run's final validation."""
    if not RunDirectory.find_by_config(run_directory.config):
        return False
    if Path(cfg.MODEL.WEIGHTS).resolve() != run_directory.final.resolve():
        return False
    stored_cfg = get_config(run_directory.config)
    return cfg.MODEL.MP_POLARMASK == stored_cfg.MODEL.MP_POLARMASK and all(
        cfg[section] == stored_cfg[section] for section in ("DATASETS", "INPUT", "TEST")
    )


def get_evaluation_directory(run_directory: RunDirectory, cfg: CfgNode) -> Path:
    """Return the subdirectory that is unique to the weights and the validation data of `cfg`."""
    datasets_cfg = cfg.DATASETS
    split = "VAL" if datasets_cfg.VAL_JSON else "TRAIN"
    if annotation_file := datasets_cfg[f"{split}_JSON"]:
        # Annotation tools give every export the same file name, so add a checksum of the paths.
        path = Path(annotation_file).resolve()
        checksum = zlib.crc32(ascii([path, datasets_cfg[f"MORE_{split}"]]).encode())
        dataset_name = f"{path.stem}_{checksum:08x}"
    else:
        dataset_name = "_".join(datasets_cfg.TEST)
    return run_directory.path / "evaluations" / f"{Path(cfg.MODEL.WEIGHTS).stem}_on_{dataset_name}"


def _is_before_first_checkpoint(run_directory: RunDirectory, checkpoint_period: int) -> bool:
    return (
        not run_directory.list_checkpoints()
        and _is_written_by_training(run_directory.config)
        and all(entry["iteration"] < checkpoint_period for entry in run_directory.read_metrics())
    )


def _is_written_by_training(config_path: Path) -> bool:
    """Whether the file has MODEL.INITIAL_WEIGHTS, which users' configs do not set."""
    try:
        tree = yaml.safe_load(config_path.read_bytes())
    except (FileNotFoundError, yaml.YAMLError):
        return False
    return isinstance(tree, dict) and "MODEL.INITIAL_WEIGHTS" in dict(flatten_settings(tree))
