"""Prevents inference and training on weights that are unintentionally random."""

from typing import Any

from torch import nn

from ..errors import UserError
from ..structures.state_dict import StateDict, describe_mismatch, has_backbone_weights
from .backbone.pretrained import load_pretrained_weights


class WeightValidator:
    """Records which weights a model has loaded, and raises an error if they are insufficient.

    Detectron2's checkpointer only warns about missing keys and mismatched shapes.
    """

    def __init__(self, model: nn.Module, pretrained: str, expects_checkpoint: bool) -> None:
        """Load the `pretrained` backbone weights into `model`, unless it `expects_checkpoint`."""
        self.inference_error: str | None = (
            "No weights were loaded. Set MODEL.WEIGHTS to a trained model."
        )
        self.training_error: str | None = None
        if expects_checkpoint:
            self.training_error = "MODEL.WEIGHTS was not loaded, or lacks this config's backbone."
        elif pretrained:
            try:
                load_pretrained_weights(model.backbone, pretrained)
            except UserError as error:  # A checkpoint, which needs no download, may still follow.
                self.training_error = str(error)
        model.register_load_state_dict_pre_hook(self._inspect_state_dict)

    def validate_for_inference(self) -> None:
        """Raise `UserError` unless the model was trained or has loaded a matching checkpoint."""
        if self.inference_error:
            raise UserError(self.inference_error)

    def validate_for_training(self) -> None:
        """Raise `UserError` if the backbone's weights are unusable; otherwise allow inference."""
        if self.training_error:
            raise UserError(self.training_error)
        self.inference_error = None

    def _inspect_state_dict(self, model: Any, state_dict: StateDict, prefix: str, *_: Any) -> None:
        weights = {
            key.removeprefix(prefix): tensor
            for key, tensor in state_dict.items()
            if key.startswith(prefix)
        }
        model_state = model.state_dict()
        self.inference_error = describe_mismatch(weights, model_state, "The checkpoint")
        if not has_backbone_weights(weights, model_state):
            return
        self.training_error = None
        is_caffe2 = _has_norm_statistics(model_state) and not _has_norm_statistics(weights)
        is_rgb = model.pixel_mean[0] > model.pixel_mean[2]  # Blue has the lowest ImageNet mean.
        if is_caffe2 and is_rgb:
            self.training_error = (
                "Caffe2 weights need BGR pixels. Call mp_polarmask.fit_config, and do not set "
                "INPUT.FORMAT or MODEL.PIXEL_MEAN to RGB values."
            )


def _has_norm_statistics(weights: StateDict) -> bool:
    return any("running_mean" in key for key in weights)
