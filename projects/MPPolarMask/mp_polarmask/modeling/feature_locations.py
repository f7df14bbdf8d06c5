"""The locations of a feature pyramid as one flat list, and sampling of feature maps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .polar_contours import get_quadrant_signs


@dataclass
class FeatureLocations:
    """The L locations of all pyramid levels: the finest level first, each in row-major order."""

    levels: list[tuple[int, int, int]]  # stride, row count and column count
    points: Tensor  # (L, 2): x and y of each location's center, in pixels
    strides: Tensor  # (L,)
    layouts: Tensor  # (L, 3): start index, column count and row count of each location's level

    @classmethod
    def from_features(cls, features: Sequence[Tensor], strides: Sequence[int]) -> Self:
        """Build the locations of one `(B, C, H, W)` feature map per level."""
        levels = [
            (stride, feature.shape[-2], feature.shape[-1])
            for feature, stride in zip(features, strides)
        ]
        return cls.from_levels(levels, features[0].device)

    @classmethod
    def from_levels(cls, levels: list[tuple[int, int, int]], device: torch.device) -> Self:
        """Build the locations from each level's stride, row count and column count."""
        points, strides, layouts = [], [], []
        start = 0
        for stride, row_count, column_count in levels:
            indices = torch.arange(row_count * column_count, device=device)
            y = indices // column_count
            x = indices - y * column_count  # Not every exporter supports `%` by a dynamic size.
            points.append((torch.stack([x, y], 1) + 0.5) * stride)
            strides.append(torch.full_like(indices, stride, dtype=torch.float32))
            layout = (start, column_count, row_count)
            layouts.append(torch.stack([indices * 0 + value for value in layout], 1))
            start += row_count * column_count
        return cls(levels, torch.cat(points), torch.cat(strides), torch.cat(layouts))

    def find_local_maxima(self, values: Tensor) -> Tensor:
        """Return whether each of `(B, L)` values is the maximum of its 3x3 neighborhood."""
        maxima = []
        start = 0
        for _, row_count, column_count in self.levels:
            level = values[:, torch.arange(row_count * column_count, device=values.device) + start]
            level = level.view(-1, 1, row_count, column_count)
            maxima.append(F.max_pool2d(level, 3, stride=1, padding=1).flatten(1))
            start += row_count * column_count
        return values >= torch.cat(maxima, 1)

    def sample_maps(
        self,
        maps: Tensor,
        batch_indices: Tensor,
        location_indices: Tensor,
        points: Tensor,
        nearest: bool = False,
    ) -> Tensor:
        """Interpolate flattened pyramid maps bilinearly, with border padding.

        Args:
            maps: `(B, L, C)`.
            batch_indices: `(M,)`.
            location_indices: `(M,)`. Each selects the level on which its K points are sampled.
            points: `(M, K, 2)`, in pixels. They receive no gradient.
            nearest: use nearest-neighbor interpolation instead.

        Returns:
            `(M, K, C)`.
        """
        layouts = self.layouts[location_indices][:, None, None]
        coordinates = points.detach().nan_to_num() / self.strides[location_indices][:, None, None]
        if nearest:
            coordinates = coordinates.floor() + 0.5
        corners, weights = _compute_bilinear_weights(coordinates)
        x, y = torch.minimum(corners.clamp(min=0), layouts[..., 1:] - 1).unbind(-1)
        values = maps[batch_indices[:, None, None], layouts[..., 0] + y * layouts[..., 1] + x]
        return (values * weights[..., None]).sum(2)


def _compute_bilinear_weights(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(..., 4, 2)` locations around `(..., 2)` points in units of the stride, and
    their `(..., 4)` interpolation weights."""
    positions = points[..., None, :] - 0.5
    corners = positions.floor() + (get_quadrant_signs(points.device) > 0)
    x_weights, y_weights = (1 - (corners - positions).abs()).unbind(-1)
    return corners.long(), x_weights * y_weights


def gather_features(features: Tensor, batch_indices: Tensor, coordinates: Tensor) -> Tensor:
    """Index `(B, C, H, W)` features at `(M, K, 2)` integer x and y, clamped to the map.

    Returns:
        `(M, K, C)`, in float32.
    """
    height, width = features.shape[-2:]
    x, y = coordinates.unbind(-1)
    rows = batch_indices[:, None] * height + y.clamp(0, height - 1)
    flat_indices = rows * width + x.clamp(0, width - 1)
    return F.embedding(flat_indices, features.permute(0, 2, 3, 1).flatten(0, 2).float())


def generate_box_points(boxes: Tensor, size: int) -> Tensor:
    """Return a regular grid of `(M, size * size, 2)` points in each of `(M, 4)` XYXY boxes.

    They are the points at which `PackedEdges` samples a mask in the same box.
    """
    steps = (torch.arange(size, device=boxes.device) + 0.5) / size
    fractions = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).flatten(0, 1)
    return boxes[:, None, :2] + (boxes[:, None, 2:] - boxes[:, None, :2]) * fractions
