"""Rejects the Detectron2 keys that MP-PolarMask does not implement, so that none is ignored."""

from detectron2.config import CfgNode

from ..errors import UserError
from .auto_values import get_config_value

# The only supported value of each key, by the component that requires it.
REQUIRED_VALUES: dict[str, dict[str, int]] = {
    "model": {
        "MODEL.KEYPOINT_ON": False,
        "MODEL.LOAD_PROPOSALS": False,
        "TEST.AUG.ENABLED": False,
        "VIS_PERIOD": 0,
    },
    "trainer": {"MODEL.MASK_ON": True, "TEST.PRECISE_BN.ENABLED": False},
}
# Keys that tutorials set in MODEL.ROI_HEADS, with their default there and in MODEL.MP_POLARMASK.
RCNN_DEFAULTS = {"NUM_CLASSES": 80, "SCORE_THRESH_TEST": 0.05}


def reject_rcnn_keys(cfg: CfgNode) -> None:
    """Raise `UserError` if a key is set in MODEL.ROI_HEADS instead of MODEL.MP_POLARMASK."""
    for key, default in RCNN_DEFAULTS.items():
        if cfg.MODEL.ROI_HEADS[key] != default and cfg.MODEL.MP_POLARMASK[key] == default:
            raise UserError(
                f"MODEL.ROI_HEADS.{key} applies only to R-CNN. Set MODEL.MP_POLARMASK.{key}."
            )


def reject_unsupported_keys(cfg: CfgNode, component: str) -> None:
    """Raise `UserError` if `cfg` has a value that `component`, "model" or "trainer", ignores."""
    for key, required_value in REQUIRED_VALUES[component].items():
        if (value := get_config_value(cfg, key)) != required_value:
            raise UserError(
                f"MP-PolarMask's {component} supports only {key} {required_value}, not {value}."
            )
