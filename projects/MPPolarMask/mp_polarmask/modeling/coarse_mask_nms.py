"""Rescoring, class voting and NMS of convex hull candidates, by their masks on a coarse grid.

Many locations on an object predict that object. Box NMS cannot distinguish those duplicates from
a neighbor that the object winds around.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .mask_head import EmbeddingMaskHead, Seeds
from .mask_nms import apply_mask_nms
from .packed_rois import compute_integer_boxes, find_positive_locations, pack_rois
from .polar_contours import PolarContours, compute_bounding_boxes
from .polar_head import DenseMaps
from .scatter import scatter_sum


class CoarseNmsResult(NamedTuple):
    squared_scores: Tensor  # (M,): multiplied by the squared expected IoU, and 0 for a duplicate
    classes: Tensor  # (M,): the argmax of the class probabilities summed over each mask
    seeds: Seeds  # averaged with the mean embedding of each mask


def apply_coarse_mask_nms(
    mask_head: EmbeddingMaskHead,
    phi_map: Tensor,
    maps: DenseMaps,
    seeds: Seeds,
    contours: PolarContours,
    polygons: Tensor,
    squared_scores: Tensor,
    max_overlap: float,
) -> CoarseNmsResult:
    """Predict the masks of M candidates on the finest pyramid level, and update the candidates.

    Args:
        polygons: `(M, P, V, 2)`, whose boxes bound the masks.
        squared_scores: `(M,)`, class probability times quality.
        max_overlap: the fraction of a mask that, if covered by higher-scoring masks of its class,
            makes it a duplicate.
    """
    stride, height, width = maps.locations.levels[0]
    # Max pooling preserves objects that are thinner than the stride.
    foreground, argmax_coordinates = _pool_max_with_coordinates(
        mask_head.compute_foreground_map(phi_map), height, width, stride // mask_head.stride
    )
    rois = pack_rois(
        compute_integer_boxes(
            compute_bounding_boxes(polygons.flatten(1, 2)) / stride, height, width
        )
    )
    foreground_logits, locations = find_positive_locations(foreground, seeds.batch_indices, rois)

    # These have one element for each of the P foreground locations of all RoIs.
    roi_indices = locations.roi_indices
    coordinates = argmax_coordinates.flatten(0, 2)[locations.map_indices, None]
    roi_seeds = seeds[roi_indices]
    roi_contours = PolarContours(contours.centers[roi_indices], contours.rays[roi_indices])
    embeddings, _ = mask_head.gather_embeddings(phi_map, roi_seeds.batch_indices, coordinates)
    prior_logits = mask_head.compute_prior_logits(
        roi_contours, roi_contours.rays[:, 0].mean(-1), (coordinates + 0.5) * mask_head.stride
    )
    affinities = mask_head.compute_affinity_logits(roi_seeds, embeddings, prior_logits)[:, 0]
    probabilities = affinities.sigmoid() * (foreground_logits[locations.packed_indices] > 0)
    is_in_mask = probabilities > 0.5
    membership = is_in_mask.float()[:, None]  # (P, 1)

    def sum_per_roi(values: Tensor) -> Tensor:
        return scatter_sum(values, roi_indices, squared_scores.shape[0])

    intersections = sum_per_roi(probabilities[:, None] * membership)[:, 0]
    unions = sum_per_roi(probabilities[:, None].maximum(membership))[:, 0]
    expected_ious = intersections / unions.clamp(min=1)
    squared_scores = squared_scores * expected_ious**2

    location_indices = locations.coordinates[:, 1] * width + locations.coordinates[:, 0]
    class_probabilities = maps.class_logits[roi_seeds.batch_indices, location_indices].sigmoid()
    classes = sum_per_roi(class_probabilities * membership).argmax(1)

    keep = apply_mask_nms(
        locations, is_in_mask, squared_scores, classes, foreground.numel(), max_overlap
    )
    areas = sum_per_roi(membership)
    mean_psi = sum_per_roi(embeddings.psi[:, 0] * membership) / areas.clamp(min=1)
    seeds = replace(seeds, psi=(seeds.psi + mean_psi) / 2)
    return CoarseNmsResult(squared_scores * keep, classes, seeds)


def _pool_max_with_coordinates(
    logits: Tensor, height: int, width: int, factor: int
) -> tuple[Tensor, Tensor]:
    """Max-pool `(B, height * factor, width * factor)` logits.

    Returns:
        The `(B, height, width)` maxima, and their `(B, height, width, 2)` x and y in `logits`.
    """
    blocks = logits.reshape(logits.shape[0], height, factor, width, factor).transpose(2, 3)
    maxima, indices = blocks.flatten(3).max(-1)
    x, y = (torch.arange(size, device=logits.device) * factor for size in (width, height))
    y_offsets = indices // factor
    return maxima, torch.stack([x + indices - y_offsets * factor, y[:, None] + y_offsets], -1)
