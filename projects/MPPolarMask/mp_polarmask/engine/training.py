"""Runs training, resumption and evaluation from a config."""

import itertools
import json
import logging
from contextlib import ExitStack

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from ..checkpoint.model_loading import load_checkpoint, load_model_artifact, load_split_assignment
from ..checkpoint.run_directory import RunDirectory
from ..checkpoint.serialization import Checkpoint, load_weights_strictly
from ..config import clone_mutable_config, reject_unsupported_keys
from ..config.auto_values import (
    DEFAULT_SCORE_THRESHOLD,
    SCORE_THRESH_PREDICT,
    get_config_value,
    set_auto_value,
)
from ..data import register_data
from ..data.build import build_train_loader
from ..data.dataset_dicts import SerializedDataset
from ..errors import UserError
from ..evaluation.evaluator import RESULTS_FILE, EvaluationResults, evaluate_datasets
from ..formatting import format_count
from ..huge_pages import enable_huge_pages
from ..logger import log_to_file
from .auto_config import prepare_training, setup_runtime
from .checkpointer import RunCheckpointer
from .hooks import CheckpointHook, DurationHook, MetricsHook, ProgressHook, StopHook, ValidationHook
from .initial_weights import load_initial_weights
from .output_checks import (
    check_new_run,
    get_evaluation_directory,
    is_final_validation,
    is_run_finished,
    lock_on_main_process,
)
from .signals import StopRequest, handle_stop_signals
from .trainer import Trainer
from .visualization import visualize_training_batch, visualize_validation

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False, overwrite: bool = False) -> EvaluationResults:
    """Train a model, and write its checkpoints, metrics and report to OUTPUT_DIR.

    Args:
        cfg: a config, which may have "auto" values. It is not modified.
        resume: continue from OUTPUT_DIR's model_last.pth, if it exists.
        overwrite: replace files in OUTPUT_DIR that have the names of a run's outputs. An existing
            run is never replaced.

    Returns:
        The metrics of the final validation. Empty if there is no validation set, and in all
        processes but the main one.
    """
    enable_huge_pages()
    reject_unsupported_keys(cfg, "trainer")
    cfg = clone_mutable_config(cfg)
    run_directory = RunDirectory(cfg.OUTPUT_DIR)
    with lock_on_main_process(run_directory):
        is_resumed = resume and run_directory.last.exists()
        if not is_resumed:
            check_new_run(run_directory, cfg, resume, overwrite)
        resume_from = run_directory.last if is_resumed else None
        records, split_assignment, checkpoint = prepare_training(cfg, resume_from)
        set_auto_value(
            cfg, SCORE_THRESH_PREDICT, DEFAULT_SCORE_THRESHOLD
        )  # The final validation replaces it.
        if is_resumed and checkpoint:
            if is_run_finished(run_directory, cfg, checkpoint):
                logger.info(
                    "%s is finished. Raise --epochs or SOLVER.MAX_ITER to extend it.",
                    run_directory.path,
                )
                return _read_final_metrics(run_directory, cfg) if comm.is_main_process() else {}
            trainer = _build_resumed_trainer(cfg, records, checkpoint)
        else:
            trainer = _build_new_trainer(cfg, records, checkpoint)
        del checkpoint  # Frees its memory for training.
        comm.synchronize()  # Every process must have read the directory before it changes.
        checkpointer = RunCheckpointer(run_directory, trainer, split_assignment)
        return _run_training(checkpointer, records, is_resumed)


def evaluate_weights(cfg: CfgNode, overwrite: bool = False) -> EvaluationResults:
    """Evaluate MODEL.WEIGHTS, and write the predictions in COCO format under OUTPUT_DIR.

    They go to inference/, unless that would replace a run's results with those of other weights,
    data or settings. They then go to a subdirectory of evaluations/.

    Args:
        overwrite: replace existing files that MP-PolarMask did not write.

    Returns:
        The metrics, by dataset name if DATASETS.TEST has several datasets.
    """
    run_directory = RunDirectory(cfg.OUTPUT_DIR)
    artifact = load_model_artifact(cfg)
    output_directory = run_directory.inference
    if is_final_validation(run_directory, cfg):
        overwrite = True
    elif run_directory.has_run_files():
        output_directory = get_evaluation_directory(run_directory, cfg)
    split_assignment = load_split_assignment(artifact.checkpoint, cfg.MODEL.WEIGHTS)
    register_data(artifact.cfg, training=False, split_assignment=split_assignment)
    setup_runtime(artifact.cfg)
    # Validation builds a separate inference copy of an `MPPolarMask`, and needs only the weights.
    model = artifact if cfg.MODEL.META_ARCHITECTURE == "MPPolarMask" else artifact.build_model()
    results = evaluate_datasets(artifact.cfg, model, output_directory, overwrite)
    logger.info("The COCO results are in %s.", output_directory)
    return results


def _read_final_metrics(run_directory: RunDirectory, cfg: CfgNode) -> EvaluationResults:
    """Undo `flatten_results_dict` on metrics.json's last entry. Class names may contain "/"."""
    depth = 2 if len(cfg.DATASETS.TEST) > 1 else 1
    results: EvaluationResults = {}
    for key, value in (run_directory.read_metrics() or [{}])[-1].items():
        *sections, name = key.split("/", depth)
        if len(sections) == depth:
            node = results
            for section in sections:
                node = node.setdefault(section, {})
            node[name] = value
    return results


