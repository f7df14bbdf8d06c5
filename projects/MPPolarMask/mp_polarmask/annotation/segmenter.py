"""Segments the boxes of many images. Decoding, SAM and polygon tracing overlap on a GPU."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..errors import UserError
from .crops import plan_crops
from .sam import PIXEL_MEAN, Sam
from .tracing import trace_polygons

_MAX_WORKER_COUNT = 8


class BoxImage(NamedTuple):
    read_pixels: Callable[[], np.ndarray]  # returns `(H, W, 3)` uint8 RGB
    boxes: np.ndarray  # (N, 4): XYXY in pixels, inside the image


class BoxMask(NamedTuple):
    polygons: list[np.ndarray]  # COCO's, in pixels. Empty if SAM found nothing in the box.
    predicted_iou: float


class _SamInput(NamedTuple):
    image_index: int
    box_indices: np.ndarray  # (n,)
    pixels: np.ndarray  # (input size, input size, 3)
    boxes: np.ndarray  # (n, 4), in input pixels


@dataclass
class _CropDataset(IterableDataset):
    images: Sequence[BoxImage]
    input_size: int
    keeps_aspect_ratio: bool

    def __iter__(self) -> Iterator[_SamInput | UserError]:
        """An error is an item, because the loader would put a traceback in its message."""
        worker = get_worker_info()
        first_index, step = (worker.id, worker.num_workers) if worker else (0, 1)
        try:
            for index in range(first_index, len(self.images), step):
                yield from self._generate_inputs(index)
        except UserError as error:
            yield error

    def _generate_inputs(self, image_index: int) -> Iterator[_SamInput]:
        image = self.images[image_index]
        pixels = image.read_pixels()
        height, width = pixels.shape[:2]
        for window, box_indices in plan_crops(image.boxes, width, height, self.input_size):
            left, top, right, bottom = window
            crop_size = np.array([right - left, bottom - top])
            scale = self.input_size / (crop_size.max() if self.keeps_aspect_ratio else crop_size)
            size = (crop_size * scale).round().clip(1).astype(int)
            interpolation = cv2.INTER_AREA if (size <= crop_size).all() else cv2.INTER_CUBIC
            resized = cv2.resize(
                pixels[top:bottom, left:right], size.tolist(), interpolation=interpolation
            )
            right_padding, bottom_padding = (self.input_size - size).tolist()
            padded = cv2.copyMakeBorder(
                resized, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT, value=PIXEL_MEAN
            )
            boxes = (image.boxes[box_indices] - [left, top] * 2) * np.tile(size / crop_size, 2)
            yield _SamInput(image_index, box_indices, padded, boxes)


def segment_images(sam: Sam, images: Sequence[BoxImage]) -> Iterator[tuple[int, list[BoxMask]]]:
    """Yield the index of each of `images`, in any order, with a mask for each of its boxes."""
    masks: dict[int, dict[int, BoxMask]] = defaultdict(dict)
    for image_index, box_index, future in _generate_masks(sam, images):
        image_masks = masks[image_index]
        image_masks[box_index] = future.result()
        if len(image_masks) == len(images[image_index].boxes):
            del masks[image_index]
            yield image_index, [image_masks[index] for index in range(len(image_masks))]


def _generate_masks(
    sam: Sam, images: Sequence[BoxImage]
) -> Iterator[tuple[int, int, Future[BoxMask]]]:
    """Yield each box's image index, its index in that image, and its mask."""
    needs_workers = sam.is_on_gpu and len(images) > sam.image_batch_size
    worker_count = min((os.cpu_count() or 1) - 1, _MAX_WORKER_COUNT) if needs_workers else 0
    loader = DataLoader(
        _CropDataset(images, sam.input_size, sam.keeps_aspect_ratio),
        sam.image_batch_size,
        collate_fn=list,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
    )
    # A thread traces up to this many masks while the GPU computes the next ones.
    max_pending_count = 2 * sam.prompt_batch_size if sam.is_on_gpu else 0
    pending: deque[tuple[int, int, Future[BoxMask]]] = deque()
    with ThreadPoolExecutor(1) as executor:
        for batch in loader:
            if isinstance(batch[-1], UserError):
                raise batch[-1]
            boxes = np.concatenate([item.boxes for item in batch])
            batch_indices = np.repeat(range(len(batch)), [len(item.boxes) for item in batch])
            keys = [(item.image_index, int(index)) for item in batch for index in item.box_indices]
            pixels = np.stack([item.pixels for item in batch])
            outputs = sam.predict_logits(pixels, boxes, batch_indices)
            for (image_index, box_index), input_box, (logits, iou) in zip(keys, boxes, outputs):
                logit_box = input_box * len(logits) / sam.input_size
                box = images[image_index].boxes[box_index]
                future = executor.submit(_build_mask, logits, logit_box, box, iou)
                pending.append((image_index, box_index, future))
                if len(pending) > max_pending_count:
                    yield pending.popleft()
        yield from pending


def _build_mask(
    logits: np.ndarray, logit_box: np.ndarray, box: np.ndarray, predicted_iou: float
) -> BoxMask:
    polygons = trace_polygons(logits, logit_box, box)
    return BoxMask(polygons, round(predicted_iou, 3) if polygons else 0.0)
