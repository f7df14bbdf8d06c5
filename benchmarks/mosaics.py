"""Builds large annotated images from the small images of a dataset."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pycocotools.coco import COCO

from mp_polarmask.structures.mask_crop import MaskCrop


@dataclass
class AnnotatedImage:
    bgr: np.ndarray  # (H, W, 3), uint8
    objects: list[tuple[int, MaskCrop]]  # category ID and mask

    def to_coco(self, category_ids: list[int]) -> COCO:
        """Return a ground truth with this one image, whose ID is 1."""
        height, width = self.bgr.shape[:2]
        annotations = [
            {
                "id": annotation_id,
                "image_id": 1,
                "category_id": category_id,
                "iscrowd": 0,
                "area": crop.area,
                "segmentation": crop.to_rle(height, width),
                "bbox": [crop.left, crop.top, *crop.pixels.shape[::-1]],
            }
            for annotation_id, (category_id, crop) in enumerate(self.objects, 1)
        ]
        dataset: Any = {
            "images": [{"id": 1, "height": height, "width": width}],
            "categories": [
                {"id": category_id, "name": category_id} for category_id in category_ids
            ],
            "annotations": annotations,
        }
        coco_gt = COCO()
        coco_gt.dataset = dataset
        coco_gt.createIndex()
        return coco_gt


Layout = dict[tuple[int, int], AnnotatedImage]  # The keys are (left, top) in pixels.


def read_annotated_images(annotation_path: Path, max_size: int) -> list[AnnotatedImage]:
    """Read a COCO file next to an `images` directory, without its crowd regions. Each image is
    cropped to its top-left square of `max_size` pixels."""
    coco_gt = COCO(annotation_path)
    images = []
    for image_id, image_info in coco_gt.imgs.items():
        bgr: Any = cv2.imread(str(annotation_path.parent / "images" / image_info["file_name"]))
        objects = []
        for annotation in coco_gt.imgToAnns[image_id]:
            mask = np.ascontiguousarray(coco_gt.annToMask(annotation)[:max_size, :max_size])
            left, top, width, height = cv2.boundingRect(mask)
            if width and not annotation.get("iscrowd"):
                crop = MaskCrop(left, top, mask[top : top + height, left : left + width] > 0)
                objects.append((annotation["category_id"], crop))
        images.append(AnnotatedImage(bgr[:max_size, :max_size], objects))
    return images


def build_mosaic(layout: Layout, size: int, padding_value: int = 0) -> AnnotatedImage:
    """Paste the images of `layout` into a square of `size` pixels, and clip them to it."""
    mosaic = AnnotatedImage(np.full((size, size, 3), padding_value, np.uint8), [])
    for (left, top), image in layout.items():
        height, width = image.bgr.shape[:2]
        region = mosaic.bgr[top : top + height, left : left + width]
        region[:] = image.bgr[: region.shape[0], : region.shape[1]]
        for category_id, crop in image.objects:
            shifted = MaskCrop(crop.left + left, crop.top + top, crop.pixels)
            clipped = shifted.clip_to_box([0, 0, size, size])
            if clipped.area:
                mosaic.objects.append((category_id, clipped))
    return mosaic


def sample_grid_layout(
    images: list[AnnotatedImage], row_count: int, rng: np.random.Generator, offset: int = 0
) -> Layout:
    """Fill a square grid at (`offset`, `offset`) with `images`, each about equally often."""
    stride = min(max(image.bgr.shape[:2]) for image in images)
    indices = np.resize(rng.permutation(len(images)), row_count**2)
    return {
        (offset + stride * column, offset + stride * row): images[index]
        for (row, column), index in zip(np.ndindex(row_count, row_count), indices)
    }


def enlarge_image(image: np.ndarray, ratio: int, rng: np.random.Generator) -> np.ndarray:
    """Upsample `image` by `ratio`, and add the sensor noise that interpolated pixels lack."""
    image = cv2.resize(image, None, None, ratio, ratio, cv2.INTER_CUBIC)
    return cv2.add(image, rng.integers(6, size=image.shape, dtype=np.uint8))
