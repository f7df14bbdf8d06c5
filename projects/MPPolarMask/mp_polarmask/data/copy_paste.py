"""Copy-paste augmentation within one image.

A copy is pasted against another object. Both have the image's appearance, so the model must
separate them by their boundaries. A contour here is one object's `(E, 2, 2)` directed edges.
"""

import cv2
import numpy as np
import torch

from ..ops import PackedEdges
from ..structures import extract_edges
from .annotations import CROWD_CLASS, EdgeAnnotations

_OBJECTS_PER_COPY = 4
_MAX_COPY_COUNT = 10
_MIN_OBJECT_SIZE = 3  # pixels, along the shortest edge of the box
_SCALE_RANGE = (0.7, 1.15)
# Between the centers of a copy and its neighbor. At 1, the ellipses inscribed in their boxes touch.
_DISTANCE_RANGE = (0.5, 0.95)
_MAX_OCCLUDED_FRACTION = 0.5  # of any object
# Samples per pixel and axis at which an occluded contour is retraced. An odd value keeps the new
# edges off the pixel centers.
_SUPERSAMPLING = 3


def paste_copies(
    image: np.ndarray, annotations: EdgeAnnotations
) -> tuple[np.ndarray, EdgeAnnotations]:
    """Paste scaled copies of random objects next to others, and remove what the copies occlude.

    The arguments are not modified.
    """
    image_size = np.array(image.shape[1::-1])
    boxes = annotations.to_masks(*image.shape[:2]).get_bounding_boxes().tensor.numpy()
    sizes = boxes[:, 2:] - boxes[:, :2]
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    is_candidate = (annotations.classes != CROWD_CLASS) & (sizes.min(1) >= _MIN_OBJECT_SIZE)
    candidates = np.flatnonzero(is_candidate & ~annotations.is_box)
    if not len(candidates):
        return image, annotations
    originals = [annotations.edges[annotations.instance_indices == i] for i in range(len(boxes))]
    contours = list(originals)
    classes = list(annotations.classes)
    canvas = image.copy()
    for _ in range(min(1 + len(candidates) // _OBJECTS_PER_COPY, _MAX_COPY_COUNT)):
        source, neighbor = np.random.choice(candidates, 2)
        if (
            _apply_occlusion(originals[:source] + originals[source + 1 :], originals[source])
            is None
        ):
            continue  # It contains another object, such as a nucleus, which would be unannotated.
        scale = np.random.uniform(*_SCALE_RANGE)
        angle = np.random.uniform(0, 2 * np.pi)
        radii = np.random.uniform(*_DISTANCE_RANGE) * (sizes[neighbor] + scale * sizes[source]) / 2
        center = centers[neighbor] + radii * [np.cos(angle), np.sin(angle)]
        shift = center.clip(0, image_size) - scale * centers[source]
        pasted_contour = originals[source] * scale + shift
        if (visible_contours := _apply_occlusion(contours, pasted_contour)) is not None:
            _paste_pixels(canvas, image, pasted_contour, scale, shift)
            contours = [*visible_contours, pasted_contour]
            classes.append(classes[source])
    instance_indices = np.repeat(np.arange(len(contours)), list(map(len, contours)))
    is_box = np.pad(annotations.is_box, (0, len(contours) - len(originals)))
    annotations = EdgeAnnotations(
        np.concatenate(contours), instance_indices, np.array(classes), is_box
    )
    return canvas, annotations.clip_to_image(*image_size)


def _apply_occlusion(contours: list[np.ndarray], occluder: np.ndarray) -> list[np.ndarray] | None:
    """Return each contour minus `occluder`, or None if one loses over `_MAX_OCCLUDED_FRACTION`."""
    occluder_box = _compute_pixel_box(occluder)
    visible_contours = list(contours)
    for index, contour in enumerate(contours):
        if not len(contour):
            continue
        box = _compute_pixel_box(contour)
        if not ((box[:2] < occluder_box[2:]).all() and (box[2:] > occluder_box[:2]).all()):
            continue
        mask = _rasterize_contour(contour, box)
        visible_mask = mask & ~_rasterize_contour(occluder, box)
        area = np.count_nonzero(mask)
        visible_area = np.count_nonzero(visible_mask)
        if visible_area < (1 - _MAX_OCCLUDED_FRACTION) * area:
            return None
        if visible_area < area:
            visible_contours[index] = extract_edges([visible_mask])[0] / _SUPERSAMPLING + box[:2]
    return visible_contours


def _paste_pixels(
    canvas: np.ndarray, image: np.ndarray, contour: np.ndarray, scale: float, shift: np.ndarray
) -> None:
    """Blend `image`, scaled and then shifted, into `canvas` inside `contour`, with antialiasing."""
    box = _compute_pixel_box(contour).clip(0, np.tile(image.shape[1::-1], 2))
    left, top, right, bottom = box
    if right <= left or bottom <= top:
        return
    size = (right - left, bottom - top)
    # OpenCV's integer coordinates are pixel centers.
    matrix = np.c_[scale * np.eye(2), shift - box[:2] + (scale - 1) / 2]
    pixels = cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    mask = _rasterize_contour(contour, box).astype(np.float32)
    alpha: np.ndarray = cv2.resize(mask, size, interpolation=cv2.INTER_AREA)
    region = canvas[top:bottom, left:right]
    region[:] = cv2.blendLinear(pixels, region, alpha, 1 - alpha)


def _rasterize_contour(contour: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the bool mask inside `box`, at `_SUPERSAMPLING` times the image's resolution."""
    width, height = ((box[2:] - box[:2]) * _SUPERSAMPLING).tolist()
    edges = torch.from_numpy(contour).float().view(-1, 4)
    return PackedEdges.rasterize_instance(edges, box.tolist(), height, width).numpy()


def _compute_pixel_box(contour: np.ndarray) -> np.ndarray:
    """Return the smallest integer XYXY box that contains `contour`."""
    return np.r_[np.floor(contour.min((0, 1))), np.ceil(contour.max((0, 1)))].astype(int)
