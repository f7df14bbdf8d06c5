"""Writes a run's checkpoints, each with the score threshold from the validation of its weights."""

import math
from dataclasses import dataclass

from ..checkpoint.model_loading import load_checkpoint
from ..checkpoint.run_directory import RunDirectory
from ..checkpoint.serialization import (
    Checkpoint,
    build_checkpoint_metadata,
    serialize_split,
    write_checkpoint,
)
from ..config.auto_values import DEFAULT_SCORE_THRESHOLD, SCORE_THRESH_PREDICT, replace_auto_value
from ..data.split import SplitAssignment
from .trainer import Trainer


@dataclass
class RunCheckpointer:
    """Saves the trainer's state and config in a run directory.

    A `threshold` argument is the score threshold that validation selected for the current weights,
    or None if there is none.

    Attributes:
        split_assignment: the images that the weights were trained and validated on.
        best_ap: the mask AP of model_best.pth.
    """

    run_directory: RunDirectory
    trainer: Trainer
    split_assignment: SplitAssignment
    best_ap: float = -math.inf

    def save_last(self, threshold: float | None = None, is_finished: bool = False) -> None:
        """Write model_last.pth and, after the last step, model_final.pth and config.yaml.

        `is_finished` records that the final weights have been validated.
        """
        checkpoint = self._build_checkpoint(threshold)
        if self.trainer.is_complete:
            write_checkpoint(self.run_directory.final, checkpoint)
            self.write_config(threshold)
        trainer_state = self.trainer.state_dict() | {"is_finished": is_finished}
        write_checkpoint(self.run_directory.last, checkpoint | trainer_state)

    def save_if_best(self, ap: float, threshold: float | None) -> None:
        """Write model_best.pth if `ap` exceeds `best_ap`."""
        if ap > self.best_ap:
            write_checkpoint(self.run_directory.best, self._build_checkpoint(threshold))
            self.best_ap = ap

    def write_config(self, threshold: float | None = None) -> None:
        """Write config.yaml, with `threshold` as SCORE_THRESH_PREDICT unless that is user-set."""
        if threshold is None:
            threshold = DEFAULT_SCORE_THRESHOLD
        replace_auto_value(self.trainer.cfg, SCORE_THRESH_PREDICT, threshold)
        self.run_directory.write_config(self.trainer.cfg)

    def move_final_to_earlier(self) -> None:
        """Move model_final.pth to model_earlier.pth, so that an extended run is unfinished."""
        final_path = self.run_directory.final
        if final_path.exists():
            checkpoint = load_checkpoint(final_path)
            # A checkpoint of format version 1 has no "history".
            checkpoint.setdefault("history", serialize_split(self.split_assignment))
            write_checkpoint(self.run_directory.earlier, checkpoint)
            final_path.unlink()

    def _build_checkpoint(self, threshold: float | None) -> Checkpoint:
        metadata = build_checkpoint_metadata(self.trainer.cfg, self.split_assignment, threshold)
        return {"model": self.trainer.model.state_dict()} | metadata
