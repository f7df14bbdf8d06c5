"""RoIs of different sizes on one feature map, with their locations packed into one flat tensor.

An RoI is five integers: its start index in the packed tensor, and its left, top, width and height
on the map. Its locations are packed in row-major order.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .scatter import scatter_max

_MAX_COORDINATE = 1 << 20


class RoILocations(NamedTuple):
    """A subset of P of the packed locations."""

    packed_indices: Tensor  # (P,): into the packed tensor
    map_indices: Tensor  # (P,): into the flattened (B, height, width) map
    roi_indices: Tensor  # (P,)
    coordinates: Tensor  # (P, 2): x and y on the map


def compute_integer_boxes(boxes: Tensor, height: int, width: int) -> Tensor:
    """Expand `(M, 4)` XYXY boxes on a map to the locations that bilinear sampling in them reads.

    The results are clipped to `height` and `width`, and contain at least one location.
    """
    left, top, right, bottom = boxes.nan_to_num().unbind(1)
    starts = [(left - 0.5).clamp(0, width - 1), (top - 0.5).clamp(0, height - 1)]
    ends = [(right + 1.5).clamp(1, width), (bottom + 1.5).clamp(1, height)]
    return torch.stack(starts + ends, 1).long()


def pack_rois(boxes: Tensor) -> Tensor:
    """Convert `(M, 4)` nonempty integer XYXY boxes to `(M, 5)` RoIs."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    areas = sizes[:, 0] * sizes[:, 1]
    return torch.cat([(areas.cumsum(0) - areas)[:, None], boxes[:, :2], sizes], 1)


def list_roi_locations(rois: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the RoI index, x and y of every packed location."""
    heights = rois[:, 4]
    row_roi_indices = _repeat_indices(heights)  # one element per row of an RoI
    _, lefts, tops, widths, _ = rois[row_roi_indices].unbind(1)
    y = tops + _build_range_like(row_roi_indices) - (heights.cumsum(0) - heights)[row_roi_indices]
    row_indices = _repeat_indices(widths)  # one element per location
    x_offsets = (lefts + widths - widths.cumsum(0)).index_select(0, row_indices)
    x = _build_range_like(row_indices) + x_offsets
    return row_roi_indices.index_select(0, row_indices), x, y.index_select(0, row_indices)


def find_positive_locations(
    maps: Tensor, batch_indices: Tensor, rois: Tensor
) -> tuple[Tensor, RoILocations]:
    """Crop `(B, height, width)` maps to `(M, 5)` RoIs, each in the image of its batch index.

    Returns:
        The packed values, and the locations of the positive ones. Those always include the first
        packed location, because not every runtime supports empty tensors.
    """
    roi_indices, x, y = list_roi_locations(rois)
    _, height, width = maps.shape
    map_indices = ((batch_indices * height).index_select(0, roi_indices) + y) * width + x
    values = maps.flatten().index_select(0, map_indices)
    selected = torch.cat([torch.ones_like(values[:1]), values[1:]]).gt(0).nonzero()[:, 0]
    torch._check(selected.shape[0] >= 1)
    coordinates = torch.stack([x[selected], y[selected]], 1)
    return values, RoILocations(selected, map_indices[selected], roi_indices[selected], coordinates)


def compute_mask_boxes(logits: Tensor, rois: Tensor) -> Tensor:
    """Return the `(M, 4)` XYXY box around the locations of each RoI whose packed logit is positive.

    The box of an RoI without such a location has a negative size.
    """
    roi_indices, x, y = list_roi_locations(rois)

    def compute_roi_max(values: Tensor) -> Tensor:
        values = torch.where(logits > 0, values, -_MAX_COORDINATE)
        return scatter_max(values, roi_indices, rois.shape[0], -_MAX_COORDINATE)

    left, top = -compute_roi_max(-x), -compute_roi_max(-y)
    right, bottom = compute_roi_max(x + 1), compute_roi_max(y + 1)
    return torch.stack([left, top, right, bottom], 1).float()


def _repeat_indices(counts: Tensor) -> Tensor:
    """Compute `torch.repeat_interleave(counts)` for positive counts, in exportable operators."""
    ends = counts.cumsum(0)
    total: Any = counts.sum().item()
    torch._check(total >= 1)
    return ends.new_zeros(total).scatter(0, ends - counts, torch.ones_like(ends)).cumsum(0) - 1


def _build_range_like(values: Tensor) -> Tensor:
    return torch.arange(values.shape[0], device=values.device)
