"""Ground-truth masks stored as directed edges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes
from torch import Tensor

from ..ops import PackedEdges, copy_to_device
from .edges import clip_edges, extract_edges


@dataclass
class EdgeMasks:
    """Exact masks, holes included, for `Instances.gt_masks`. The interface is that of Detectron2's
    `PolygonMasks`, so its mask heads can crop them."""

    packed_edges: PackedEdges
    instance_indices: Tensor  # (G,): into `packed_edges`, so that indexing copies no edges
    image_size: tuple[int, int]  # height, width

    @classmethod
    def from_edges(
        cls,
        edges: np.ndarray,
        instance_indices: np.ndarray,
        instance_count: int,
        image_size: tuple[int, int],
    ) -> "EdgeMasks":
        """Group `(E, 2, 2)` edges by their `(E,)` instance indices, which may be in any order."""
        order = np.argsort(instance_indices, kind="stable")
        sorted_edges = torch.from_numpy(edges[order].reshape(-1, 4)).float()
        edge_counts = np.bincount(instance_indices, minlength=instance_count)
        offsets = torch.from_numpy(np.concatenate([[0], edge_counts.cumsum()]))
        return cls(PackedEdges(sorted_edges, offsets), torch.arange(instance_count), image_size)

    @classmethod
    def from_masks(cls, masks: Any, height: int, width: int) -> "EdgeMasks":
        """Convert `PolygonMasks` or `BitMasks`, clipped to the image. `EdgeMasks` are returned
        unchanged."""
        if isinstance(masks, EdgeMasks):
            return masks
        segmentations = masks.tensor.cpu().numpy() if isinstance(masks, BitMasks) else masks
        edges, instance_indices = clip_edges(*extract_edges(segmentations), width, height)
        return cls.from_edges(edges, instance_indices, len(masks), (height, width))

    @classmethod
    def cat(cls, masks_list: Sequence["EdgeMasks"]) -> "EdgeMasks":
        packed_edges = PackedEdges.cat([masks.to_packed_edges() for masks in masks_list])
        instance_indices = torch.arange(len(packed_edges), device=masks_list[0].device)
        return cls(packed_edges, instance_indices, masks_list[0].image_size)

    def __len__(self) -> int:
        return len(self.instance_indices)

    def __getitem__(self, item: Any) -> "EdgeMasks":
        return replace(self, instance_indices=self.instance_indices[item].reshape(-1))

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield `(H, W)` bitmasks, which Detectron2's `Visualizer` accepts."""
        return iter(self.to_bitmasks().tensor.cpu().numpy())

    @property
    def device(self) -> torch.device:
        return self.instance_indices.device

    def to(self, device: torch.device | str) -> "EdgeMasks":
        device = torch.device(device)
        return EdgeMasks(
            self.packed_edges.to(device),
            copy_to_device(self.instance_indices, device),
            self.image_size,
        )

    def to_packed_edges(self) -> PackedEdges:
        """Return a copy of the edges in which instance `i` is mask `i`."""
        source = self.packed_edges
        edge_counts = source.offsets.diff()[self.instance_indices]
        offsets = torch.cat([edge_counts.new_zeros(1), edge_counts.cumsum(0)])
        shifts = source.offsets[self.instance_indices] - offsets[:-1]
        edge_shifts = shifts.repeat_interleave(edge_counts)
        edge_indices = torch.arange(len(edge_shifts), device=self.device) + edge_shifts
        return PackedEdges(source.edges[edge_indices], offsets)

    def get_bounding_boxes(self) -> Boxes:
        """Return each mask's box, or zeros for a mask without edges."""
        vertices = self.packed_edges.edges[:, :2]
        edge_counts = self.packed_edges.offsets.diff()
        vertex_instances = torch.repeat_interleave(edge_counts)[:, None].expand(-1, 2)
        zeros = vertices.new_zeros(len(self.packed_edges), 2)
        corners = [
            zeros.scatter_reduce(0, vertex_instances, vertices, reduction, include_self=False)
            for reduction in ("amin", "amax")
        ]
        return Boxes(torch.cat(corners, 1)[self.instance_indices])

    def nonempty(self) -> Tensor:
        return self.get_bounding_boxes().nonempty(threshold=0.01)

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        """Rasterize each mask in its row of `(G, 4)` boxes, to bool `(G, mask_size, mask_size)`."""
        return self.packed_edges.rasterize_rois(
            self.instance_indices, boxes.float(), mask_size, mask_size
        )

    def to_bitmasks(self) -> BitMasks:
        height, width = self.image_size
        boxes = self.packed_edges.edges.new_tensor([0, 0, width, height]).expand(len(self), 4)
        return BitMasks(
            self.packed_edges.rasterize_rois(self.instance_indices, boxes, height, width)
        )
