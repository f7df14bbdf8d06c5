"""The trainer's hooks, defined in the order in which they run after a step."""

import logging
import math
import signal
import time
from functools import cached_property

import torch
from detectron2.data import DatasetCatalog
from detectron2.engine import HookBase
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import JSONWriter, TensorboardXWriter

from ..config.auto_values import DEFAULT_SCORE_THRESHOLD
from ..data.split import count_objects
from ..errors import UserError
from ..evaluation.evaluator import EvaluationResults, evaluate_datasets
from ..formatting import format_count, format_duration
from ..progress import ProgressBar
from .checkpointer import RunCheckpointer
from .signals import StopRequest, handle_stop_signals
from .trainer import LOG_PERIOD
from .visualization import plot_metrics

# A validation set that is below both selects neither the threshold nor the best weights.
_MIN_SELECTION_IMAGES = 4
_MIN_SELECTION_OBJECTS = 50
# The progress bar's labels, with their keys in the event storage.
_PROGRESS_METRICS = {"loss": "total_loss", "AP": "segm/AP"}
_PROGRESS_LOG_SECONDS = 60
# The expected duration is extrapolated from at least this many steps and seconds, or else from this
# fraction of a short run.
_MIN_TIMED_STEPS = 3
_MIN_TIMED_SECONDS = 5
_MAX_TIMED_FRACTION = 0.1

logger = logging.getLogger(__name__)


class _RunHook(HookBase):
    def __init__(self, checkpointer: RunCheckpointer) -> None:
        self.checkpointer = checkpointer
        self.run_directory = checkpointer.run_directory

    def is_due(self, period: int) -> bool:
        """Whether this is the last step, or the step count is a multiple of a positive `period`."""
        return self.trainer.is_complete or (period > 0 and self.trainer.next_iter % period == 0)


class StopHook(_RunHook):
    """Saves a checkpoint and stops all processes at the same step, once any has got a signal."""

    def __init__(self, checkpointer: RunCheckpointer, stop_request: StopRequest) -> None:
        super().__init__(checkpointer)
        self.stop_request = stop_request

    def after_step(self) -> None:
        if any(comm.all_gather(self.stop_request.is_set)):
            if comm.is_main_process():
                self.checkpointer.save_last()
                logger.info("Saved step %d. Continue with --resume.", self.trainer.next_iter)
            comm.synchronize()
            raise KeyboardInterrupt


class DurationHook(HookBase):
    """Times the first steps, and logs the expected duration of all steps."""

    def before_train(self) -> None:
        self.start_time = time.perf_counter()
        self.is_logged = False

    def after_step(self) -> None:
        if self.is_logged:
            return
        trainer = self.trainer
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
        now = time.perf_counter()
        # The first step is not timed, because it also starts the loader and compiles kernels.
        timed_count = trainer.iter - trainer.start_iter
        if not timed_count:
            self.warmup_end_time = now
            return
        timed_seconds = now - self.warmup_end_time
        step_count = trainer.max_iter - trainer.start_iter
        is_long_enough = timed_count >= _MIN_TIMED_STEPS and timed_seconds >= _MIN_TIMED_SECONDS
        if is_long_enough or timed_count >= _MAX_TIMED_FRACTION * step_count:
            self.is_logged = True
            step_seconds = timed_seconds / timed_count
            duration = self.warmup_end_time - self.start_time + step_seconds * (step_count - 1)
            logger.info(
                f"Expected duration: about {format_duration(duration)}, for {step_count} steps of "
                f"{step_seconds:.2f} s{', plus validation' if trainer.cfg.DATASETS.TEST else ''}."
            )


