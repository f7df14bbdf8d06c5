"""Automatic config values.

A key that is `AUTO` is resolved before the model is built. The result is marked as auto-selected,
so that it can be reset and resolved again for other data or weights. Any other value is kept.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from detectron2.config import CfgNode

from ..errors import UserError
from .node import AUTO, PolarCfgNode, to_yaml_value

_MODEL = "MODEL.MP_POLARMASK"
# Dotted config keys.
SCORE_THRESH_PREDICT = f"{_MODEL}.SCORE_THRESH_PREDICT"
SCORE_THRESH_TEST = f"{_MODEL}.SCORE_THRESH_TEST"
TOPK_CANDIDATES = f"{_MODEL}.TOPK_CANDIDATES"
DETECTIONS_PER_IMAGE = "TEST.DETECTIONS_PER_IMAGE"
MASK_HEAD_ENABLED = f"{_MODEL}.CARVING.ENABLED"
ASSEMBLY = f"{_MODEL}.ASSEMBLY"
FLIP = "INPUT.RANDOM_FLIP"
QUARTER_TURNS = "INPUT.QUARTER_TURNS"
TRAIN_SIZES = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN")
TEST_SIZES = ("INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
CROP_ZOOM = "INPUT.CROP_ZOOM"
TOKEN_STRIDE = "MODEL.VIT.TOKEN_STRIDE"
BACKBONE = "MODEL.BACKBONE.NAME"
VIT_NAME = "MODEL.VIT.NAME"
LEARNING_RATES = ("SOLVER.BASE_LR", "SOLVER.BACKBONE_LR_FACTOR")
COARSE_LEVELS = "MODEL.FPN.COARSE_LEVELS"
WORKER_COUNT = "DATALOADER.NUM_WORKERS"
TRAINED_SCALE = (
    "INPUT.TRAINED_SIDES",
    "INPUT.TRAINED_ZOOM",
    "INPUT.TRAINED_OBJECT_SIDES",
    "INPUT.TRAINED_OBJECT_COUNT",
)
TRAINED_RANGE = "INPUT.TRAINED_RANGE"
NORMALIZATION = "INPUT.NORMALIZATION"

DEFAULT_SCORE_THRESHOLD = 0.4  # for weights whose validation selected none
DEFAULT_INPUT_SIZE = 512  # pixels

# The keys in which the fine-tuning configs differ, with their types.
BACKBONE_KEYS: dict[str, type] = {
    BACKBONE: str,
    VIT_NAME: str,
    **dict.fromkeys(LEARNING_RATES, float),
}
MASK_STRUCTURE_KEYS: dict[str, type] = {
    ASSEMBLY: str,
    f"{_MODEL}.ASSIGNER": str,
    f"{_MODEL}.IN_FEATURES": list,
    f"{_MODEL}.REFINER.STEPS": list,
}
MASK_KEYS: dict[str, type] = MASK_STRUCTURE_KEYS | {
    MASK_HEAD_ENABLED: bool,
    f"{_MODEL}.CARVING.DIMENSIONS": int,
    f"{_MODEL}.CARVING.LOSS_WEIGHT": float,
    f"{_MODEL}.NMS_THRESH": float,
    f"{_MODEL}.POSITIVES_PER_IMAGE": int,
    "INPUT.MOSAIC": float,
    "INPUT.SCALE_JITTER": tuple,
    "SOLVER.ITER_RANGE": tuple,
}
# Values that are equivalent to `AUTO`: users' files and programs, and stored runs, contain them.
_AUTO_ALIASES: dict[str, Any] = {
    **dict.fromkeys([SCORE_THRESH_PREDICT, CROP_ZOOM, QUARTER_TURNS, *LEARNING_RATES], -1.0),
    **dict.fromkeys(
        [TOPK_CANDIDATES, DETECTIONS_PER_IMAGE, *TEST_SIZES, TOKEN_STRIDE, COARSE_LEVELS], -1
    ),
    **dict.fromkeys(["SOLVER.WARMUP_ITERS", "TEST.EVAL_PERIOD", WORKER_COUNT], -1),
    **dict(zip(TRAIN_SIZES, [(), 0])),
    **dict(zip(TRAINED_SCALE, [(), 0.0, (), 0])),
    TRAINED_RANGE: (),
    BACKBONE: "",
    "SOLVER.MAX_ITER": 0,
}
# Every key that accepts `AUTO`, with the type of its other values.
AUTO_TYPES: dict[str, type] = {
    **{key: type(alias) for key, alias in _AUTO_ALIASES.items()},
    **BACKBONE_KEYS,
    **MASK_KEYS,
    FLIP: str,
    NORMALIZATION: str,
}
# What `AUTO` resolves to without training data. -1 is no limit; () and 0 are an unknown size.
_FALLBACK_VALUES: dict[str, Any] = {
    **{
        key: _AUTO_ALIASES[key]
        for key in (
            TOPK_CANDIDATES,
            DETECTIONS_PER_IMAGE,
            *TRAIN_SIZES,
            *TRAINED_SCALE,
            TRAINED_RANGE,
        )
    },
    SCORE_THRESH_PREDICT: DEFAULT_SCORE_THRESHOLD,
    NORMALIZATION: "percentile",
    TOKEN_STRIDE: 16,
    CROP_ZOOM: 0.0,
    QUARTER_TURNS: 0.0,
    WORKER_COUNT: 0,
}


def get_config_value(cfg: CfgNode, key: str) -> Any:
    """Return the value of the dotted `key`."""
    return attrgetter(key)(cfg)


def set_config_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Set the dotted `key` to `value`, which makes it user-set. The type is not checked."""
    section, _, name = key.rpartition(".")
    node = get_config_value(cfg, section) if section else cfg
    node[name] = value


