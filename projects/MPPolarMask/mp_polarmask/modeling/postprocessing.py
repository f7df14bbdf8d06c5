"""Converts a batch's detections to one `Instances` per image, at the requested output size."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import truediv
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..errors import NonFiniteError
from ..ops import RoIMaskLogits, compute_mask_boxes, convert_polygons_to_rle, rasterize_polygons
from ..structures import RleList

MASK_FORMATS = ("bitmask", "rle", "polygon")
ModelInput = dict[str, Any]  # one image's entry in Detectron2's model input or output format
ImageSize = tuple[int, int]  # height, width


@dataclass
class Detections:
    """D detections per image, in input pixels. Padding has score 0."""

    scores: Tensor  # (B, D)
    classes: Tensor  # (B, D)
    centers: Tensor  # (B, D, S, 2)
    ray_ends: Tensor  # (B, D, S, n, 2)
    polygons: Tensor  # (B, D, P, V, 2)
    mask_logits: RoIMaskLogits | None  # the mask head's logits, with RoIs of shape (B, D, 5)
    is_truncated: Tensor  # (): whether a limit may have excluded detections
    checksum: Tensor  # (): finite unless the network overflowed


@dataclass
class Placement:
    """The position of the network's input, which may be a tile, in the output image."""

    size: ImageSize  # of the output image
    resized_size: ImageSize  # of the complete image, in input pixels
    left: int = 0  # in input pixels; a multiple of the mask head's stride, as is `top`
    top: int = 0

    @classmethod
    def from_input(cls, inputs: ModelInput) -> "Placement":
        """Return the input's "placement", or by default that of a complete image."""
        height, width = inputs["image"].shape[-2:]
        size = inputs.get("height", height), inputs.get("width", width)
        return inputs.get("placement") or cls(size, (height, width))


def build_instances(
    detections: Detections,
    placements: Sequence[Placement],
    score_threshold: float,
    mask_format: str,
    max_detections: int | None,
) -> list[Instances]:
    """Return each image's nonempty detections above `score_threshold`, by descending score.

    Polygons are scaled first and rasterized once, so large outputs have smooth edges.

    Args:
        mask_format: one of `MASK_FORMATS`.

    Raises:
        NonFiniteError: if the network's output is not finite.
    """
    images = [
        _ScaledDetections(detections, batch_index, placement)
        for batch_index, placement in enumerate(placements)
    ]
    is_nonempty = torch.stack([image.boxes[:, 2] > 0 for image in images])
    scores = torch.where(is_nonempty & (detections.scores > score_threshold), detections.scores, 0)
    orders = scores.argsort(dim=1, descending=True, stable=True)
    # One transfer for all values, because each transfer synchronizes with a GPU.
    summary = torch.cat([(scores > 0).sum(1), detections.checksum.isfinite()[None]])
    *counts, is_finite = summary.tolist()
    if not is_finite:
        raise NonFiniteError(
            "The network's output is not finite: its weights are corrupt, or it overflows at this "
            "precision."
        )
    return [
        image.select_instances(order[:count][:max_detections], mask_format)
        for image, order, count in zip(images, orders, counts)
    ]


class _ScaledDetections:
    """One image's detections, in output pixels."""

    def __init__(self, detections: Detections, batch_index: int, placement: Placement) -> None:
        self.detections = detections
        self.batch_index = batch_index
        self.placement = placement
        self.y_scale, self.x_scale = map(truediv, placement.size, placement.resized_size)
        self.polygons = self._transform_points(detections.polygons[batch_index])
        height, width = placement.size
        self.boxes = compute_mask_boxes(
            self.polygons, height, width, self._select_mask_logits(slice(None))
        )

    def select_instances(self, indices: Tensor, mask_format: str) -> Instances:
        detections = self.detections
        selection = self.batch_index, indices
        polygons = self.polygons[indices]
        instances = Instances(
            self.placement.size,
            pred_boxes=Boxes(self.boxes[indices]),
            scores=detections.scores[selection],
            pred_classes=detections.classes[selection],
            pred_centers=self._transform_points(detections.centers[selection]),
            pred_ray_ends=self._transform_points(detections.ray_ends[selection]),
            pred_polygons=polygons,
        )
        height, width = self.placement.size
        mask_logits = self._select_mask_logits(indices)
        if mask_format == "bitmask":
            instances.pred_masks = rasterize_polygons(polygons, height, width, mask_logits)
        elif mask_format == "rle" or mask_logits:  # With a mask head, polygons only bound the mask.
            instances.pred_rles = RleList(
                convert_polygons_to_rle(polygons, height, width, mask_logits)
            )
        return instances

    def _transform_points(self, points: Tensor) -> Tensor:
        x, y = points.unbind(-1)
        x = (x + self.placement.left) * self.x_scale
        y = (y + self.placement.top) * self.y_scale
        return torch.stack([x, y], -1)

    def _select_mask_logits(self, indices: Tensor | slice) -> RoIMaskLogits | None:
        if (mask_logits := self.detections.mask_logits) is None:
            return None
        x_stride, y_stride = mask_logits.x_stride, mask_logits.y_stride
        rois = mask_logits.rois[self.batch_index, indices].clone()
        rois[:, 1] += int(self.placement.left / x_stride)
        rois[:, 2] += int(self.placement.top / y_stride)
        return RoIMaskLogits(
            mask_logits.logits, rois, x_stride * self.x_scale, y_stride * self.y_scale
        )
