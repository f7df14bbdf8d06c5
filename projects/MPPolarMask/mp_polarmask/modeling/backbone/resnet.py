"""Detectron2's ResNet with the same state dict, fused frozen norms, and trainable on any device."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d, ModulatedDeformConv, ShapeSpec
from detectron2.modeling import ResNet, build_resnet_backbone
from torch import Tensor, nn
from torchvision.ops import deform_conv2d


class FusedNormConv2d(nn.Module):
    """A convolution with a frozen batch norm, which it applies to the weight because that is much
    smaller than the output."""

    def __init__(self, original: Conv2d) -> None:
        super().__init__()
        self.weight = original.weight
        self.norm = original.norm
        names = ("stride", "padding", "dilation", "groups")
        self.conv_options = {name: getattr(original, name) for name in names}

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(
            features, *fuse_norm_into_weights(self.weight, None, self.norm), **self.conv_options
        )


def fuse_norm_into_weights(weight: Tensor, bias: Tensor | None, norm: Any) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a convolution that is equivalent to the given one followed by
    the batch norm `norm` in evaluation mode."""
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    shift = -norm.running_mean if bias is None else bias - norm.running_mean
    return weight * scale[:, None, None, None], norm.bias + shift * scale


class PortableDeformConv(nn.Module):
    """Detectron2's deformable convolution on torchvision's kernel, which has a CPU backward."""

    def __init__(self, original: DeformConv | ModulatedDeformConv) -> None:
        super().__init__()
        self.weight = original.weight
        self.norm = original.norm
        names = ("stride", "padding", "dilation")
        self.conv_options = {name: getattr(original, name) for name in names}

    def forward(self, features: Tensor, offsets: Tensor, mask: Tensor | None = None) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            mask = None if mask is None else mask.float()
            weight = self.weight.float()
            output = deform_conv2d(
                features.float(), offsets.float(), weight, mask=mask, **self.conv_options
            )
        return self.norm(output.to(features.dtype))


def build_resnet(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    """Build Detectron2's ResNet, with its convolutions replaced by this module's."""
    resnet = build_resnet_backbone(cfg, input_shape)
    for name, module in list(resnet.named_modules()):
        if isinstance(module, (DeformConv, ModulatedDeformConv)):
            resnet.set_submodule(name, PortableDeformConv(module))
        elif isinstance(module, Conv2d) and isinstance(module.norm, FrozenBatchNorm2d):
            resnet.set_submodule(name, FusedNormConv2d(module))
    return resnet


def convert_torchvision_key(key: str) -> str:
    """Convert a state dict key of a torchvision or timm ResNet to Detectron2's."""
    key = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", key)
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    return f"stem.{key}" if key.startswith("conv1") else key