def is_auto(cfg: CfgNode, key: str) -> bool:
    """Whether `key` still has to be resolved."""
    return to_yaml_value(get_config_value(cfg, key)) in (
        AUTO,
        to_yaml_value(_AUTO_ALIASES.get(key, AUTO)),
    )


def is_auto_selected(cfg: CfgNode, key: str) -> bool:
    """Whether the value of `key` was resolved from `AUTO`, and not written since."""
    return isinstance(cfg, PolarCfgNode) and cfg.is_auto_selected(key)


def is_user_set(cfg: CfgNode, key: str) -> bool:
    """Whether `key` is neither `AUTO` nor auto-selected."""
    return not (is_auto(cfg, key) or is_auto_selected(cfg, key))


def get_resolved_value(cfg: CfgNode, key: str, default: Any = None) -> Any:
    """Return the value of `key`, or `default` if it is `AUTO`."""
    return default if is_auto(cfg, key) else get_config_value(cfg, key)


def set_auto_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Resolve `key` to `value` if it is `AUTO`."""
    if is_auto(cfg, key):
        set_config_value(cfg, key, tuple(value) if AUTO_TYPES.get(key) is tuple else value)
        mark_auto_selected(cfg, key)


def replace_auto_value(cfg: CfgNode, key: str, value: Any) -> None:
    """Set `key` to `value` unless it is user-set."""
    reset_auto_values(cfg, key)
    set_auto_value(cfg, key, value)


def mark_auto_selected(cfg: CfgNode, *keys: str) -> None:
    """Mark the current values of `keys` as auto-selected."""
    PolarCfgNode.convert_in_place(cfg)
    cfg.mark_auto_selected((key, get_config_value(cfg, key)) for key in keys)


def reset_auto_values(cfg: CfgNode, *keys: str) -> None:
    """Set those of `keys` that are auto-selected back to `AUTO`."""
    for key in keys:
        if is_auto_selected(cfg, key):
            set_config_value(cfg, key, AUTO)


def set_fallback_values(cfg: CfgNode) -> None:
    """Resolve the `AUTO` keys that have a value without training data."""
    for key, value in _FALLBACK_VALUES.items():
        set_auto_value(cfg, key, value)


def set_auto_test_sizes(cfg: CfgNode, min_size: int, max_size: int) -> None:
    """Resolve `TEST_SIZES`. If only one is user-set, the other is raised so as not to limit it."""
    user_min_size, user_max_size = (get_resolved_value(cfg, key, 0) for key in TEST_SIZES)
    set_auto_value(cfg, "INPUT.MIN_SIZE_TEST", max(min_size, user_max_size))
    set_auto_value(cfg, "INPUT.MAX_SIZE_TEST", max(max_size, user_min_size))


def require_resolved(cfg: CfgNode, keys: Iterable[str]) -> None:
    """Raise `UserError` if any of `keys` is `AUTO`."""
    if auto_keys := [key for key in keys if is_auto(cfg, key)]:
        raise UserError(
            f'The config has "{AUTO}" for {", ".join(auto_keys)}. Call '
            "mp_polarmask.fit_config(cfg) first, use a run's config.yaml, or set these keys."
        )
