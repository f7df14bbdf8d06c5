"""Converts polygons to masks, boxes and COCO RLE. All three describe exactly the same pixels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .extension import move_tensors_to_cpu, native
from .packed_edges import PackedEdges


@dataclass
class RoIMaskLogits:
    """Low-resolution mask logits in each instance's RoI. A pixel of the instance's polygons is
    kept only if its bilinearly interpolated logit is positive."""

    logits: Tensor  # (L,): the RoIs concatenated, each in row-major order
    rois: Tensor  # (N, 5): offset into `logits`; left, top, width and height in logits
    x_stride: float  # output pixels per logit
    y_stride: float


def rasterize_polygons(
    polygons: Tensor, height: int, width: int, mask_logits: RoIMaskLogits | None = None
) -> Tensor:
    """Rasterize one mask per instance.

    Pixel (x, y) is set if (x + 0.5, y + 0.5) has a nonzero winding number in any part. An instance
    with a NaN or infinite vertex gives an empty mask.

    Args:
        polygons: `(N, V, 2)`, or `(N, P, V, 2)` for the union of P parts; x and y in pixels.
        height, width: the size of the masks, in pixels.
        mask_logits: if given, pixels without a positive logit are removed.

    Returns:
        Bool masks of shape `(N, height, width)`.
    """
    return native.rasterize_polygons(*_build_arguments(polygons, height, width, mask_logits))


def compute_mask_boxes(
    polygons: Tensor, height: int, width: int, mask_logits: RoIMaskLogits | None = None
) -> Tensor:
    """Return the `(N, 4)` XYXY boxes of the masks that `rasterize_polygons` would give, without
    allocating the masks. An empty mask's box is all zeros."""
    return native.compute_mask_boxes(*_build_arguments(polygons, height, width, mask_logits))


def convert_polygons_to_rle(
    polygons: Tensor, height: int, width: int, mask_logits: RoIMaskLogits | None = None
) -> list[dict[str, Any]]:
    """Return the compressed COCO RLE of the masks that `rasterize_polygons` would give, without
    allocating the masks. It always runs on the CPU."""
    arguments = move_tensors_to_cpu(_build_arguments(polygons, height, width, mask_logits))
    return [
        {"size": [height, width], "counts": counts}
        for counts in native.convert_polygons_to_rle(*arguments)
    ]


def sample_polygons(polygons: Tensor, boxes: Tensor, rows: int, columns: int) -> Tensor:
    """Sample `(N, P, V, 2)` polygons at the pixel centers of a grid over each of `(N, 4)` boxes.

    The parts of an instance have a common winding number, so they must have the same orientation.

    Returns:
        Bool masks of shape `(N, rows, columns)`.
    """
    edges = torch.cat([polygons, polygons.roll(-1, 2)], -1).flatten(1, 2)
    if torch.compiler.is_exporting():
        return _sample_edges(edges, boxes, rows, columns)
    indices = torch.arange(len(edges) + 1, device=edges.device)
    packed_edges = PackedEdges(edges.flatten(0, 1), indices * edges.shape[1])
    return packed_edges.rasterize_rois(indices[:-1], boxes, rows, columns)


def _sample_edges(edges: Tensor, boxes: Tensor, rows: int, columns: int) -> Tensor:
    """Compute `sample_polygons` with standard ONNX operators, for `(N, E, 4)` directed edges."""
    left, top, right, bottom = boxes[:, None, None].unbind(-1)
    x0, y0, x1, y1 = edges[:, None].unbind(-1)  # (N, 1, E)
    y = top + (bottom - top) * ((torch.arange(rows)[:, None] + 0.5) / rows)  # (N, rows, 1)
    directions = (y0 <= y).float() - (y1 <= y).float()
    x = x0 + (y - y0) * ((x1 - x0) / torch.where(y0 == y1, 1, y1 - y0))
    first_columns = ((x - left) * (columns / (right - left)) - 0.5).ceil().clamp(0, columns)
    steps = edges.new_zeros(edges.shape[0], rows, columns + 1)
    steps = steps.scatter_add(2, first_columns.long().clamp(0, columns), directions)
    return steps.cumsum(2)[..., :columns].abs() > 0.5


def _build_arguments(
    polygons: Tensor, height: int, width: int, mask_logits: RoIMaskLogits | None
) -> list[Any]:
    """Return the positional arguments of the three native polygon operators."""
    polygons = torch.as_tensor(polygons)
    if polygons.dim() not in (3, 4) or polygons.shape[-1] != 2:
        raise ValueError(
            f"polygons must have shape [N, V, 2] or [N, P, V, 2], got {list(polygons.shape)}"
        )
    parts = polygons if polygons.dim() == 4 else polygons[:, None]
    arguments = [parts.detach().float(), height, width]
    if mask_logits is None:
        return arguments
    strides = [mask_logits.x_stride, mask_logits.y_stride]
    return [*arguments, mask_logits.logits, mask_logits.rois, *strides]
