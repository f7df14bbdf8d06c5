"""An image's annotations as directed edges, which geometric transforms map exactly."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from fvcore.transforms.transform import Transform

from ..errors import UserError
from ..structures import EdgeMasks, clip_edges, extract_edges

CROWD_CLASS = -1  # the class id of a crowd region


@dataclass
class EdgeAnnotations:
    """The E boundary edges of an image's G instances, including crowd regions."""

    edges: np.ndarray  # (E, 2, 2): the start and end point, as (x, y) in pixels
    instance_indices: np.ndarray  # (E,)
    classes: np.ndarray  # (G,)
    is_box: np.ndarray  # (G,): whether the edges are only the instance's bounding box

    @classmethod
    def from_annotations(cls, annotations: Sequence[dict[str, Any]]) -> "EdgeAnnotations":
        """Convert the `annotations` of a Detectron2 dataset dict."""
        if not all("segmentation" in annotation for annotation in annotations):
            raise UserError(
                'An annotation has no "segmentation". Boxes cannot train masks: every object needs '
                "polygons or RLE."
            )
        edges, instance_indices = extract_edges(item["segmentation"] for item in annotations)
        classes = [
            CROWD_CLASS if annotation.get("iscrowd") else annotation["category_id"]
            for annotation in annotations
        ]
        is_box = np.array([annotation.get("is_box", False) for annotation in annotations], bool)
        return cls(edges, instance_indices, np.array(classes, np.int64), is_box)

    @classmethod
    def from_masks(
        cls, masks: EdgeMasks, classes: np.ndarray, is_box: np.ndarray
    ) -> "EdgeAnnotations":
        packed_edges = masks.to_packed_edges()
        edges = packed_edges.edges.view(-1, 2, 2).double().numpy()
        instance_indices = torch.repeat_interleave(packed_edges.offsets.diff()).numpy()
        return cls(edges, instance_indices, classes, is_box)

    @classmethod
    def cat(cls, parts: Sequence["EdgeAnnotations"]) -> "EdgeAnnotations":
        offsets = np.cumsum([0] + [len(part.classes) for part in parts])
        return cls(
            np.concatenate([part.edges for part in parts]),
            np.concatenate([part.instance_indices + start for part, start in zip(parts, offsets)]),
            np.concatenate([part.classes for part in parts]),
            np.concatenate([part.is_box for part in parts]),
        )

    def apply_transform(self, transform: Transform) -> "EdgeAnnotations":
        """Return a transformed copy, with the winding restored after a reflection.

        Overlapping instances of opposite windings would cancel in their union.
        """
        edges = transform.apply_coords(self.edges.reshape(-1, 2).copy()).reshape(-1, 2, 2)
        signed_area = edges[:, 0, 0] @ edges[:, 1, 1] - edges[:, 0, 1] @ edges[:, 1, 0]
        return replace(self, edges=edges[:, ::-1].copy() if signed_area < 0 else edges)

    def clip_to_image(self, width: float, height: float) -> "EdgeAnnotations":
        """Return the annotations clipped to an image. An instance outside it has no edges left."""
        edges, instance_indices = clip_edges(self.edges, self.instance_indices, width, height)
        return replace(self, edges=edges, instance_indices=instance_indices)

    def to_masks(self, height: int, width: int) -> EdgeMasks:
        """Return all G masks, including crowd regions and empty masks."""
        instance_count = len(self.classes)
        image_size = (height, width)
        return EdgeMasks.from_edges(self.edges, self.instance_indices, instance_count, image_size)

    def to_model_input(self, height: int, width: int) -> dict[str, Any]:
        """Return the ground-truth entries of a model input.

        Returns:
            `instances`, with the `gt_boxes`, `gt_classes` and `gt_masks` of the objects that are
            not empty, and `crowds`, one `EdgeMasks` entry for all crowd regions. If an object has
            only a box, `instances` also has the flags `gt_is_box`.
        """
        masks = self.to_masks(height, width)
        instances = Instances(
            (height, width),
            gt_boxes=masks.get_bounding_boxes(),
            gt_classes=torch.from_numpy(self.classes),
            gt_masks=masks,
        )
        if self.is_box.any():
            instances.gt_is_box = torch.from_numpy(self.is_box)
        crowd_edges = self.edges[self.classes[self.instance_indices] == CROWD_CLASS]
        crowd_indices = np.zeros(len(crowd_edges), np.int64)
        return {
            "instances": instances[masks.nonempty() & (instances.gt_classes != CROWD_CLASS)],
            "crowds": EdgeMasks.from_edges(crowd_edges, crowd_indices, 1, (height, width)),
        }
