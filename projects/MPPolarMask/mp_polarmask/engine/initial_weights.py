"""Loads the initial weights of a new run, and adapts the input normalization to them."""

import logging
from copy import deepcopy
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.config import CfgNode
from torch import Tensor

from ..checkpoint.serialization import Checkpoint
from ..config.auto_values import is_auto_selected, replace_auto_value
from ..errors import UserError
from ..modeling import MPPolarMask
from ..modeling.backbone.pretrained import (
    convert_classifier_keys,
    get_pixel_statistics,
    load_pretrained_weights,
)
from ..structures.state_dict import (
    StateDict,
    find_unmatched_keys,
    format_layer_names,
    has_backbone_weights,
    select_required_keys,
)

_CAFFE2_SETTINGS = {
    "INPUT.FORMAT": "BGR",
    "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675],
    "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
}

logger = logging.getLogger(__name__)


def adapt_to_initial_weights(cfg: CfgNode, checkpoint: Checkpoint | None) -> None:
    """Replace the auto-selected input normalization with that of the backbone's weights."""
    model_cfg = cfg.MODEL
    if checkpoint and _is_caffe2(checkpoint):
        allows_bgr = cfg.INPUT.FORMAT == "BGR" or is_auto_selected(cfg, "INPUT.FORMAT")
        if model_cfg.RESNETS.NUM_GROUPS == 1 and allows_bgr:
            logger.info("Caffe2 weights: defaulting to BGR, unit PIXEL_STD and STRIDE_IN_1X1.")
            for key, value in _CAFFE2_SETTINGS.items():
                replace_auto_value(cfg, key, deepcopy(value))
    elif model_cfg.BACKBONE.NAME == "build_timm_fpn_backbone":
        statistics = get_pixel_statistics(model_cfg.BACKBONE.PRETRAINED) or []
        for key, values in zip(("MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"), statistics):
            replace_auto_value(cfg, key, values)


def load_initial_weights(model: Any, cfg: CfgNode, checkpoint: Checkpoint | None) -> None:
    """Load the tensors of `checkpoint` whose names and shapes match those of `model`.

    Args:
        model: a Detectron2 meta-architecture with a `backbone`.
        checkpoint: the content of MODEL.WEIGHTS. None loads MODEL.BACKBONE.PRETRAINED instead.

    Raises:
        UserError: if `checkpoint` does not contain the complete backbone.
    """
    if checkpoint is None:
        if isinstance(model, MPPolarMask):  # Its constructor has loaded the pretrained backbone.
            model.weight_validator.validate_for_training()
        elif cfg.MODEL.BACKBONE.PRETRAINED:
            load_pretrained_weights(model.backbone, cfg.MODEL.BACKBONE.PRETRAINED)
        return
    weights = checkpoint["model"]
    model_state = model.state_dict()
    if checkpoint.get("matching_heuristics"):
        weights = align_and_update_state_dicts(
            model_state, weights, c2_conversion=_is_caffe2(checkpoint)
        )
    elif not any(key.startswith("backbone.") for key in weights):  # an ImageNet classifier
        backbone_weights = convert_classifier_keys(weights, model.backbone)
        weights = {f"backbone.{key}": tensor for key, tensor in backbone_weights.items()}
    if not has_backbone_weights(weights, model_state):
        raise UserError(f"{cfg.MODEL.WEIGHTS} is for another backbone than this config's.")
    if old_class_names := checkpoint.get("class_names"):
        class_names = cfg.MODEL.MP_POLARMASK.CLASS_NAMES
        weights = weights | _remap_classifier(weights, model_state, old_class_names, class_names)
    missing_keys = find_unmatched_keys(weights, model_state)
    matched_weights = {key: weights[key] for key in model_state.keys() - missing_keys}
    model.load_state_dict(model_state | matched_weights)
    reset_layers = format_layer_names(select_required_keys(missing_keys)) or "none"
    logger.info("Starting from %s. Layers reset: %s.", cfg.MODEL.WEIGHTS, reset_layers)


def _remap_classifier(
    weights: StateDict, model_state: StateDict, old_class_names: list[str], class_names: list[str]
) -> dict[str, Tensor]:
    """Return the classifier tensors of `weights`, with one row for each of `class_names`.

    Rows are matched by class name. A new class keeps its initial row from `model_state`.
    """
    if old_class_names != class_names:
        added_names = sorted(set(class_names) - set(old_class_names))
        removed_names = sorted(set(old_class_names) - set(class_names))
        logger.info("Added classes: %s. Removed classes: %s.", added_names, removed_names)
    classifier_weights = {}
    for key, initial_rows in model_state.items():
        is_stored_classifier = key.startswith("head.classify.") and key in weights
        if is_stored_classifier and weights[key].shape[1:] == initial_rows.shape[1:]:
            old_rows = dict(zip(old_class_names, weights[key]))
            rows = [old_rows.get(name, row) for name, row in zip(class_names, initial_rows.cpu())]
            classifier_weights[key] = torch.stack(rows)
    return classifier_weights


def _is_caffe2(checkpoint: Checkpoint) -> bool:
    return checkpoint.get("__author__") == "Caffe2"