def _build_new_trainer(
    cfg: CfgNode, records: SerializedDataset, checkpoint: Checkpoint | None
) -> Trainer:
    _set_random_seed(cfg, start_step=0)
    model = build_model(cfg)
    load_initial_weights(model, cfg, checkpoint)
    return Trainer(cfg, model, build_train_loader(cfg, records))


def _build_resumed_trainer(
    cfg: CfgNode, records: SerializedDataset, checkpoint: Checkpoint
) -> Trainer:
    _set_random_seed(cfg, start_step=checkpoint["iteration"] + 1)
    resume_cfg = clone_mutable_config(cfg)
    # With MODEL.WEIGHTS set, the model does not download its pretrained backbone.
    resume_cfg.MODEL.WEIGHTS = str(RunDirectory(cfg.OUTPUT_DIR).last)
    trainer = Trainer(cfg, build_model(resume_cfg), build_train_loader(cfg, records))
    trainer.load_state_dict(checkpoint)
    return trainer


def _set_random_seed(cfg: CfgNode, start_step: int) -> None:
    """The seed depends on `start_step`, so that a resumed run does not repeat its first batches."""
    seed = (cfg.SEED + comm.get_rank() + 1000 * start_step) % 2**31
    seed_all_rng(seed if cfg.SEED >= 0 else None)


def _run_training(
    checkpointer: RunCheckpointer, records: SerializedDataset, is_resumed: bool
) -> EvaluationResults:
    run_directory = checkpointer.run_directory
    trainer = checkpointer.trainer
    stop_request = StopRequest()
    validation_hook = ValidationHook(checkpointer)
    hooks: list[HookBase | None] = [
        StopHook(checkpointer, stop_request),
        DurationHook() if comm.is_main_process() else None,
        validation_hook,
    ]
    if comm.is_main_process():
        hooks += [
            MetricsHook(checkpointer),
            ProgressHook(),
            CheckpointHook(checkpointer, validation_hook),
        ]
    trainer.register_hooks(hooks)
    if is_resumed and run_directory.best.exists():
        _evaluate_best_checkpoint(checkpointer, validation_hook)
    with ExitStack() as stack:
        stack.enter_context(handle_stop_signals(stop_request))
        if comm.is_main_process():
            stack.enter_context(log_to_file(run_directory.path / "log.txt"))
            _prepare_run_directory(checkpointer, records, is_resumed)
        trainer.train()
    if validation_hook.error:
        raise validation_hook.error
    if comm.is_main_process():
        visualize_validation(trainer.cfg, trainer.model, run_directory)
        if "segm" in validation_hook.results:
            _write_report(trainer.cfg, run_directory)
        logger.info("The run is in %s.", run_directory.path)
    return validation_hook.results


def _evaluate_best_checkpoint(
    checkpointer: RunCheckpointer, validation_hook: ValidationHook
) -> None:
    """Recompute the AP of model_best.pth, since the annotations or settings may have changed."""
    model = checkpointer.trainer.model
    best_path = checkpointer.run_directory.best
    current_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    load_weights_strictly(model, load_checkpoint(best_path), best_path)
    comm.synchronize()  # Every process must have read the file before validation rewrites it.
    validation_hook.validate_model()
    model.load_state_dict(current_state)


def _prepare_run_directory(
    checkpointer: RunCheckpointer, records: SerializedDataset, is_resumed: bool
) -> None:
    """Move outdated outputs aside, and write config.yaml and training_batch.jpg."""
    run_directory = checkpointer.run_directory
    trainer = checkpointer.trainer
    cfg = trainer.cfg
    if not is_resumed and run_directory.read_metrics():
        backup_paths = (
            run_directory.path / f"metrics_attempt_{number}.json" for number in itertools.count(1)
        )
        backup_path = next(path for path in backup_paths if not path.exists())
        run_directory.metrics.rename(backup_path)
        logger.warning(
            "There is no checkpoint: restarting from step 0. The earlier metrics are in %s.",
            backup_path,
        )
    if not trainer.is_complete:
        checkpointer.move_final_to_earlier()
    checkpointer.write_config()
    logger.info(
        f"Training on {format_count(len(records), 'image')} of "
        f"{format_count(cfg.MODEL.MP_POLARMASK.NUM_CLASSES, 'class')}, "
        f"at up to {cfg.INPUT.MAX_SIZE_TRAIN} pixels: {trainer.next_iter} of {trainer.max_iter} "
        f"steps done, with batch size {cfg.SOLVER.IMS_PER_BATCH}, on {cfg.MODEL.DEVICE} in "
        f"{'bfloat16' if trainer.uses_autocast else 'float32'}."
    )
    visualize_training_batch(cfg, records, run_directory)


def _write_report(cfg: CfgNode, run_directory: RunDirectory) -> None:
    from ..evaluation.report.writer import (  # Prediction does not need it.
        REPORT_HTML_FILE,
        ReportWriter,
    )

    try:
        predictions = json.loads((run_directory.inference / RESULTS_FILE).read_bytes())
        ReportWriter(run_directory.report).write(
            cfg, predictions, get_config_value(cfg, SCORE_THRESH_PREDICT)
        )
        logger.info("The error analysis is in %s.", run_directory.report / REPORT_HTML_FILE)
    except UserError as error:
        logger.warning("There is no new report: %s", error)
