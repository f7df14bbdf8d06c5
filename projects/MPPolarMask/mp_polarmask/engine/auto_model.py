"""Selects the mask representation and the backbone, from the config, the data and the weights."""

import logging

from detectron2.config import CfgNode

from ..checkpoint.serialization import Checkpoint
from ..config import read_config
from ..config.auto_values import (
    ASSEMBLY,
    BACKBONE,
    MASK_HEAD_ENABLED,
    VIT_NAME,
    get_resolved_value,
    is_auto,
    is_user_set,
)
from ..config.finetuning import (
    DINO_CONFIG_NAME,
    MASK_HEAD_CONFIG_NAME,
    RESNET_CONFIG_NAME,
    has_envelope_weights,
    has_vit_weights,
    resolve_backbone_keys,
    resolve_mask_keys,
)
from ..evaluation.iou_upper_bound import ShapeSummary

logger = logging.getLogger(__name__)


def select_mask_representation(
    cfg: CfgNode, shape_summary: ShapeSummary, checkpoint: Checkpoint | None
) -> None:
    """Select polar contours or the embedding mask head. The input sizes depend on the result."""
    needs_mask_head = shape_summary.needs_mask_head and not is_user_set(cfg, MASK_HEAD_ENABLED)
    was_auto = is_auto(cfg, ASSEMBLY)
    weight_names = checkpoint["model"] if checkpoint else ()
    resolve_mask_keys(cfg, needs_mask_head or has_envelope_weights(weight_names))
    model_cfg = cfg.MODEL.MP_POLARMASK
    if was_auto and model_cfg.ASSEMBLY == "envelope":
        reason = f"{shape_summary} " if needs_mask_head else ""
        logger.info(
            "%sUsing the embedding mask head. Set %s to False for polar contours.",
            reason,
            MASK_HEAD_ENABLED,
        )
    elif needs_mask_head and not model_cfg.CARVING.ENABLED:
        logger.warning(
            "%s The config %s has a mask head for such shapes.",
            shape_summary,
            MASK_HEAD_CONFIG_NAME,
        )


def select_backbone(cfg: CfgNode, checkpoint: Checkpoint | None) -> None:
    """Select the backbone and its learning rates. INPUT.CROP_ZOOM must be resolved."""
    config_name = RESNET_CONFIG_NAME
    if is_auto(cfg, BACKBONE):
        config_name, reason = _select_base_config(cfg, checkpoint)
        logger.info(
            "Using the config %s, because %s. Use --config-file to override.", config_name, reason
        )
    resolve_backbone_keys(cfg, prefers_vit=config_name == DINO_CONFIG_NAME)


def _select_base_config(cfg: CfgNode, checkpoint: Checkpoint | None) -> tuple[str, str]:
    """Return the name of a fine-tuning config, and the reason for the log."""
    if get_resolved_value(cfg, VIT_NAME):
        return DINO_CONFIG_NAME, f"{VIT_NAME} is set"
    if checkpoint:
        config_name = (
            DINO_CONFIG_NAME if has_vit_weights(checkpoint["model"]) else RESNET_CONFIG_NAME
        )
        return config_name, "MODEL.WEIGHTS has its backbone"
    base_cfg = read_config(RESNET_CONFIG_NAME).MODEL
    has_base_weights = all(
        cfg.MODEL.BACKBONE[key] == base_cfg.BACKBONE[key] for key in ("PRETRAINED", "FREEZE_AT")
    )
    resnet_cfg = cfg.MODEL.RESNETS
    if not has_base_weights or resnet_cfg != base_cfg.RESNETS:
        return RESNET_CONFIG_NAME, "keys of MODEL.BACKBONE or MODEL.RESNETS are set"
    if cfg.MODEL.MP_POLARMASK.CARVING.ENABLED:
        return MASK_HEAD_CONFIG_NAME, "the embedding mask head is enabled"
    if cfg.INPUT.CROP_ZOOM:
        return RESNET_CONFIG_NAME, "DINOv2 is no more accurate on crops of small objects"
    return DINO_CONFIG_NAME, "DINOv2 is more accurate on objects of this size"
