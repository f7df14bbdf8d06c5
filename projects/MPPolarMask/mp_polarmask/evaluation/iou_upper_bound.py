"""The upper bound on each preset's mask IoU: that of an oracle with exact rays or logits."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.annotations import EdgeAnnotations
from ..data.dataset_dicts import DatasetDict
from ..modeling.assembly import assemble_sequence
from ..modeling.ground_truth import GroundTruth
from ..modeling.high_resolution_branch import HIGH_RESOLUTION_STRIDE
from ..modeling.losses import compute_mask_iou
from ..modeling.polar_contours import PolarContours
from ..modeling.targets import Quadrants
from ..ops import rasterize_polygons

PRESETS = ("polarmask", "mp", "plus", "carving")
_MIN_CONVEX_SOLIDITY = 0.75  # mask area / convex hull area
_MIN_GAP_FRACTION = 0.05  # of an object's area, in its holes and secondary components
_MAX_GRID_SIZE = 512  # samples along the longest edge of an object's box
_DISTANCE_PADDING = 4  # pixels of background around a mask, for its distance transform
_MAX_SAMPLED_IMAGES = 500
_MAX_SAMPLES_PER_IMAGE = 10
_TARGET_SAMPLES_PER_CLASS = 100
_MIN_SAMPLED_AREA = 100  # pixels
# Below either value, a dataset needs the embedding mask head. People have 0.91 and 0.22.
_MIN_CONTOUR_IOU = 0.85
_MIN_RELATIVE_THICKNESS = 0.13


@dataclass
class OracleResult:
    """One object's mask and each preset's oracle mask, sampled on a grid over the object's box."""

    record: DatasetDict
    class_id: int
    area: float  # image pixels
    mask: np.ndarray  # (h, w) bool
    oracle_masks: dict[str, np.ndarray]  # (h, w) bool, by preset
    ious: dict[str, float]  # by preset

    @property
    def is_concave(self) -> bool:
        return is_concave(self.mask)

    @property
    def relative_thickness(self) -> float:
        """The mean thickness, 2 * area / perimeter, divided by the square root of the box area."""
        contours, _ = cv2.findContours(
            self.mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE
        )
        perimeter = max(sum(cv2.arcLength(contour, True) for contour in contours), 1)
        return float(2 * self.mask.sum() / perimeter / np.sqrt(self.mask.size))

    @property
    def has_gaps(self) -> bool:
        """Whether holes and secondary components exceed `_MIN_GAP_FRACTION` of the mask's area."""
        contours, _ = cv2.findContours(
            self.mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
        )
        areas = sorted(map(cv2.contourArea, contours))
        return bool(sum(areas[:-1]) > _MIN_GAP_FRACTION * self.mask.sum())


def is_concave(mask: np.ndarray) -> bool:
    """Whether an `(h, w)` bool mask fills less than `_MIN_CONVEX_SOLIDITY` of its convex hull."""
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return False
    lefts = mask[rows].argmax(1)
    rights = mask.shape[1] - mask[rows, ::-1].argmax(1)
    corners = np.concatenate([np.c_[x, y] for x in (lefts, rights) for y in (rows, rows + 1)])
    hull_area = cv2.contourArea(cv2.convexHull(corners.astype(np.int32)))
    return bool(mask.sum() < _MIN_CONVEX_SOLIDITY * hull_area)


def compute_oracle_polygons(targets: GroundTruth, ray_count: int) -> dict[str, Tensor]:
    """Cast exact rays from the mass centers of each object and of its quadrants.

    A ray has no first exit if its center is outside the object.

    Returns:
        For each polygon preset, `(objects, polygons, vertices, 2)` in image pixels.
    """
    gt_indices = torch.arange(len(targets))
    aux_centers = Quadrants.from_ground_truth(targets, gt_indices, targets.centers).centers
    centers = torch.cat([targets.centers[:, None], aux_centers], 1)
    hits = targets.masks.cast_rays(gt_indices, centers, ray_count)
    paper_contours = PolarContours(
        centers, torch.cat([hits.farthest[:, :1], hits.first_exit[:, 1:]], 1)
    )
    return {
        "polarmask": paper_contours.compute_vertices()[:, :1],
        "mp": assemble_sequence(paper_contours, hits.is_inside[:, 1:]),
        "plus": PolarContours(centers, hits.first_exit).compute_vertices(),
    }


def compute_oracle_mask(mask: np.ndarray, stride: float) -> Tensor:
    """Return the embedding mask head's oracle for an `(h, w)` bool mask: its signed distance
    transform, average-pooled to `stride` pixels, upsampled and thresholded at 0."""
    stride = max(round(stride), 1)
    padded = np.pad(mask, _DISTANCE_PADDING)
    inside = cv2.distanceTransform(padded.view(np.uint8), cv2.DIST_L2, 3)
    outside = cv2.distanceTransform((~padded).view(np.uint8), cv2.DIST_L2, 3)
    logits = F.avg_pool2d(torch.from_numpy(inside - outside)[None, None], stride)
    logits = F.interpolate(logits, scale_factor=stride, mode="bilinear")[0, 0]
    height, width = mask.shape
    return logits[_DISTANCE_PADDING:, _DISTANCE_PADDING:][:height, :width] > 0


