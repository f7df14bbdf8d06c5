"""Bilinear sampling of feature maps at points."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .extension import native


def sample_points(
    features: Tensor, batch_indices: Tensor, points: Tensor, dtype: torch.dtype
) -> Tensor:
    """Sample feature maps bilinearly, with border padding.

    Args:
        features: float32 `(B, C, H, W)`.
        batch_indices: `(M,)`, the image of each row of points.
        points: `(2, M, K)`, x and y in feature map pixels, where the first pixel's center is 0.5.
            They get no gradient.
        dtype: of the result.

    Returns:
        The features at the points, `(M, K, C)`.
    """
    features = features.permute(0, 2, 3, 1)
    points = points.detach()
    if torch.compiler.is_exporting():
        return _sample_by_gather(features, batch_indices, points)
    if features.is_cpu:
        use_bfloat16 = dtype == torch.bfloat16
        return native.sample_points(features, batch_indices, points, use_bfloat16).to(dtype)
    return _sample_by_grid(features, batch_indices, points).to(dtype)


def _sample_by_grid(features: Tensor, batch_indices: Tensor, points: Tensor) -> Tensor:
    """Sample `(B, H, W, C)` features with `grid_sample`. The images are concatenated vertically,
    so that each row of points can refer to any of them."""
    batch_size, height, width, _ = features.shape
    x = points[0]
    y = points[1].clamp(0.5, height - 0.5) + batch_indices[:, None] * height
    grid = torch.stack([x * (2 / width), y * (2 / (batch_size * height))], -1)[None] - 1
    concatenated = features.flatten(0, 1).permute(2, 0, 1)[None]  # (1, C, B * H, W)
    samples = F.grid_sample(concatenated, grid, padding_mode="border", align_corners=False)
    return samples[0].permute(1, 2, 0)


def _sample_by_gather(features: Tensor, batch_indices: Tensor, points: Tensor) -> Tensor:
    """Sample `(B, H, W, C)` features with four gathers, which in ONNX Runtime take less than half
    the time of GridSample."""
    _, height, width, _ = features.shape
    max_indices = torch.stack([points.new_full((), size - 1) for size in (width, height)])
    max_indices = max_indices[:, None, None]
    coordinates = (points - 0.5).clamp(min=0).minimum(max_indices)
    low_indices = coordinates.floor()
    x_fraction, y_fraction = coordinates - low_indices
    left, top = low_indices.long()
    right, bottom = (low_indices + 1).minimum(max_indices).long()
    terms = []
    for row, row_weight in [(top, 1 - y_fraction), (bottom, y_fraction)]:
        row_offset = (row + batch_indices[:, None] * height) * width
        for column, column_weight in [(left, 1 - x_fraction), (right, x_fraction)]:
            corner_features = F.embedding(row_offset + column, features.flatten(0, 2))
            terms.append(corner_features * (row_weight * column_weight)[..., None])
    return sum(terms[1:], terms[0])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, batch_indices, points, _ = inputs
    ctx.feature_shape = features.shape
    ctx.save_for_backward(batch_indices, points)


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_features = native.sample_points_backward(
        grad_output, *ctx.saved_tensors, ctx.feature_shape
    )
    return grad_features, None, None, None


torch.library.register_autograd(
    native.sample_points.default, _compute_gradients, setup_context=_setup_context
)
