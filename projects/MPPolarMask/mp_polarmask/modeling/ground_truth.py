"""Packs the annotations of a batch into the tensors that the losses read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.structures import Instances
from torch import Tensor

from ..errors import UserError
from ..ops import PackedEdges, copy_to_device, get_ray_directions
from ..structures import EdgeMasks

_CENTROID_GRID_SIZE = 64
_CPU = torch.device("cpu")


@dataclass
class GroundTruth:
    """The G instances of a batch, in input pixels."""

    masks: PackedEdges  # one mask per instance
    classes: Tensor  # (G,)
    boxes: Tensor  # (G, 4): XYXY
    centers: Tensor  # (G, 2): centers of mass
    batch_indices: Tensor  # (G,): the index of each instance's image
    crowd_masks: PackedEdges  # one mask per image: the union of its crowd regions
    foreground_masks: PackedEdges  # one mask per image: the union of its instances
    is_box: Tensor | None = None  # (G,): whether a mask is only a bounding box. None if none is.

    @classmethod
    def from_inputs(
        cls, batched_inputs: Sequence[dict[str, Any]], device: torch.device = _CPU
    ) -> "GroundTruth":
        """Pack each input's "instances" and, if the mapper provides them, its "crowds"."""
        masks, classes, box_flags = zip(
            *(_select_nonempty(inputs["instances"]) for inputs in batched_inputs)
        )
        is_box = torch.cat(box_flags)
        empty_mask = PackedEdges(torch.zeros(0, 4), torch.zeros(2, dtype=torch.long))
        crowds = [
            inputs["crowds"].to_packed_edges() if "crowds" in inputs else empty_mask
            for inputs in batched_inputs
        ]
        packed = PackedEdges.cat([image_masks.to_packed_edges() for image_masks in masks])
        boxes = torch.cat([image_masks.get_bounding_boxes().tensor for image_masks in masks])
        counts = torch.tensor([0, *map(len, masks)])
        return cls(
            masks=packed,
            classes=torch.cat(classes),
            boxes=boxes,
            centers=packed.compute_mass_centers(
                torch.arange(len(boxes)), boxes, _CENTROID_GRID_SIZE
            )[0],
            batch_indices=torch.repeat_interleave(counts[1:]),
            foreground_masks=PackedEdges(packed.edges, packed.offsets[counts.cumsum(0)]),
            crowd_masks=PackedEdges.cat(crowds),
            is_box=is_box if is_box.any() else None,
        ).to(device)

    def to(self, device: torch.device) -> "GroundTruth":
        """Copy the tensors to `device` asynchronously."""
        masks = self.masks.to(device)
        return GroundTruth(
            masks=masks,
            classes=copy_to_device(self.classes, device),
            boxes=copy_to_device(self.boxes, device),
            centers=copy_to_device(self.centers, device),
            batch_indices=copy_to_device(self.batch_indices, device),
            crowd_masks=self.crowd_masks.to(device),
            foreground_masks=PackedEdges(
                masks.edges, copy_to_device(self.foreground_masks.offsets, device)
            ),
            is_box=None if self.is_box is None else copy_to_device(self.is_box, device),
        )

    def compute_support_values(self, ray_count: int) -> Tensor:
        """Return the `(G, ray_count)` support function of the masks, relative to the image origin.

        A value is the largest projection of a mask's vertices onto a ray direction.
        """
        vertices = self.masks.edges[:, :2]
        projections = vertices @ get_ray_directions(ray_count, vertices.device).T
        if not len(self):
            return projections
        vertex_counts = self.masks.offsets.diff()
        return torch.segment_reduce(projections, "max", lengths=vertex_counts, unsafe=True)

    def __len__(self) -> int:
        return len(self.classes)


def sample_masks_on_grid(masks: PackedEdges, stride: int, height: int, width: int) -> Tensor:
    """Sample G masks at the location centers of a map, giving `(G, height, width)` booleans."""
    boxes = masks.edges.new_zeros(len(masks), 4)
    boxes[:, 2].fill_(width * stride)
    boxes[:, 3].fill_(height * stride)
    return masks.rasterize_rois(torch.arange(len(masks), device=boxes.device), boxes, height, width)


def _select_nonempty(instances: Instances) -> tuple[EdgeMasks, Tensor, Tensor]:
    """Return the masks, classes and box flags of the instances whose mask is not empty."""
    fields = instances.to("cpu").get_fields()
    classes = fields["gt_classes"]
    if len(classes) and "gt_masks" not in fields:
        raise UserError(
            "Training needs gt_masks. Set MODEL.MASK_ON True, and give every annotation a "
            "segmentation."
        )
    masks = EdgeMasks.from_masks(fields.get("gt_masks", []), *instances.image_size)
    keep = masks.nonempty()
    is_box = fields.get("gt_is_box", torch.zeros_like(keep))
    return masks[keep], classes[keep], is_box[keep]
