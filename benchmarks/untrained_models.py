"""Models with ImageNet backbones and untrained heads, for timing.

Their score thresholds are 0, so TEST.DETECTIONS_PER_IMAGE sets the number of detections.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from model_configs import flatten_overrides

from mp_polarmask import get_config
from mp_polarmask.engine.initial_weights import load_initial_weights

TEST_SIZE_640_OVERRIDES = ["INPUT.MIN_SIZE_TEST", 640, "INPUT.MAX_SIZE_TEST", 640]
_ZERO_THRESHOLDS = {
    "MODEL.MP_POLARMASK.CANDIDATE_THRESH": 0,
    "MODEL.MP_POLARMASK.SCORE_THRESH_TEST": 0,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0,
}


def save_untrained_model(
    config_name: str, overrides: list[Any], directory: Path, log_ray_offset: float = 0
) -> CfgNode:
    """Write initial weights into `directory`, and return a config whose MODEL.WEIGHTS names them.

    Args:
        log_ray_offset: added to the logarithm of every predicted ray length.
    """
    cfg = get_config(config_name, [*flatten_overrides(_ZERO_THRESHOLDS), *overrides])
    torch.manual_seed(0)
    model = build_model(cfg)
    load_initial_weights(model, cfg, None)
    if log_ray_offset:
        model.head.regress.bias.data[1:] += log_ray_offset
    cfg.MODEL.WEIGHTS = tempfile.mkstemp(".pth", dir=directory)[1]
    torch.save(model.state_dict(), cfg.MODEL.WEIGHTS)
    return cfg
