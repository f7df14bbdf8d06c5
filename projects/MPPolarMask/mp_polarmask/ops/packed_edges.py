"""Instances as directed edges, with exact ray casting and rasterization for training targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from .extension import native
from .transfer import copy_to_device

MIN_RAY_LENGTH = 0.01  # pixels; the length of a ray that crosses no edge


def get_ray_directions(ray_count: int, device: torch.device | None = None) -> Tensor:
    """Return `(ray_count, 2)` unit vectors. Ray k has the angle 2πk / ray_count, from x towards y.

    `ray_count` must be a multiple of 4. The tensor is cached, so callers must not modify it.
    """
    if torch.compiler.is_compiling():
        return _compute_directions(ray_count, device)
    return _get_cached_directions(ray_count, device)


@cache
@torch.inference_mode(False)  # Training cannot use a tensor that was created in inference mode.
def _get_cached_directions(ray_count: int, device: torch.device | None) -> Tensor:
    return _compute_directions(ray_count, device)


def _compute_directions(ray_count: int, device: torch.device | None) -> Tensor:
    angles = torch.arange(ray_count // 4, device=device) * (2 * math.pi / ray_count)
    cos, sin = angles.cos(), angles.sin()
    # Rotating the first quadrant keeps the axis-aligned directions exact.
    return torch.stack([torch.cat([cos, -sin, -cos, sin]), torch.cat([sin, cos, -sin, -cos])], 1)


def trace_rle(counts: str, height: int, width: int) -> Tensor:
    """Return the `(E, 4)` directed pixel edges around a compressed COCO RLE mask and its holes.

    Raises:
        ValueError: if `counts` is malformed or does not cover `height * width` pixels.
    """
    return native.trace_rle(counts, height, width)


@dataclass
class RayHits:
    """Distances along R rays from each origin, in pixels, clamped below at `MIN_RAY_LENGTH`."""

    farthest: Tensor  # (..., R): to the last crossing of the contour
    first_exit: Tensor  # (..., R): to where the ray first leaves the instance, if it starts inside

    @property
    def is_inside(self) -> Tensor:
        """Whether each origin is inside its instance or on its contour."""
        return self.first_exit.amax(-1) > MIN_RAY_LENGTH


@dataclass
class PackedEdges:
    """The directed edges of G instances in one tensor. Instance g is the region in which
    `edges[offsets[g]:offsets[g + 1]]` have a nonzero winding number."""

    edges: Tensor  # (E, 4): x0, y0, x1, y1 in pixels
    offsets: Tensor  # (G + 1,)

    @classmethod
    def from_polygons(cls, polygons: Tensor) -> "PackedEdges":
        """Create one instance for each of `(G, V, 2)` polygons."""
        polygon_count, vertex_count, _ = polygons.shape
        edges = torch.cat([polygons, polygons.roll(-1, 1)], -1).flatten(0, 1)
        return cls(edges, torch.arange(polygon_count + 1, device=polygons.device) * vertex_count)

    @classmethod
    def cat(cls, items: Sequence["PackedEdges"]) -> "PackedEdges":
        edge_counts = torch.cat([items[0].offsets[:1], *(item.offsets.diff() for item in items)])
        return cls(torch.cat([item.edges for item in items]), edge_counts.cumsum(0))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to(self, device: torch.device) -> "PackedEdges":
        return PackedEdges(copy_to_device(self.edges, device), copy_to_device(self.offsets, device))

    def cast_rays(self, instance_indices: Tensor, origins: Tensor, ray_count: int) -> RayHits:
        """Intersect the rays of `get_ray_directions(ray_count)` with the instances' contours.

        Args:
            instance_indices: `(M,)`.
            origins: `(M, ..., 2)`. Those in row m are cast against instance `instance_indices[m]`.
            ray_count: per origin.

        Returns:
            Distances of shape `(M, ..., ray_count)`.
        """
        farthest, first_exit = native.cast_rays(
            self.edges,
            self.offsets,
            _expand_instance_indices(instance_indices, origins),
            origins.detach().flatten(0, -2),
            get_ray_directions(ray_count, origins.device),
        )
        shape = (*origins.shape[:-1], ray_count)
        return RayHits(
            farthest.clamp_(min=MIN_RAY_LENGTH).view(shape),
            first_exit.clamp_(min=MIN_RAY_LENGTH).view(shape),
        )

    def rasterize_rois(
        self, instance_indices: Tensor, boxes: Tensor, height: int, width: int
    ) -> Tensor:
        """Rasterize instances at the pixel centers of a `height` by `width` grid over each box.

        Args:
            instance_indices: `(M,)`.
            boxes: `(M, ..., 4)`, XYXY. Those in row m are for instance `instance_indices[m]`.

        Returns:
            Bool masks of shape `(M, ..., height, width)`.
        """
        masks = native.rasterize_rois(
            self.edges,
            self.offsets,
            _expand_instance_indices(instance_indices, boxes),
            boxes.detach().flatten(0, -2),
            height,
            width,
        )
        return masks.view(*boxes.shape[:-1], height, width)

    @classmethod
    def rasterize_instance(
        cls, edges: Tensor, box: Sequence[int], height: int, width: int
    ) -> Tensor:
        """Rasterize one instance's `(E, 4)` CPU edges in an XYXY box, to bool `(height, width)`."""
        instance = cls(edges, torch.tensor([0, len(edges)]))
        return instance.rasterize_rois(
            torch.tensor([0]), torch.tensor([box]).float(), height, width
        )[0]

    def compute_mass_centers(
        self, instance_indices: Tensor, boxes: Tensor, grid_size: int
    ) -> tuple[Tensor, Tensor]:
        """Estimate the center of mass of the part of an instance in each of `(M, ..., 4)` boxes,
        from `grid_size` by `grid_size` samples.

        Returns:
            The `(M, ..., 2)` centers, and whether any sample is inside the instance, `(M, ...)`.
            If none is, the center is the box's.
        """
        masks = self.rasterize_rois(instance_indices, boxes, grid_size, grid_size).float()
        marginals = torch.stack([masks.sum(-2), masks.sum(-1)], -2)  # (..., 2, grid_size)
        mass = marginals.sum(-1)
        moments = (marginals * (torch.arange(grid_size, device=boxes.device) + 0.5)).sum(-1)
        fractions = torch.where(mass > 0, moments / (mass * grid_size), 0.5)
        return torch.lerp(boxes[..., :2], boxes[..., 2:], fractions), mass[..., 0] > 0


def _expand_instance_indices(instance_indices: Tensor, queries: Tensor) -> Tensor:
    """Return the instance index of each row of `queries.flatten(0, -2)`."""
    return instance_indices[:, None].expand(-1, math.prod(queries.shape[1:-1])).flatten()
