"""Format version 3's migration of `state_dict` keys.

It is in `modeling`, apart from the other migrations, because Detectron2's checkpointer passes
stored weights straight to the model. It applies by key, regardless of the stored format version.
Optimizer state needs no migration: it refers to parameters by their order, which is unchanged.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# From the old path of a module or parameter, without list indices, to its new attribute name.
_RENAMED_ATTRIBUTES = {
    "carver": "mask_head",
    "carver.context": "context_conv",
    "carver.embed": "embedding_convs",
    "carver.scale": "prior_scale",
    "carver.steer": "seed_controller",
    "carver.detail": "high_resolution_branch",
    "carver.detail.correct": "residual_conv",
    "carver.detail.guide": "guidance_conv",
    "carver.detail.look": "pixel_conv",
    "carver.detail.mix": "fusion_conv",
    "fine_map.from_fine": "backbone_lateral",
    "fine_map.from_level": "pyramid_lateral",
    "fine_map.mix": "fusion_conv",
    "refiner.judge": "iou_head",
    "refiner.rounds.around": "circular_convs",
    "refiner.rounds.correct": "delta_predictor",
    "refiner.rounds.from_geometry": "geometry_projection",
    "refiner.rounds.from_instance": "instance_projection",
    "refiner.rounds.from_probes": "sample_projection",
}


def migrate_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` with current keys. Current and unknown keys are unchanged."""
    return {_migrate_key(key): tensor for key, tensor in state_dict.items()}


def migrate_keys_before_load(
    model: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Rename old keys in place. This is a pre-hook of `load_state_dict`, which passes it a copy.

    Detectron2's checkpointer skips tensors of the wrong shape, but recognizes them only by current
    keys. An old key of the wrong shape is therefore not renamed, and is reported as unexpected.
    """
    model_state = model.state_dict(prefix=prefix)
    for key in [key for key in state_dict if key.startswith(prefix)]:
        new_key = prefix + _migrate_key(key.removeprefix(prefix))
        is_renamed = new_key != key and new_key in model_state
        if is_renamed and state_dict[key].shape == model_state[new_key].shape:
            state_dict[new_key] = state_dict.pop(key)


def _migrate_key(key: str) -> str:
    old_path, new_names = [], []
    for name in key.split("."):
        if name.isdigit():
            new_names.append(name)
        else:
            old_path.append(name)
            new_names.append(_RENAMED_ATTRIBUTES.get(".".join(old_path), name))
    return ".".join(new_names)
