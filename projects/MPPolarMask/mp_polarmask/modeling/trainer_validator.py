"""Reports config keys that a training loop, such as Detectron2's `DefaultTrainer`, does not apply.

That trainer builds its own optimizer and data loader, which ignore this project's keys. The model
is the only component that it shares with `train`, so the model runs these checks.
"""

import logging
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..config import TRAIN_DATASET_NAME
from ..errors import UserError

# The values of this project's keys that describe Detectron2's optimizer and mapper.
_DETECTRON2_SOLVER_VALUES = {
    "OPTIMIZER": "sgd",
    "BACKBONE_LR_FACTOR": 1,
    "MAX_GRADIENT_NORM": 0,
    "REFERENCE_BATCH": 0,
    "FULL_RATE_ITER": 0,
}
_DETECTRON2_INPUT_VALUES = {
    "SCALE_JITTER": (1, 1),
    "FIXED_SIZE": (),
    "COLOR_JITTER": 0,
    "MOSAIC": 0,
    "COPY_PASTE": 0,
    "QUARTER_TURNS": 0,
    "PIXEL_RANGE": (),
    "CROP_ZOOM": 0,
}

logger = logging.getLogger(__name__)


class TrainerValidator:
    """Validates the classes of every training batch, and the training setup at the first one."""

    def __init__(self, cfg: CfgNode) -> None:
        model_cfg = cfg.MODEL
        self.num_classes = model_cfg.MP_POLARMASK.NUM_CLASSES
        self.unapplied_solver_keys = _find_changed_keys(cfg, "SOLVER", _DETECTRON2_SOLVER_VALUES)
        self.input_keys = _find_changed_keys(cfg, "INPUT", _DETECTRON2_INPUT_VALUES)
        has_unresolved_weights = model_cfg.INITIAL_WEIGHTS and not model_cfg.WEIGHTS
        has_unregistered_data = (
            cfg.DATASETS.TRAIN_JSON and TRAIN_DATASET_NAME not in cfg.DATASETS.TRAIN
        )
        self.needs_fit_config = bool(has_unresolved_weights or has_unregistered_data)
        has_weights = model_cfg.WEIGHTS or model_cfg.BACKBONE.PRETRAINED
        self.freezes_random_weights = model_cfg.BACKBONE.FREEZE_AT > 0 and not has_weights
        self.is_setup_validated = False

    def validate_batch(self, gt_classes: Tensor, is_polar_mapper: bool) -> None:
        """
        Args:
            gt_classes: the classes of the batch's instances.
            is_polar_mapper: whether `PolarDatasetMapper` produced the batch.
        """
        if (gt_classes >= self.num_classes).any():
            raise UserError(
                f"The data has class {int(gt_classes.max())}, but MODEL.MP_POLARMASK.NUM_CLASSES "
                f"is {self.num_classes}."
            )
        if not self.is_setup_validated:
            self._validate_setup(is_polar_mapper)
            self.is_setup_validated = True

    def _validate_setup(self, is_polar_mapper: bool) -> None:
        if self.needs_fit_config:
            raise UserError(
                "DATASETS.TRAIN_JSON and MODEL.INITIAL_WEIGHTS take effect only through "
                "mp_polarmask.fit_config(cfg). Call it before building the model."
            )
        if self.freezes_random_weights:
            logger.warning("MODEL.BACKBONE.FREEZE_AT freezes layers that have random weights.")
        if self.input_keys and not is_polar_mapper:
            keys = ", ".join(self.input_keys)
            logger.warning("This mapper does not apply %s. PolarDatasetMapper does.", keys)
        if self.unapplied_solver_keys:
            logger.warning(
                "Detectron2's optimizer ignores %s. To apply them, set build_optimizer = "
                "staticmethod(mp_polarmask.build_optimizer) in your trainer class.",
                ", ".join(self.unapplied_solver_keys),
            )


def mark_solver_keys_applied(model: nn.Module) -> None:
    """Disable the SOLVER warning for `model`, which may be wrapped or of another architecture."""
    for module in model.modules():
        if validator := getattr(module, "trainer_validator", None):
            validator.unapplied_solver_keys = []


def _find_changed_keys(cfg: CfgNode, section: str, values: dict[str, Any]) -> list[str]:
    return [f"{section}.{key}" for key, value in values.items() if cfg[section][key] != value]