def compute_oracle_results(
    record: DatasetDict, class_ids: dict[Any, int], ray_count: int, presets: Sequence[str] = PRESETS
) -> list[OracleResult]:
    """Compute the oracle masks of each object in `record`, except crowds and empty masks.

    Args:
        record: a dataset dict. Its width and height are 0 if the image was not read.
        class_ids: the contiguous class id of each category id.
    """
    annotations = EdgeAnnotations.from_annotations(
        [item | {"category_id": class_ids[item["category_id"]]} for item in record["annotations"]]
    )
    annotations = annotations.clip_to_image(record["width"] or np.inf, record["height"] or np.inf)
    targets = GroundTruth.from_inputs(
        [annotations.to_model_input(record["height"], record["width"])]
    )
    polygons_by_preset = compute_oracle_polygons(targets, ray_count)
    boxes = torch.cat([targets.boxes[:, :2].floor(), targets.boxes[:, 2:].ceil()], 1)
    results = []
    for index, box in enumerate(boxes):
        box_size = box[2:] - box[:2]
        grid_size = (box_size * min(1, _MAX_GRID_SIZE / box_size.max())).ceil()
        width, height = grid_size.long().tolist()
        mask = targets.masks.rasterize_rois(torch.tensor([index]), box[None], height, width)[0]
        oracle_masks = {}
        for preset, polygons in polygons_by_preset.items():
            if preset in presets:
                grid_polygons = (polygons[index, None] - box[:2]) * grid_size / box_size
                oracle_masks[preset] = rasterize_polygons(grid_polygons, height, width)[0]
        if "carving" in presets:
            stride = HIGH_RESOLUTION_STRIDE * float((grid_size / box_size).max())
            oracle_masks["carving"] = compute_oracle_mask(mask.numpy(), stride)
        results.append(
            OracleResult(
                record=record,
                class_id=int(targets.classes[index]),
                area=float(mask.sum() * (box_size / grid_size).prod()),
                mask=mask.numpy(),
                oracle_masks={preset: oracle.numpy() for preset, oracle in oracle_masks.items()},
                ious={
                    preset: float(compute_mask_iou(oracle.flatten(), mask.flatten()))
                    for preset, oracle in oracle_masks.items()
                },
            )
        )
    return results


@dataclass
class ShapeSummary:
    """The statistics that decide between polar contours and the embedding mask head."""

    contour_iou: float = 1.0  # the oracle IoU of the "plus" preset: a mean over classes, as AP is
    relative_thickness: float = 1.0  # the median over objects

    @property
    def needs_mask_head(self) -> bool:
        return (
            self.contour_iou < _MIN_CONTOUR_IOU or self.relative_thickness < _MIN_RELATIVE_THICKNESS
        )

    def __str__(self) -> str:
        return (
            "Polar contours fit these shapes poorly: exact rays reach a mean IoU of "
            f"{self.contour_iou:.2f}, and the median object's thickness is "
            f"{self.relative_thickness:.2f} of its box size."
        )


def summarize_shapes(records: Any, ray_count: int) -> ShapeSummary:
    """Measure a sample of each class's objects, spread evenly over the dataset dicts `records`."""
    samples: dict[Any, list[tuple[float, float]]] = defaultdict(list)  # (IoU, relative thickness)
    for index in range(0, len(records), math.ceil(len(records) / _MAX_SAMPLED_IMAGES) or 1):
        record = records[index]
        quota = _TARGET_SAMPLES_PER_CLASS * (index + 1) / len(records)
        annotations = [
            annotation
            for annotation in record.get("annotations", [])
            if not annotation.get("iscrowd") and len(samples[annotation["category_id"]]) < quota
        ]
        if not annotations:
            continue
        annotations = annotations[:: math.ceil(len(annotations) / _MAX_SAMPLES_PER_IMAGE)]
        category_ids = [annotation["category_id"] for annotation in annotations]
        class_ids = {category_id: class_id for class_id, category_id in enumerate(category_ids)}
        sampled_record = record | {"annotations": annotations}
        for oracle in compute_oracle_results(sampled_record, class_ids, ray_count, ["plus"]):
            if oracle.area >= _MIN_SAMPLED_AREA:
                sample = (oracle.ious["plus"], oracle.relative_thickness)
                samples[category_ids[oracle.class_id]].append(sample)
    tables = [np.array(rows) for rows in samples.values() if rows]
    if not tables:
        return ShapeSummary()
    mean_iou = np.mean([table[:, 0].mean() for table in tables])
    median_thickness = np.median(np.concatenate(tables)[:, 1])
    return ShapeSummary(float(mean_iou), float(median_thickness))
