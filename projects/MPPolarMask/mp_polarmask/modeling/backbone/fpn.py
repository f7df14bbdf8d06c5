"""The feature pyramid, and the registered builders of all backbones."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from ...config import get_option
from .balanced_pyramid import BalancedPyramid
from .resnet import build_resnet
from .timm_backbone import TimmBackbone
from .vit import VitBackbone

_DEFAULT_COARSE_LEVELS = 2  # P6 and P7, as in RetinaNet


class CoarseLevels(nn.Module):
    """The FPN's top block: `num_levels` levels from P6 up, by strided convolutions on P5."""

    in_feature = "p5"

    def __init__(self, channels: int, num_levels: int) -> None:
        super().__init__()
        self.num_levels = num_levels
        self.convs = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, 2, 1) for _ in range(num_levels)
        )
        for conv in self.convs:
            c2_xavier_fill(conv)

    def forward(self, p5: Tensor) -> list[Tensor]:
        levels: list[Tensor] = []
        for conv in self.convs:
            source = levels[-1].relu() if levels else p5
            # On a CPU, a strided bfloat16 convolution computes a wrong weight gradient if its input
            # has a height or width of 1.
            if self.training and source.is_cpu and min(source.shape[2:]) == 1:
                with torch.autocast("cpu", enabled=False):
                    levels.append(conv(source.float()).to(source.dtype))
            else:
                levels.append(conv(source))
        return levels


class PolarFPN(FPN):
    """Detectron2's FPN, but it also outputs its bottom-up features, for the stride-4 feature map.

    Args:
        bottom_up: the backbone.
        in_features: names of its stages that get a pyramid level, from fine to coarse.
        out_channels: the channel count of every pyramid level.
        coarse_levels: the number of levels above P5.
        norm: the normalization of the convolutions, as for Detectron2's `get_norm`.
        fuse_type: "sum" or "avg", how the top-down and lateral features are combined.
        balanced: whether to apply a `BalancedPyramid` to the levels.
    """

    @configurable
    def __init__(
        self,
        *,
        bottom_up: Backbone,
        in_features: Sequence[str],
        out_channels: int,
        coarse_levels: int = _DEFAULT_COARSE_LEVELS,
        norm: str = "",
        fuse_type: str = "sum",
        balanced: bool = False,
    ) -> None:
        is_averaged = get_option("MODEL.FPN.FUSE_TYPE", fuse_type, {"sum": False, "avg": True})
        top_block = CoarseLevels(out_channels, coarse_levels)
        super().__init__(bottom_up, list(in_features), out_channels, norm, top_block, fuse_type)
        self._is_averaged = is_averaged
        self._has_coarse_outputs = True
        self.balance = BalancedPyramid(out_channels) if balanced else nn.Identity()

    @classmethod
    def from_config(cls, cfg: CfgNode, bottom_up: Backbone) -> dict[str, Any]:
        fpn_cfg = cfg.MODEL.FPN
        coarse_levels = fpn_cfg.COARSE_LEVELS
        return {
            "bottom_up": bottom_up,
            "in_features": fpn_cfg.IN_FEATURES,
            "out_channels": fpn_cfg.OUT_CHANNELS,
            "coarse_levels": _DEFAULT_COARSE_LEVELS if coarse_levels < 0 else coarse_levels,
            "norm": fpn_cfg.NORM,
            "fuse_type": fpn_cfg.FUSE_TYPE,
            "balanced": fpn_cfg.BALANCED,
        }

    def disable_coarse_outputs(self) -> None:
        """Compute only the finest level, unless the top block or the BFP needs the others.

        The unused output convolutions are frozen, because DDP would wait for their gradients.
        """
        if not self.top_block.num_levels and isinstance(self.balance, nn.Identity):
            self._has_coarse_outputs = False
            for conv in self.output_convs[:-1]:
                conv.requires_grad_(False)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.bottom_up(images)
        levels: list[Tensor] = []
        merged = None
        for name, lateral_conv, output_conv in zip(
            self.in_features[::-1], self.lateral_convs, self.output_convs
        ):
            top_down = merged
            merged = lateral_conv(stages[name])
            if top_down is not None:
                merged = merged + F.interpolate(top_down, scale_factor=2.0)
                merged = merged / 2 if self._is_averaged else merged
            if self._has_coarse_outputs or name == self.in_features[0]:
                levels.insert(0, output_conv(merged))
        levels = self.balance(levels + self.top_block(levels[-1]))
        return stages | dict(zip(self._out_features, levels))

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.bottom_up.output_shape() | super().output_shape()


@BACKBONE_REGISTRY.register()
def build_polar_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return PolarFPN(cfg, build_resnet(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return PolarFPN(cfg, TimmBackbone(cfg))


@BACKBONE_REGISTRY.register()
def build_vit_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return PolarFPN(cfg, VitBackbone(cfg, input_shape))
