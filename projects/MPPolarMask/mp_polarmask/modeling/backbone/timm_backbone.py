"""Wraps a timm model as a Detectron2 backbone."""

from collections.abc import Mapping
from typing import Any, cast

from detectron2.config import CfgNode, configurable
from detectron2.modeling import Backbone
from torch import Tensor, nn

from ...errors import UserError
from .depthwise_conv import patch_depthwise_convs

STAGE_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class TimmBackbone(Backbone):
    """Any timm model with feature maps at strides 4 to 32, which it outputs as "res2" to "res5".

    Args:
        name: the timm model's name, with or without the prefix "timm/".
        arguments: keyword arguments for `timm.create_model`.
        freeze_at: 0 freezes no stage, 1 the stem, 2 also res2, and so on.
        freeze_norm: whether to freeze every batch norm, including its running statistics.
    """

    @configurable
    def __init__(
        self,
        *,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        freeze_at: int = 0,
        freeze_norm: bool = True,
    ) -> None:
        import timm  # Its import takes a second, and other backbones do not need it.

        super().__init__()
        name = name.removeprefix("timm/")
        if not timm.is_model(name):
            raise UserError(f"timm has no model {name!r}. See timm.list_models().")
        self.body = cast(Any, timm.create_model(name, features_only=True, **arguments or {}))
        strides = self.body.feature_info.reduction()
        index_by_stride = {stride: index for index, stride in enumerate(strides)}
        if not set(STAGE_STRIDES.values()) <= set(strides):
            raise UserError(
                f"{name} has strides {list(index_by_stride)}, but the FPN needs 4, 8, 16 and 32."
            )
        if self.body.pretrained_cfg.get("fixed_input_size") and not arguments:
            raise UserError(
                f"{name} has a fixed input size. If it supports other sizes, set the arguments "
                "that enable them in MODEL.TIMM.ARGS: see docs/configs.md."
            )
        channels = self.body.feature_info.channels()
        self._output_indices = {
            stage: index_by_stride[stride] for stage, stride in STAGE_STRIDES.items()
        }
        self._out_features = list(STAGE_STRIDES)
        self._out_feature_strides = STAGE_STRIDES
        self._out_feature_channels = {
            stage: channels[index] for stage, index in self._output_indices.items()
        }

        # A stem that is not among the model's outputs is frozen together with res2.
        output_index = index_by_stride.get(2 ** min(freeze_at, 5), self._output_indices["res2"])
        frozen_layers = self._list_layers_through(output_index) if freeze_at > 0 else []
        layers = self.body.modules() if freeze_norm else frozen_layers
        self._frozen_norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm2d)]
        for layer in frozen_layers + self._frozen_norms:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        patch_depthwise_convs(self.body)
        self.train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "name": cfg.MODEL.TIMM.NAME or cfg.MODEL.BACKBONE.PRETRAINED,
            "arguments": cfg.MODEL.TIMM.ARGS,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "freeze_norm": cfg.MODEL.TIMM.FREEZE_NORM,
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.body(images)
        if getattr(self.body, "output_fmt", None) == "NHWC":
            outputs = [output.permute(0, 3, 1, 2) for output in outputs]
        return {stage: outputs[index] for stage, index in self._output_indices.items()}

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        for norm in self._frozen_norms:
            norm.eval()
        return self

    def _list_layers_through(self, output_index: int) -> list[nn.Module]:
        """Return all layers up to and including the module that computes an output. timm registers
        its layers in execution order."""
        names = [name.replace("_", ".") + "." for name, _ in self.body.named_modules()]
        prefix = self.body.feature_info.module_name()[output_index].replace("_", ".") + "."
        layer_indices = [index for index, name in enumerate(names) if name.startswith(prefix)]
        if not layer_indices:
            raise UserError(
                "This backbone's stages are not submodules, so they cannot be frozen. Set "
                "MODEL.BACKBONE.FREEZE_AT to 0."
            )
        return list(self.body.modules())[: layer_indices[-1] + 1]
