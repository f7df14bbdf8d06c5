"""3x3 convolutions by Winograd's algorithm F(4x4, 3x3), for float32 training on a CPU.

It needs a quarter of the multiplications of oneDNN's direct convolution, at a relative error of
about 3e-6 (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .extension import native

_INPUT_TILE_SIZE = 6
_OUTPUT_TILE_SIZE = 4
_CHANNEL_MULTIPLE = 8
# 24 times the paper's G.
_KERNEL_MATRIX = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
# With fewer channels the transforms of the maps dominate, and with fewer tiles that of the weight.
_MIN_CHANNEL_COUNT = 32
_MIN_TILES_PER_CHANNEL = 0.5


def apply_winograd_conv(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.conv2d(features, weight, bias, padding=1)`, channels last.

    Args:
        features: float32 `(B, C, H, W)` on the CPU, where C is a multiple of 8.
        weight: `(output channels, C, 3, 3)`.
    """
    batch_size, channel_count, height, width = features.shape
    output_count = len(weight)
    kernels = F.pad(weight.permute(2, 3, 1, 0), (0, -output_count % _CHANNEL_MULTIPLE))
    matrix = weight.new_tensor(_KERNEL_MATRIX) / 24
    kernels = matrix.kron(matrix) @ kernels.reshape(9, -1)
    tiles = native.gather_tiles(features.permute(0, 2, 3, 1), _INPUT_TILE_SIZE)
    tiles = tiles.bmm(kernels.unflatten(1, (channel_count, -1)))
    shape = (batch_size, height, width, tiles.shape[2])
    output = native.scatter_tiles(tiles, _OUTPUT_TILE_SIZE, shape)[..., :output_count]
    return (output if bias is None else output + bias).permute(0, 3, 1, 2)


class WinogradMode(TorchFunctionMode):
    """In this context, `F.conv2d` uses `apply_winograd_conv` where that is faster."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and not (kwargs or {}).keys() & {"input", "weight"}:
            func = _select_conv
        return func(*args, **kwargs or {})


def _select_conv(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    has_plain_options = all(
        option in (1, (1, 1), [1, 1]) for option in (stride, padding, dilation, groups)
    )
    if has_plain_options and _is_winograd_faster(features, weight):
        return apply_winograd_conv(features, weight, bias)
    return F.conv2d(features, weight, bias, stride, padding, dilation, groups)


def _is_winograd_faster(features: Tensor, weight: Tensor) -> bool:
    is_cpu_float32 = features.is_cpu and features.dtype == torch.float32
    if not is_cpu_float32 or torch.is_autocast_enabled("cpu") or features.dim() != 4:
        return False
    batch_size, channel_count, *size = features.shape
    tile_count = batch_size * math.prod(math.ceil(edge / _OUTPUT_TILE_SIZE) for edge in size)
    return (
        weight.shape[2:] == (3, 3)
        and channel_count % _CHANNEL_MULTIPLE == 0
        and min(weight.shape[:2]) >= _MIN_CHANNEL_COUNT
        and tile_count >= _MIN_TILES_PER_CHANNEL * max(weight.shape[:2])
    )


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.input_shape = inputs[0].shape
    ctx.tile_size = inputs[1]


def _compute_gather_gradients(ctx: Any, grad_tiles: Tensor) -> tuple[Tensor | None, ...]:
    return native.scatter_tiles(grad_tiles, ctx.tile_size, ctx.input_shape), None


def _compute_scatter_gradients(ctx: Any, grad_maps: Tensor) -> tuple[Tensor | None, ...]:
    return native.gather_tiles(grad_maps, ctx.tile_size), None, None


torch.library.register_autograd(
    native.gather_tiles.default, _compute_gather_gradients, setup_context=_save_arguments
)
torch.library.register_autograd(
    native.scatter_tiles.default, _compute_scatter_gradients, setup_context=_save_arguments
)
