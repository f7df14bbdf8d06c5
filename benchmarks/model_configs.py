"""The models that the benchmarks compare, as overrides of a config with the `plus` preset."""

from collections.abc import Mapping
from itertools import chain
from operator import attrgetter
from typing import Any

from mp_polarmask import get_config

# The keys under MODEL.MP_POLARMASK in which the presets differ.
_PRESET_KEYS = (
    "ASSEMBLY",
    "ASSIGNER",
    "QUALITY",
    "POSITIVES_PER_IMAGE",
    "AUX_RAYS",
    "LOSS",
    "REFINER",
    "NMS_BOXES",
    "HEAD.NUM_CONVS",
)


def flatten_overrides(settings: Mapping[str, Any]) -> list[Any]:
    """Return `settings` as the list [key, value, ...] that `get_config` takes."""
    return list(chain.from_iterable(settings.items()))


def _get_preset_overrides(config_name: str) -> list[Any]:
    model_cfg = get_config(config_name).MODEL.MP_POLARMASK
    return flatten_overrides(
        {f"MODEL.MP_POLARMASK.{key}": attrgetter(key)(model_cfg) for key in _PRESET_KEYS}
    )


# Detectron2's Base-RCNN-FPN.yaml with masks.
MASK_RCNN_OVERRIDES = flatten_overrides(
    {
        "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
        "MODEL.FPN.OUT_CHANNELS": 256,
        "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
        "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
        "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 2000,
        "MODEL.RPN.PRE_NMS_TOPK_TEST": 1000,
        "MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 1000,
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
        "MODEL.ROI_MASK_HEAD.NUM_CONV": 4,
    }
)
# Mask R-CNN trains with AdamW, at a lower learning rate.
_MASK_RCNN_SOLVER_OVERRIDES = flatten_overrides(
    {"SOLVER.OPTIMIZER": "adamw", "SOLVER.BASE_LR": 4e-4, "SOLVER.BACKBONE_LR_FACTOR": 0.25}
)

# The models that replace the config instead of overriding it.
MODEL_CONFIG_NAMES = {
    "dino": "finetune_dino",
    "semiconv": "finetune_R_18_semiconv",
    "mobile": "finetune_mobile",
}
MODEL_OVERRIDES: dict[str, list[Any]] = {
    "polarmask": _get_preset_overrides("polarmask_R_50_FPN_1x"),
    "literal": _get_preset_overrides("mp_polarmask_literal_R_50_FPN_1x"),
    "mp": _get_preset_overrides("mp_polarmask_R_50_FPN_1x"),
    "plus": [],
    **{name: [] for name in MODEL_CONFIG_NAMES},
    "yolo": [],  # Reads only the datasets, the input size and the schedule from the config.
    "mask_rcnn": [*MASK_RCNN_OVERRIDES, *_MASK_RCNN_SOLVER_OVERRIDES],
}
