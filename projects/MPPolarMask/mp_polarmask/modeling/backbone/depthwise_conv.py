"""Faster CPU training of depthwise convolutions that are strided or larger than 3x3.

oneDNN computes their gradients up to 30 times more slowly than necessary. For the weight gradient
of a 5x5 kernel, for example, it pads each channel to 16.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def patch_depthwise_convs(model: nn.Module) -> None:
    """Replace `forward` on each affected convolution of `model`. Its state dict is unchanged."""
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and _has_slow_backward(conv):
            conv.forward = partial(_run_depthwise_conv, conv)  # type: ignore[method-assign]


def _has_slow_backward(conv: nn.Conv2d) -> bool:
    return 1 < conv.groups == conv.in_channels and (_has_large_kernel(conv) or _is_strided(conv))


def _has_large_kernel(conv: nn.Conv2d) -> bool:
    return max(conv.kernel_size) > 3


def _is_strided(conv: nn.Conv2d) -> bool:
    return max(conv.stride) > 1


def _supports_custom_backward(conv: nn.Conv2d) -> bool:
    return (
        type(conv) is nn.Conv2d
        and conv.out_channels == conv.groups
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def _run_depthwise_conv(conv: nn.Conv2d, features: Tensor) -> Tensor:
    """In CPU training, use `_LargeKernelConv` for a large kernel that it supports, and float32 for
    a strided convolution or any other kernel. The output has the dtype of `features`."""
    if not (conv.training and features.is_cpu and features.requires_grad):
        return type(conv).forward(conv, features)
    with torch.autocast("cpu", enabled=False):
        if not (_supports_custom_backward(conv) and _has_large_kernel(conv)):
            return type(conv).forward(conv, features.float()).to(features.dtype)
        inputs = features.float() if _is_strided(conv) else features
        conv_options = conv.stride, conv.padding, conv.dilation, conv.groups
        output = _LargeKernelConv.apply(inputs, conv.weight.to(inputs.dtype), conv_options)
        if conv.bias is not None:
            output = output + conv.bias[:, None, None]
        return output.to(features.dtype)


class _LargeKernelConv(torch.autograd.Function):
    """A depthwise convolution whose weight gradient is computed by a forward convolution, of each
    input channel with its output gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, conv_options: Any) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.conv_options = conv_options
        return F.conv2d(features, weight, None, *conv_options)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        features, weight = ctx.saved_tensors
        stride, padding, dilation, groups = ctx.conv_options
        grad_features, _, _ = torch.ops.aten.convolution_backward(
            grad_output,
            features,
            weight,
            bias_sizes=None,
            stride=stride,
            padding=padding,
            dilation=dilation,
            transposed=False,
            output_padding=(0, 0),
            groups=groups,
            output_mask=(True, False, False),
        )
        # (1, B * C, H, W), channels last
        channels = features.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
        kernels = grad_output.flatten(0, 1)[:, None]
        # Stride and dilation exchange their roles in the weight gradient.
        grad_weights = F.conv2d(
            channels,
            kernels,
            stride=dilation,
            padding=padding,
            dilation=stride,
            groups=len(kernels),
        )
        grad_weights = grad_weights[..., : weight.shape[2], : weight.shape[3]]
        return grad_features, grad_weights.reshape(-1, *weight.shape).sum(0), None
