"""Downloads pretrained backbone weights from the Hugging Face hub, and maps their keys."""

import logging
from typing import Any

from detectron2.modeling import Backbone
from torch import Tensor

from ...errors import UserError
from ...structures.state_dict import StateDict, has_backbone_weights
from .resnet import convert_torchvision_key
from .timm_backbone import TimmBackbone
from .vit import VitBackbone

# Hub commits by model name. A pinned model keeps its weights when the hub's main branch changes,
# and is loaded from the cache without a request. It must include the bundled model's ViT.
REVISIONS = {
    "mobilenetv3_large_100.ra_in1k": "96f46a1c52932f27492dff66c72378eb99b443a7",
    "resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
# The hub's HTTP client passes its timeout to epoll, which overflows above 2**31 milliseconds.
_MAX_TIMEOUT_SECONDS = 2_000_000


def get_pixel_statistics(name: str) -> list[list[float]] | None:
    """Return the RGB mean and standard deviation, on a scale of 0 to 255, that a timm model's
    pretrained weights expect. Return None if timm has no weights with this name."""
    import timm

    name = name.removeprefix("timm/")
    if not timm.is_model_pretrained(name):
        return None
    pretrained_cfg: Any = timm.get_pretrained_cfg(name)
    return [
        [round(255 * value, 3) for value in values]
        for values in (pretrained_cfg.mean, pretrained_cfg.std)
    ]


def load_pretrained_weights(backbone: Backbone, name: str) -> None:
    """Load the pretrained weights of the timm model `name` into `backbone`.

    For a `VitBackbone`, `name` is the ResNet, and the ViT's weights are loaded as well.

    Raises:
        UserError: if the download fails or the weights do not match the backbone.
    """
    weights = convert_classifier_keys(download_state_dict(name, features_only=True), backbone)
    for prefix, module in backbone.named_modules():
        if isinstance(module, VitBackbone):
            vit_weights = download_state_dict(module.name, num_classes=0)
            weights |= {f"{prefix}.vit.{key}": value for key, value in vit_weights.items()}
    state_dict = backbone.state_dict()
    if not has_backbone_weights(weights, state_dict):
        raise UserError(f"MODEL.BACKBONE.PRETRAINED, {name}, does not match the config's backbone.")
    matched_weights = {key: weights[key] for key in state_dict.keys() & weights.keys()}
    backbone.load_state_dict(state_dict | matched_weights)


def download_state_dict(name: str, **arguments: Any) -> StateDict:
    """Return a timm model's pretrained state dict. `arguments` go to `timm.create_model`."""
    import timm
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    logging.getLogger("timm").setLevel(logging.ERROR)  # It warns about the unused classifier.
    model_name = name.removeprefix("timm/")
    if model_name in REVISIONS:
        arguments["pretrained_cfg_overlay"] = _get_pinned_source(model_name)
    try:
        model = timm.create_model(model_name, pretrained=True, **arguments)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot get {name} from the Hugging Face hub: {error}\n"
            "Without a connection, use one of these:\n"
            "- a copy of the hub's cache (HF_HOME);\n"
            "- --config-file finetune_R_18, with ResNet-18 in that cache or its model.safetensors "
            "as MODEL.WEIGHTS;\n"
            "- a checkpoint of this backbone as MODEL.WEIGHTS;\n"
            '- MODEL.BACKBONE.PRETRAINED "", which trains from random weights.'
        ) from error
    return model.state_dict()


def _get_pinned_source(model_name: str) -> dict[str, str]:
    """Return the entries of timm's pretrained config that select the revision in `REVISIONS`."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = f"timm/{model_name}", REVISIONS[model_name]
    # hf_hub_download contacts the hub to build its user agent, even for a cached file.
    path = try_to_load_from_cache(repository, "model.safetensors", revision=revision)
    return {"file": path} if isinstance(path, str) else {"hf_hub_id": f"{repository}@{revision}"}


def convert_classifier_keys(weights: StateDict, backbone: Backbone) -> dict[str, Tensor]:
    """Rename the keys of a timm or torchvision classifier's state dict to those of `backbone`."""
    bottom_up = getattr(backbone, "bottom_up", backbone)
    prefix = "" if bottom_up is backbone else "bottom_up."
    if isinstance(bottom_up, VitBackbone):
        prefix += "fine."
    if not isinstance(bottom_up, TimmBackbone):
        return {prefix + convert_torchvision_key(key): value for key, value in weights.items()}
    # timm's feature models flatten `stages.0` to `stages_0`.
    key_map = {key.replace("_", "."): f"{prefix}body.{key}" for key in bottom_up.body.state_dict()}
    return {key_map.get(key.replace("_", "."), key): value for key, value in weights.items()}
