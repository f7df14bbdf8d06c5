"""Resolves the model's `AUTO` keys to the values of one of the fine-tuning configs."""

from collections.abc import Iterable

from detectron2.config import CfgNode

from .auto_values import (
    ASSEMBLY,
    BACKBONE,
    BACKBONE_KEYS,
    MASK_HEAD_ENABLED,
    MASK_KEYS,
    MASK_STRUCTURE_KEYS,
    VIT_NAME,
    get_config_value,
    get_resolved_value,
    is_auto,
    set_auto_value,
    set_config_value,
)
from .loading import read_config
from .node import AUTO

DEFAULT_CONFIG_NAME = "finetune"  # has `AUTO` for every key in which the following three differ
RESNET_CONFIG_NAME = "finetune_R_18"
DINO_CONFIG_NAME = "finetune_dino"
MASK_HEAD_CONFIG_NAME = "finetune_R_18_semiconv"


def has_vit_weights(weight_names: Iterable[str]) -> bool:
    """Whether the keys of a state dict include those of a ViT backbone."""
    return any(".vit." in name for name in weight_names)


def has_envelope_weights(weight_names: Iterable[str]) -> bool:
    """Whether the keys of a state dict are those of a model with ASSEMBLY "envelope"."""
    return "mask_head.seed_controller.weight" in weight_names


def resolve_mask_keys(cfg: CfgNode, prefers_mask_head: bool) -> None:
    """Resolve `MASK_KEYS`. `prefers_mask_head` decides only if the user-set keys allow both."""
    if not any(is_auto(cfg, key) for key in MASK_KEYS):
        return
    mask_head_cfg = read_config(MASK_HEAD_CONFIG_NAME)
    allows_mask_head = all(
        is_auto(cfg, key) or get_config_value(cfg, key) == get_config_value(mask_head_cfg, key)
        for key in MASK_STRUCTURE_KEYS
    )
    uses_mask_head = get_config_value(cfg, ASSEMBLY) == "envelope" or (
        allows_mask_head and get_resolved_value(cfg, MASK_HEAD_ENABLED, prefers_mask_head)
    )
    source_cfg = mask_head_cfg if uses_mask_head else read_config(RESNET_CONFIG_NAME)
    _copy_auto_values(cfg, source_cfg, MASK_KEYS)


def resolve_backbone_keys(cfg: CfgNode, prefers_vit: bool) -> None:
    """Resolve `BACKBONE_KEYS`. `prefers_vit` decides only if MODEL.BACKBONE.NAME is `AUTO`."""
    if not any(is_auto(cfg, key) for key in BACKBONE_KEYS):
        return
    vit_cfg = read_config(DINO_CONFIG_NAME)
    if is_auto(cfg, BACKBONE):
        uses_vit = prefers_vit
    else:
        uses_vit = get_config_value(cfg, BACKBONE) == get_config_value(vit_cfg, BACKBONE)
    if uses_vit and not get_config_value(cfg, VIT_NAME):
        set_config_value(cfg, VIT_NAME, AUTO)
    _copy_auto_values(cfg, vit_cfg if uses_vit else read_config(RESNET_CONFIG_NAME), BACKBONE_KEYS)


def _copy_auto_values(cfg: CfgNode, source_cfg: CfgNode, keys: Iterable[str]) -> None:
    for key in keys:
        set_auto_value(cfg, key, get_config_value(source_cfg, key))
