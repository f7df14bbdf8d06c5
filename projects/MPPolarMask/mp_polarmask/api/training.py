"""`train_model`, the function behind `mp-polarmask train`."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from detectron2.config import CfgNode
from detectron2.evaluation import verify_results
from tabulate import tabulate

from ..config.auto_values import TEST_SIZES
from ..engine.training import evaluate_weights, train
from ..errors import ResultError, UserError
from ..evaluation.evaluator import AP_NAMES, MODEL_LABELLED_NOTICE, EvaluationResults
from .launching import launch_job
from .options import OverrideBuilder, Overrides, PathLike, Paths, ReaderArguments, list_paths
from .process_state import isolate_process_state
from .training_config import build_training_config, set_epochs, set_label_sources, set_training_size


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train_model`. `print` shows its metrics as tables.

    Attributes:
        output_directory: the run, which `Predictor` and the other functions take as the model.
        metrics: those of the final validation, in percent, such as `metrics["segm"]["AP"]`. The
            keys are "segm", "bbox", "best_f1", "area_error" and "area_bias". With several
            validation sets, they are nested by the set's name. Empty without a validation set,
            and in every process of a distributed job but the main one.
    """

    output_directory: Path
    metrics: EvaluationResults

    def __str__(self) -> str:
        if "bbox" in self.metrics:
            return _format_metrics(self.metrics)
        return "\n".join(f"{name}\n{_format_metrics(item)}" for name, item in self.metrics.items())


@isolate_process_state()
def train_model(
    data: Paths | None = None,
    *,
    output_directory: PathLike | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    device: str | None = None,
    images: Paths | None = None,
    val_data: Paths | None = None,
    val_images: Paths | None = None,
    config_file: PathLike | None = None,
    parent_run: PathLike | None = None,
    overrides: Overrides = (),
    resume: bool = False,
    eval_only: bool = False,
    overwrite: bool = False,
    num_gpus: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    **reader_arguments: Unpack[ReaderArguments],
) -> TrainingResult:
    """Train a model, as `mp-polarmask train` does. An argument of None keeps the config's value.

    Example:
        >>> result = train_model("my_labels", output_directory="output/mine", epochs=20)
        >>> result.metrics["segm"]["AP"]

    Args:
        data: labels in any supported format: a file, directory or zip, or several to merge.
        output_directory: for the run's config, checkpoints, metrics and report.
        epochs: the number of passes over the training set.
        batch_size: the images per step, in all processes together.
        image_size: the longest edge of the network's input, in pixels, also in prediction.
        device: "cpu", "cuda" or "cuda:N". The default is CUDA if it is available.
        images: the image directory of `data`, or one for each of its paths, if they are elsewhere.
        val_data, val_images: the same for validation. The default is the validation split of
            `data`, or held-out images.
        config_file: a YAML file, or the name of a built-in config. The default is "finetune".
        parent_run: a run or checkpoint, whose config, weights and validation data to start from.
        overrides: config keys and their values, such as `{"INPUT.RANDOM_FLIP": "horizontal"}`.
        resume: continue the run in `output_directory`, with its stored settings.
        eval_only: only validate MODEL.WEIGHTS, or the run's final weights.
        overwrite: also replace files that MP-PolarMask did not write, but never a run.
        num_gpus, num_machines, machine_rank, dist_url: as for Detectron2's `launch`. With several
            GPUs, a script needs an `if __name__ == "__main__"` guard.
        reader_arguments: see `ReaderArguments`.

    Raises:
        UserError: if the data or an argument is invalid, or an argument contradicts `overrides`.
        KeyboardInterrupt: after an interrupt, once the state for `resume` is saved.
    """
    builder = OverrideBuilder(overrides)
    builder.set_value("--output", "OUTPUT_DIR", output_directory and os.fspath(output_directory))
    builder.set_device(device)
    if eval_only:
        if epochs is not None or batch_size is not None:
            raise UserError("--eval-only takes neither --epochs nor --batch-size.")
        builder.set_image_size(TEST_SIZES, image_size)
    else:
        builder.set_integer("--batch-size", "SOLVER.IMS_PER_BATCH", batch_size)
        set_epochs(builder, epochs)
        set_training_size(builder, image_size)
    set_label_sources(builder, "TRAIN", list_paths(data), list_paths(images))
    set_label_sources(builder, "VAL", list_paths(val_data), list_paths(val_images))
    # The parent run's reader options describe its data, not new data.
    has_new_data = "DATASETS.TRAIN_JSON" in builder.values
    builder.set_reader_options(reader_arguments, bool(parent_run and has_new_data and not resume))
    inherits_val_data = resume or (parent_run and not eval_only)
    if data and not inherits_val_data:
        builder.defaults["DATASETS.VAL_JSON"] = ""  # The config's belongs to other training data.
    if "DATASETS.TRAIN" in builder.values or (eval_only and "DATASETS.TEST" in builder.values):
        # Registered data sets replace the config's files.
        builder.defaults |= {"DATASETS.TRAIN_JSON": "", "DATASETS.VAL_JSON": ""}

    cfg = build_training_config(config_file, parent_run, builder.build_list(), resume, eval_only)
    job = partial(evaluate_weights, cfg) if eval_only else partial(train, cfg, resume)
    job = partial(job, overwrite=overwrite)
    metrics = launch_job(job, cfg.MODEL.DEVICE, num_gpus, num_machines, machine_rank, dist_url)
    result = TrainingResult(Path(cfg.OUTPUT_DIR), metrics)
    _verify_expected_results(cfg, result)
    return result


def _verify_expected_results(cfg: CfgNode, result: TrainingResult) -> None:
    try:
        if result.metrics:
            verify_results(cfg, result.metrics)
    except SystemExit:  # Detectron2 exits on a mismatch.
        message = f"The metrics differ from TEST.EXPECTED_RESULTS, {cfg.TEST.EXPECTED_RESULTS}."
        raise ResultError(message, result) from None


def _format_metrics(metrics: dict[str, Any]) -> str:
    """Format one data set's evaluator results as tables: by task, and by class."""
    if "segm" not in metrics:
        return ""
    task_rows = [[task, *(metrics[task][name] for name in AP_NAMES)] for task in ("segm", "bbox")]
    area_errors = metrics.get("area_error", {})
    area_biases = metrics.get("area_bias", {})
    class_aps = {
        key.removeprefix("AP-"): ap for key, ap in metrics["segm"].items() if key.startswith("AP-")
    }
    # With a single class, the evaluator reports no per-class AP.
    class_aps = class_aps or dict.fromkeys(area_errors, metrics["segm"]["AP"])
    class_rows = [
        [name, ap, area_errors.get(name), area_biases.get(name)] for name, ap in class_aps.items()
    ]
    sections = [
        tabulate(task_rows, ["", *AP_NAMES], floatfmt=".2f"),
        tabulate(class_rows, ["class", "mask AP", "area error %", "area bias %"], floatfmt=".1f"),
    ]
    if "model_labelled" in metrics:
        sections.append(MODEL_LABELLED_NOTICE.format(metrics["model_labelled"]["masks"]))
    if "best_f1" in metrics:
        sections.append("Best F1: {F1:.1f}, at threshold {threshold}.".format(**metrics["best_f1"]))
    return "\n\n".join(sections)
