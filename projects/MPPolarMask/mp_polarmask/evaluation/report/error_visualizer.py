"""Renders ground truth and predictions as pairs of JPEGs, small enough to embed in the page."""

import base64
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
import pycocotools.mask as mask_utils
from pycocotools.coco import COCO

from ...outputs.visualizer import draw_masks
from ...structures.mask_crop import MaskCrop
from ..matching import CocoAnnotation, Matches

# Output pixels:
_IMAGE_SIZE = 560
_DETAIL_SIZE = 280
_MIN_OBJECT_SIZE = 14  # of the median object. An image with smaller objects is cropped.

_CORRECT_COLOR = (90, 170, 255)
_FALSE_POSITIVE_COLOR = (255, 70, 70)
_FALSE_NEGATIVE_COLOR = (255, 220, 0)


class ImagePair(NamedTuple):
    """Base64-encoded JPEGs of the same region."""

    ground_truth: str
    predictions: str


class _Overlay(NamedTuple):
    annotation: CocoAnnotation
    color: tuple[int, int, int]

    @property
    def is_correct(self) -> bool:
        return self.color == _CORRECT_COLOR


class ErrorVisualizer:
    def __init__(
        self, coco_gt: COCO, kept_matches: Matches, read_rgb: Callable[[int], np.ndarray]
    ) -> None:
        """
        Args:
            kept_matches: the detections to draw, and all objects.
            read_rgb: returns the `(H, W, 3)` uint8 image of an image id.
        """
        self.coco_gt = coco_gt
        self.read_rgb = read_rgb
        self.gt_overlays: dict[int, list[_Overlay]] = defaultdict(list)  # by image id
        self.pred_overlays: dict[int, list[_Overlay]] = defaultdict(list)
        for annotation, is_matched in zip(kept_matches.objects, kept_matches.is_gt_matched):
            color = _CORRECT_COLOR if is_matched else _FALSE_NEGATIVE_COLOR
            self.gt_overlays[annotation["image_id"]].append(_Overlay(annotation, color))
        for detection, is_false in zip(kept_matches.detections, kept_matches.is_false_positive):
            color = _FALSE_POSITIVE_COLOR if is_false else _CORRECT_COLOR
            self.pred_overlays[detection["image_id"]].append(_Overlay(detection, color))

    def render_image(self, image_id: int) -> ImagePair:
        """Render an image that has errors or, if its objects would be too small, the region with
        the most errors."""
        overlays = self.gt_overlays[image_id] + self.pred_overlays[image_id]
        boxes = np.array([mask_utils.toBbox(item.annotation["segmentation"]) for item in overlays])
        median_size = np.median(boxes[:, 2:].max(1))
        region_size = max(median_size * _IMAGE_SIZE / _MIN_OBJECT_SIZE, _IMAGE_SIZE)
        error_boxes = boxes[[not overlay.is_correct for overlay in overlays]]
        centers = error_boxes[:, :2] + error_boxes[:, 2:] / 2
        _, bin_indices, counts = np.unique(
            centers // region_size, axis=0, return_inverse=True, return_counts=True
        )
        center = centers[bin_indices.ravel() == counts.argmax()].mean(0)
        return self._render_region(image_id, center, region_size, _IMAGE_SIZE)

    def render_detail(self, image_id: int, bbox: list[float]) -> ImagePair:
        """Render the surroundings of an XYWH box."""
        corner, size = np.reshape(bbox, (2, 2))
        return self._render_region(image_id, corner + size / 2, 2 * size.max() + 32, _DETAIL_SIZE)

    def _render_region(
        self, image_id: int, center: np.ndarray, region_size: float, output_size: int
    ) -> ImagePair:
        """Render a square of `region_size` image pixels, moved and clipped to lie in the image."""
        rgb = self.read_rgb(image_id)
        image_size = np.array(rgb.shape[1::-1])
        size = np.minimum(region_size, image_size).astype(int)
        corner = (center - size / 2).clip(0, image_size - size).astype(int)
        left, top, right, bottom = box = np.r_[corner, corner + size].tolist()
        scale_factor = output_size / size.max()
        region = _rescale_image(rgb[top:bottom, left:right], scale_factor)
        return ImagePair(
            self._render_overlays(region, self.gt_overlays[image_id], box, scale_factor),
            self._render_overlays(region, self.pred_overlays[image_id], box, scale_factor),
        )

    def _render_overlays(
        self, region: np.ndarray, overlays: list[_Overlay], box: list[int], scale_factor: float
    ) -> str:
        """Draw on `region`, which shows the XYXY `box` of the image. Errors have priority."""
        crops, labels, colors = [], [], []
        for annotation, color in sorted(overlays, key=lambda overlay: overlay.is_correct):
            crop = MaskCrop.from_rle(annotation["segmentation"], box)
            if not crop.area:
                continue
            left = round((crop.left - box[0]) * scale_factor)
            top = round((crop.top - box[1]) * scale_factor)
            pixels = _rescale_image(crop.pixels * np.uint8(255), scale_factor) > 100
            crops.append(MaskCrop(left, top, pixels))
            score = f" {annotation['score']:.0%}" if "score" in annotation else ""
            labels.append(self.coco_gt.cats[annotation["category_id"]]["name"] + score)
            colors.append(color)
        bgr = draw_masks(region, crops, labels, colors)[:, :, ::-1]
        _, jpeg = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, 80])
        return base64.b64encode(jpeg).decode()


def _rescale_image(image: np.ndarray, scale_factor: float) -> np.ndarray:
    size = [max(round(length * scale_factor), 1) for length in image.shape[1::-1]]
    interpolation = cv2.INTER_AREA if scale_factor < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, size, interpolation=interpolation)