class ValidationHook(_RunHook):
    """Evaluates on DATASETS.TEST every TEST.EVAL_PERIOD steps, and after the last step.

    It saves a checkpoint first, so that a failure in validation loses no training steps.

    Attributes:
        results: the metrics of the latest validation.
        threshold: the selected score threshold if the current step was validated, else None.
        error: the exception to raise after training, if the latest validation failed.
    """

    def __init__(self, checkpointer: RunCheckpointer) -> None:
        super().__init__(checkpointer)
        self.results: EvaluationResults = {}
        self.threshold: float | None = None
        self.error: UserError | None = None

    def after_step(self) -> None:
        self.threshold = None
        if not self.is_due(self.trainer.cfg.TEST.EVAL_PERIOD):
            return
        if comm.is_main_process():
            self.checkpointer.save_last()
        self.validate_model(writes_predictions=True)
        if comm.is_main_process():
            scalars = flatten_results_dict(self.results)
            self.trainer.storage.put_scalars(**scalars, smoothing_hint=False)

    def validate_model(self, writes_predictions: bool = False) -> None:
        """Evaluate the current weights, and save them if their mask AP is the best so far."""
        self.results = {}
        self.error = None
        output_directory = self.run_directory.inference if writes_predictions else None
        try:
            with handle_stop_signals(signal.default_int_handler):
                self.results = evaluate_datasets(
                    self.trainer.cfg, self.trainer.model, output_directory
                )
        except Exception as error:
            if comm.get_world_size() > 1:  # The other processes would deadlock in a collective.
                raise
            logger.error("Validation failed: %s", error, exc_info=not isinstance(error, UserError))
            self.error = UserError(
                f"The model is saved as {self.run_directory.final}, but its validation failed: "
                f"{error} Fix the cause, then use --resume to validate it and select its threshold."
            )
        best_f1 = self.results.get("best_f1", {})
        self.threshold = best_f1["threshold"] if best_f1.get("F1") else None
        if "segm" in self.results:
            if self._is_dataset_too_small:
                self.threshold = DEFAULT_SCORE_THRESHOLD
                self.checkpointer.best_ap = -math.inf
            self.checkpointer.save_if_best(self.results["segm"]["AP"], self.threshold)

    @cached_property
    def _is_dataset_too_small(self) -> bool:
        """Whether the validation set is too small to select anything. Warns once if so."""
        object_counts = count_objects(DatasetCatalog.get(self.trainer.cfg.DATASETS.TEST[0]))
        image_count = sum(count > 0 for count in object_counts)
        object_count = sum(object_counts)
        if image_count >= _MIN_SELECTION_IMAGES or object_count >= _MIN_SELECTION_OBJECTS:
            return False
        logger.warning(
            f"The validation set has only {format_count(object_count, 'object')} in "
            f"{format_count(image_count, 'image')}, so the threshold defaults to "
            f"{DEFAULT_SCORE_THRESHOLD} and {self.run_directory.best.name} holds the latest "
            f"weights. Selecting them requires {_MIN_SELECTION_IMAGES} images with objects, or "
            f"{_MIN_SELECTION_OBJECTS} objects."
        )
        return True


class MetricsHook(_RunHook):
    """Writes metrics.json, the TensorBoard event file and curves.png."""

    def before_train(self) -> None:
        self.run_directory.trim_metrics(self.trainer.start_iter)
        self.writers = [
            JSONWriter(str(self.run_directory.metrics)),
            TensorboardXWriter(str(self.run_directory.path)),
        ]

    def after_step(self) -> None:
        was_validated = self.is_due(self.trainer.cfg.TEST.EVAL_PERIOD)
        if was_validated or self.is_due(LOG_PERIOD):
            for writer in self.writers:
                writer.write()
        if was_validated:
            plot_metrics(self.run_directory)

    def after_train(self) -> None:
        for writer in self.writers:
            writer.close()


class ProgressHook(HookBase):
    """Shows the step count, loss and mask AP as a progress bar, or else logs them every minute."""

    def before_train(self) -> None:
        self.log_time = time.perf_counter()
        self.log_iter = self.trainer.start_iter
        self.progress_bar = ProgressBar(
            desc="Training",
            unit="step",
            initial=self.trainer.start_iter,
            total=self.trainer.max_iter,
            smoothing=0.05,
        )

    def after_step(self) -> None:
        latest = self.trainer.storage.latest()
        metrics = {
            label: latest[key][0] for label, key in _PROGRESS_METRICS.items() if key in latest
        }
        self.progress_bar.set_postfix(metrics, refresh=False)
        self.progress_bar.update()
        seconds = time.perf_counter() - self.log_time
        if self.progress_bar.disable and seconds >= _PROGRESS_LOG_SECONDS:
            step = self.trainer.iter + 1
            remaining_seconds = seconds * (self.trainer.max_iter - step) / (step - self.log_iter)
            values = "".join(f", {label} {value:.3g}" for label, value in metrics.items())
            logger.info(
                f"Step {step} of {self.trainer.max_iter}{values}: about "
                f"{format_duration(remaining_seconds)} left."
            )
            self.log_time += seconds
            self.log_iter = step

    def after_train(self) -> None:
        self.progress_bar.close()


class CheckpointHook(_RunHook):
    """Saves every SOLVER.CHECKPOINT_PERIOD steps, and after a validation that gave a threshold.

    It must be the last hook, so that a run is marked as finished only after all others have run.
    """

    def __init__(self, checkpointer: RunCheckpointer, validation_hook: ValidationHook) -> None:
        super().__init__(checkpointer)
        self.validation_hook = validation_hook

    def after_step(self) -> None:
        threshold = self.validation_hook.threshold
        if self.is_due(self.trainer.cfg.SOLVER.CHECKPOINT_PERIOD) or threshold is not None:
            is_finished = self.trainer.is_complete and self.validation_hook.error is None
            self.checkpointer.save_last(threshold, is_finished)
