"""Masks cropped to their boxes, whose cost scales with the object instead of the image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils
import torch
from detectron2.structures import Boxes, Instances

from ..ops import PackedEdges, convert_polygons_to_rle, trace_rle
from .rle import RleList, compress_rle

# An object that overlaps others is dropped unless it keeps both of these:
_MIN_REMAINING_AREA = 10  # pixels
_MIN_REMAINING_FRACTION = 0.5  # of its area


@dataclass
class MaskCrop:
    """A binary mask inside a box of an image. Boxes are XYXY, in image pixels."""

    left: int
    top: int
    pixels: np.ndarray  # (h, w) bool

    @classmethod
    def from_edges(cls, edges: torch.Tensor, box: list[int]) -> "MaskCrop":
        """Rasterize `(E, 4)` directed edges inside `box`."""
        left, top, right, bottom = box
        return cls(
            left,
            top,
            PackedEdges.rasterize_instance(edges, box, bottom - top, right - left).numpy(),
        )

    @classmethod
    def from_rle(cls, rle: dict[str, Any], box: list[int]) -> "MaskCrop":
        """Decode a compressed RLE inside the intersection of its bounding box and `box`."""
        x, y, width, height = mask_utils.toBbox(rle).astype(int).tolist()
        left, top = max(x, box[0]), max(y, box[1])
        right, bottom = min(x + width, box[2]), min(y + height, box[3])
        if right <= left or bottom <= top:
            return cls(left, top, np.zeros((0, 0), bool))
        return cls.from_edges(trace_rle(rle["counts"], *rle["size"]), [left, top, right, bottom])

    @property
    def window(self) -> tuple[slice, slice]:
        """The row and column slices of the crop in its image."""
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    @property
    def box(self) -> list[int]:
        height, width = self.pixels.shape
        return [self.left, self.top, self.left + width, self.top + height]

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def clip_to_box(self, box: list[int]) -> "MaskCrop":
        """Return a view of the part inside `box`."""
        left, top = max(box[0], self.left), max(box[1], self.top)
        width, height = max(box[2] - left, 0), max(box[3] - top, 0)
        pixels = self.pixels[top - self.top :, left - self.left :][:height, :width]
        return MaskCrop(left, top, pixels)

    def compute_centroid(self) -> list[float]:
        """Return the (x, y) centroid of a mask that is not empty. Pixel centers are at +0.5."""
        return [
            offset + 0.5 + float(np.average(np.arange(len(weights)), weights=weights))
            for offset, weights in [(self.left, self.pixels.sum(0)), (self.top, self.pixels.sum(1))]
        ]

    def to_rle(self, height: int, width: int) -> dict[str, Any]:
        """Return the compressed RLE of the mask in an image of `height` by `width` pixels."""
        x, y = np.nonzero(np.diff(self.pixels.T, axis=1, prepend=False, append=False))
        flat_indices = (x + self.left) * height + y + self.top
        # A run that continues into the next column gives the same index twice, and no transition.
        indices, occurrences = np.unique(flat_indices, return_counts=True)
        counts = np.trim_zeros(np.diff([0, *indices[occurrences == 1], height * width]), "b")
        return compress_rle({"size": [height, width], "counts": counts.tolist()})

    def trace_rings(self) -> list[np.ndarray]:
        """Return the boundary as `(V, 2)` rings; see `outlines`."""
        from contourpy import contour_generator  # a plotting library, so imported on first use

        padded = np.pad(self.pixels, 1).astype(np.float64)
        # A level just above 0.5 gives separate rings to pixels that touch only at a corner.
        lines = contour_generator(z=padded, line_type="Separate").lines(0.5 + 1e-6)
        offset = np.array([self.left - 0.5, self.top - 0.5])
        rings = [np.round(np.asarray(line)[:-1], 3) for line in lines]
        return [_remove_collinear_vertices(ring) + offset for ring in rings]


def extract_mask_crop(instances: Instances, index: int) -> MaskCrop:
    """Crop one of `pred_masks` or `pred_rles` to its box in `pred_boxes`."""
    left, top, right, bottom = box = instances.pred_boxes.tensor[index].long().tolist()
    if instances.has("pred_masks"):
        pixels = instances.pred_masks[index, top:bottom, left:right].cpu().numpy()
        return MaskCrop(left, top, pixels)
    rle = instances.pred_rles[index]
    return MaskCrop.from_edges(trace_rle(rle["counts"], *rle["size"]), box)


def iterate_mask_crops(instances: Instances) -> Iterator[MaskCrop]:
    """Return an iterator that decodes one instance's crop at a time."""
    if not instances.has("pred_masks") and not instances.has("pred_rles"):
        raise ValueError(
            "These instances have no masks (pred_masks or pred_rles). "
            'Create the Predictor with masks="bitmask" or masks="rle".'
        )
    return (extract_mask_crop(instances, index) for index in range(len(instances)))


