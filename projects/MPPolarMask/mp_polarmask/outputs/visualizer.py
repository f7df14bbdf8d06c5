"""Draws masks, captions, rays and embeddings."""

import colorsys
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from ..structures.mask_crop import MaskCrop, iterate_mask_crops
from .captions import CaptionTarget, Color, draw_captions, find_anchor

_OPACITY = 0.45
# Of an instance's main polar contour, then of its four auxiliary ones.
_RAY_COLORS = [(255, 255, 255), (255, 64, 64), (64, 224, 64), (64, 160, 255), (255, 208, 0)]
_SUBPIXEL_BITS = 4


def draw_instances(
    rgb: np.ndarray,
    instances: Instances,
    class_names: Sequence[str],
    rays: bool = False,
    captions: bool = True,
) -> np.ndarray:
    """Return a copy of the `(H, W, 3)` uint8 image `rgb` with the predictions drawn on it.

    Args:
        instances: with `pred_masks` or `pred_rles`. `track_ids`, if present, select the colors.
        rays: whether to draw the rays from `pred_centers` to `pred_ray_ends`.
        captions: whether to show class names and scores. An object that has no space for its name
            shows its track id, or else its 1-based index.
    """
    names = [class_names[index] for index in instances.pred_classes.tolist()]
    identifiers = [str(index + 1) for index in range(len(instances))]
    colors = None
    if instances.has("track_ids"):
        track_ids = instances.track_ids.tolist()
        identifiers = [f"#{track_id}" for track_id in track_ids]
        names = [f"{identifier} {name}" for identifier, name in zip(identifiers, names)]
        colors = list(map(_generate_color, track_ids))
    labels = [f"{name} {score:.0%}" for name, score in zip(names, instances.scores.tolist())]
    image = draw_masks(
        rgb, iterate_mask_crops(instances), labels if captions else [], colors, names, identifiers
    )
    if rays:
        centers = instances.pred_centers.cpu().numpy()
        _draw_rays(image, centers, instances.pred_ray_ends.cpu().numpy())
    return image


def draw_masks(
    rgb: np.ndarray,
    crops: Iterable[MaskCrop],
    labels: Sequence[str],
    colors: Sequence[Color] | None = None,
    short_labels: Sequence[str] = (),
    identifiers: Sequence[str] = (),
) -> np.ndarray:
    """Return a copy of `rgb` with the masks and their captions. Earlier masks are on top.

    Args:
        labels: the caption of each mask, in order of priority. Empty: no captions.
        short_labels: shown where a label does not fit.
        identifiers: shown where neither fits. Space is reserved for all of them first.
    """
    boxes = []
    contours = []
    interiors = {}  # the area and anchor of each mask that is not empty, by index
    for index, crop in enumerate(crops):
        mask = np.ascontiguousarray(crop.pixels).view(np.uint8)
        boxes.append(crop.box)
        contours.append(_find_contours(mask, crop.left, crop.top))
        if labels and contours[-1]:
            interiors[index] = crop.area, find_anchor(mask, crop.left, crop.top)
    image = rgb.copy()
    if not boxes:
        return image
    colors = colors or list(map(_generate_color, range(len(boxes))))
    box_array = np.array(boxes)
    median_size = float(np.median((box_array[:, 2:] - box_array[:, :2]).max(1)))
    line_width = min(_compute_line_width(rgb), max(round(median_size / 30), 1))
    # Filling is much cheaper than alpha blending, so all masks are blended in one pass.
    for index in reversed(range(len(boxes))):
        cv2.fillPoly(image, contours[index], colors[index])
    cv2.addWeighted(image, _OPACITY, np.ascontiguousarray(rgb), 1 - _OPACITY, 0, image)
    for index in reversed(range(len(boxes))):
        cv2.polylines(image, contours[index], True, colors[index], line_width)
    targets = [
        CaptionTarget(
            texts=[labels[index], *short_labels[index : index + 1]],
            identifier=identifiers[index] if identifiers else "",
            box=boxes[index],
            contours=contours[index],
            area=area,
            anchor=anchor,
            color=colors[index],
        )
        for index, (area, anchor) in interiors.items()
    ]
    if targets:
        font_size = max(10, min(max(image.shape) // 55, round(median_size / 2)))
        draw_captions(image, targets, font_size)
    return image


def draw_embedding(embeddings: Tensor, height: int, width: int) -> np.ndarray:
    """Return a `(height, width, 3)` uint8 image of the first three principal components of
    `(h, w, D)` embeddings."""
    centered = embeddings.flatten(0, 1).cpu() - embeddings.mean((0, 1)).cpu()
    eigenvectors = torch.linalg.eigh(centered.T @ centered).eigenvectors
    components = centered @ eigenvectors[:, [-1, -2, -min(3, embeddings.shape[2])]]
    colors = (components / (2 * components.square().mean(0).sqrt() + 1e-6)).tanh() * 127 + 128
    return cv2.resize(colors.view(*embeddings.shape[:2], 3).byte().numpy(), (width, height))


def _find_contours(mask: np.ndarray, left: int, top: int) -> Sequence[np.ndarray]:
    if not mask.size:
        return ()
    return cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top))[0]


def _generate_color(index: int) -> Color:
    """Step the hue by the golden ratio, which gives consecutive indices distinct colors."""
    hue = (0.55 + 0.618 * index) % 1
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.75, 1))


def _compute_line_width(image: np.ndarray) -> int:
    return max(1, round(max(image.shape) / 600))


def _draw_rays(image: np.ndarray, centers: np.ndarray, ray_ends: np.ndarray) -> None:
    """Draw in place, from `(N, contours, 2)` centers to `(N, contours, rays, 2)` ends."""
    line_width = _compute_line_width(image)
    subpixels = 2**_SUBPIXEL_BITS
    segments = np.stack([np.broadcast_to(centers[:, :, None], ray_ends.shape), ray_ends], -2)
    segments = ((segments - 0.5) * subpixels).clip(-(2**24), 2**24).round().astype(np.int32)
    layers = list(zip(segments.swapaxes(0, 1), _RAY_COLORS))
    for rays, color in layers:
        lines = list(rays.reshape(-1, 2, 2))
        cv2.polylines(image, lines, False, color, line_width, cv2.LINE_AA, _SUBPIXEL_BITS)
    for rays, color in layers:
        for center in rays[:, 0, 0].tolist():
            for relative_radius, fill in [(4, (0, 0, 0)), (3, color)]:
                radius = relative_radius * line_width * subpixels
                cv2.circle(image, center, radius, fill, cv2.FILLED, cv2.LINE_AA, _SUBPIXEL_BITS)