def convert_to_rle_instances(instances: Instances) -> Instances:
    """Return `instances` of any mask format on the CPU, with `pred_rles` and no `pred_masks`."""
    size = instances.image_size
    fields = dict(instances.get_fields())
    if fields.pop("pred_masks", None) is not None:
        fields["pred_rles"] = RleList(crop.to_rle(*size) for crop in iterate_mask_crops(instances))
    elif "pred_rles" not in fields:
        fields["pred_rles"] = RleList(convert_polygons_to_rle(instances.pred_polygons, *size))
    return Instances(size, **fields).to("cpu")


def outlines(instances: Instances) -> list[list[np.ndarray]]:
    """Convert each mask in `pred_masks` or `pred_rles` to polygons.

    Returns:
        For each instance, simple rings of shape `(V, 2)`, as (x, y) in image pixels, that enclose
        exactly its pixel centers. Outer rings have a positive signed (shoelace) area, and holes a
        negative one.
    """
    return [crop.trace_rings() for crop in iterate_mask_crops(instances)]


def remove_overlaps(instances: Instances, min_area: float = 0) -> Instances:
    """Assign each pixel to the first, and so highest-scoring, mask in `pred_rles` that contains it.

    An instance is dropped, and takes no pixels, if fewer than `min_area` pixels remain, or if the
    overlaps leave only a fragment of it.

    Returns:
        The remaining instances, on the CPU, with updated `pred_rles` and `pred_boxes`.
    """
    is_occupied = np.zeros(instances.image_size, bool)
    keep = torch.ones(len(instances), dtype=torch.bool)
    rles = list(instances.pred_rles)
    boxes = instances.pred_boxes.tensor.cpu().clone()
    for index, crop in enumerate(iterate_mask_crops(instances)):
        remainder = MaskCrop(crop.left, crop.top, crop.pixels & ~is_occupied[crop.window])
        area = crop.area
        remaining_area = remainder.area
        is_occluded = remaining_area < area
        is_fragment = remaining_area < max(_MIN_REMAINING_FRACTION * area, _MIN_REMAINING_AREA)
        if remaining_area < min_area or (is_occluded and is_fragment):
            keep[index] = False
            continue
        is_occupied[crop.window] |= remainder.pixels
        if is_occluded:
            rles[index] = remainder.to_rle(*instances.image_size)
            left, top, width, height = mask_utils.toBbox(rles[index])
            boxes[index] = torch.tensor([left, top, left + width, top + height])
    fields = {"pred_rles": RleList(rles), "pred_boxes": Boxes(boxes)}
    return Instances(instances.image_size, **instances.to("cpu").get_fields() | fields)[keep]


def compute_mask_areas(instances: Instances) -> np.ndarray:
    """Return the `(N,)` pixel counts of `pred_rles`."""
    # One call per mask, because pycocotools accepts at most 255 in a list.
    return np.array([mask_utils.area(rle) for rle in instances.pred_rles], np.int64)


def render_label_image(instances: Instances) -> np.ndarray:
    """Return an `(H, W)` image of the 1-based indices of `pred_rles`, with 0 as the background.

    Smaller masks are drawn over larger ones, so that a nucleus stays visible inside its cell.
    """
    labels = np.zeros(instances.image_size, np.uint16 if len(instances) < 2**16 else np.uint32)
    for index in np.argsort(compute_mask_areas(instances), kind="stable")[::-1].tolist():
        crop = extract_mask_crop(instances, index)
        labels[crop.window][crop.pixels] = index + 1
    return labels


def _remove_collinear_vertices(ring: np.ndarray) -> np.ndarray:
    incoming = ring - np.roll(ring, 1, 0)
    outgoing = np.roll(ring, -1, 0) - ring
    return ring[incoming[:, 0] * outgoing[:, 1] != incoming[:, 1] * outgoing[:, 0]]
