"""Assigns feature locations to ground-truth instances.

Tensor shapes do not depend on tensor values, so no assigner synchronizes with a GPU.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import torch
from torch import Tensor

from .feature_locations import FeatureLocations
from .ground_truth import GroundTruth, sample_masks_on_grid
from .losses import compute_polar_iou
from .polar_contours import fit_rays_to_boxes
from .polar_head import DenseMaps
from .scatter import scatter_max

_CANDIDATES_PER_LEVEL = 9  # 3x3
_MIN_RELATIVE_COVERAGE = 0.45  # of the instance's coverage of its best location
_MAX_BOX_DISTANCE = 8  # From a location to the farthest box edge, in strides of its level.


@dataclass
class Positives:
    """M pairs of a location and the instance that it is trained to predict."""

    gt_indices: Tensor  # (M,)
    batch_indices: Tensor  # (M,)
    location_indices: Tensor  # (M,)
    is_valid: Tensor  # (M,): False for padding
    sampling_weights: Tensor | None = None  # (M,); None is uniform

    def select_instances(self, is_selected: Tensor) -> "Positives":
        """Turn the pairs into padding whose instance is False in the `(G,)` `is_selected`."""
        return replace(self, is_valid=self.is_valid & is_selected[self.gt_indices])

    def sample_subset(self, max_count: int) -> "Positives":
        """Sample up to `max_count` pairs without replacement, valid ones first."""
        if len(self.is_valid) <= max_count:
            return self
        random_keys = torch.rand_like(self.is_valid, dtype=torch.float32)
        if self.sampling_weights is not None:
            random_keys = random_keys ** (1 / self.sampling_weights)
        indices = (random_keys + self.is_valid).topk(max_count).indices
        fields = (self.gt_indices, self.batch_indices, self.location_indices, self.is_valid)
        return Positives(*(field[indices] for field in fields))


def assign_static(maps: DenseMaps, ground_truth: GroundTruth) -> Positives:
    """Apply PolarMask's rule: an instance's size selects the level, and the smallest box has
    priority at a location."""
    locations = maps.locations
    boxes = ground_truth.boxes
    candidates, is_valid = _find_candidates(locations, ground_truth)
    points = locations.points[candidates]
    strides = locations.strides[candidates]
    distances = (boxes.view(-1, 1, 2, 2) - points[:, :, None]).abs().amax((2, 3))
    is_valid &= (distances <= _MAX_BOX_DISTANCE * strides) | (strides == locations.levels[-1][0])
    is_valid &= (distances > _MAX_BOX_DISTANCE / 2 * strides) | (strides == locations.levels[0][0])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1, keepdim=True)
    match_quality = torch.where(is_valid, -areas, -math.inf)
    # An instance's valid candidates can lie on two levels, but never on three.
    count = 2 * _CANDIDATES_PER_LEVEL
    return _select_positives(maps, ground_truth, candidates, match_quality, count)


def assign_dynamic(maps: DenseMaps, ground_truth: GroundTruth) -> Positives:
    """Assign the nine candidates, on any level, that best predict an instance's rays and class."""
    candidates, is_valid = _find_candidates(maps.locations, ground_truth)
    batch_indices = ground_truth.batch_indices[:, None]
    rays = maps.decode_main_rays(batch_indices, candidates)
    gt_indices = torch.arange(len(ground_truth), device=candidates.device)
    origins = maps.locations.points[candidates]
    gt_rays = ground_truth.masks.cast_rays(gt_indices, origins, rays.shape[-1]).farthest
    if ground_truth.is_box is not None:
        fitted_rays = fit_rays_to_boxes(origins, rays, ground_truth.boxes[:, None])
        gt_rays = torch.where(ground_truth.is_box[:, None, None], fitted_rays, gt_rays)
    logits = maps.class_logits[batch_indices, candidates, ground_truth.classes[:, None]]
    match_quality = compute_polar_iou(rays, gt_rays) ** 4 * logits.sigmoid().sqrt()
    match_quality = torch.where(is_valid, match_quality, -math.inf)
    return _select_positives(maps, ground_truth, candidates, match_quality, _CANDIDATES_PER_LEVEL)


def assign_covering(maps: DenseMaps, ground_truth: GroundTruth) -> Positives:
    """Assign each location of the finest level to the instance that covers it best, if any."""
    stride, height, width = maps.locations.levels[0]
    location_count = height * width
    gt_count = len(ground_truth)
    batch_indices = ground_truth.batch_indices
    device = batch_indices.device
    if not gt_count:
        return Positives(batch_indices, batch_indices, batch_indices, batch_indices > 0)

    # (G, location_count): how many of a location's 4x4 sample points lie in each mask
    samples = sample_masks_on_grid(ground_truth.masks, stride // 4, 4 * height, 4 * width)
    coverage = samples.view(torch.uint8).unflatten(1, (height, 4)).sum(2, dtype=torch.uint8)
    coverage = reduce(add, (coverage[..., offset::4] for offset in range(4))).flatten(1).float()
    # An instance that contains no sample point still covers the location of its center.
    x, y = (ground_truth.centers / stride).long().unbind(1)
    center_indices = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    coverage.scatter_add_(1, center_indices[:, None], coverage.new_full((gt_count, 1), 0.1))
    max_coverage = coverage.amax(1, keepdim=True)
    is_covered = coverage >= _MIN_RELATIVE_COVERAGE * max_coverage
    # Smaller instances have priority. Otherwise a thin one inside a large one gets no location.
    areas = coverage.sum(1, keepdim=True)
    match_quality = (coverage * is_covered * 1024 / max_coverage / areas**0.25).long()

    # One integer encodes the quality and the instance index, so the maximum is also an argmax.
    keys = match_quality * gt_count + torch.arange(gt_count, device=device)[:, None]
    max_keys = keys.new_zeros(len(maps.class_logits), location_count)
    max_keys.scatter_reduce_(0, batch_indices[:, None].expand_as(keys), keys, "amax")
    gt_indices = (max_keys % gt_count).flatten()
    is_valid = (max_keys >= gt_count).flatten()
    positive_counts = coverage.new_zeros(gt_count).index_add_(0, gt_indices, is_valid.float())
    flat_indices = torch.arange(len(gt_indices), device=device)
    return Positives(
        gt_indices=gt_indices,
        batch_indices=flat_indices // location_count,
        location_indices=flat_indices % location_count,
        is_valid=is_valid,
        sampling_weights=positive_counts[gt_indices].clamp(min=1).rsqrt(),
    )


ASSIGNERS = {"static": assign_static, "dynamic": assign_dynamic, "covering": assign_covering}


def _find_candidates(
    locations: FeatureLocations, ground_truth: GroundTruth
) -> tuple[Tensor, Tensor]:
    """Find the 3x3 locations around each instance's center of mass on every level.

    Returns:
        `(G, 9 * levels)` location indices, and whether each is inside the map and the box.
    """
    neighbors = torch.arange(_CANDIDATES_PER_LEVEL, device=ground_truth.centers.device)
    level_candidates, is_on_map = [], []
    start = 0
    for stride, height, width in locations.levels:
        nearest = (ground_truth.centers / stride).long()
        x = nearest[:, :1].clamp(0, width - 1) + neighbors % 3 - 1
        y = nearest[:, 1:].clamp(0, height - 1) + neighbors // 3 - 1
        is_on_map.append((x >= 0) & (x < width) & (y >= 0) & (y < height))
        level_candidates.append((start + y * width + x) * is_on_map[-1])
        start += height * width
    candidates = torch.cat(level_candidates, 1)
    points = locations.points[candidates]
    boxes = ground_truth.boxes[:, None]
    is_in_box = ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(-1)
    is_valid = torch.cat(is_on_map, 1) & is_in_box
    # An instance that is too small to contain a location's center keeps the nearest location.
    is_valid[:, _CANDIDATES_PER_LEVEL // 2].fill_(True)
    return candidates, is_valid


def _select_positives(
    maps: DenseMaps,
    ground_truth: GroundTruth,
    candidates: Tensor,
    match_quality: Tensor,
    count: int,
) -> Positives:
    """Select each instance's `count` best candidates. At a shared location, the best match is kept.

    Args:
        candidates: `(G, K)` location indices.
        match_quality: `(G, K)`, and -inf for an invalid candidate.
    """
    total_count = maps.quality_logits.numel()
    flat_indices = ground_truth.batch_indices[:, None] * maps.quality_logits.shape[1] + candidates
    gt_indices = torch.arange(len(ground_truth), device=candidates.device)[:, None]

    def match_top_k(quality: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's top columns, and whether the row is the best match at each."""
        quality, columns = quality.topk(min(count, quality.shape[1]), 1)
        indices = flat_indices.gather(1, columns)
        max_quality = scatter_max(quality, indices, total_count, -math.inf)[indices]
        is_best = (quality > -math.inf) & (quality == max_quality)
        ranks = torch.where(is_best, gt_indices, -1)  # The higher instance index breaks a tie.
        return columns, is_best & (ranks == scatter_max(ranks, indices, total_count, -1)[indices])

    columns, is_matched = match_top_k(match_quality)
    # An instance without a match, as when two have the same center, retries on the free locations.
    has_match = is_matched.any(1, keepdim=True)
    match_flags = scatter_max(is_matched.long(), flat_indices.gather(1, columns), total_count, 0)
    is_excluded = has_match | (match_flags[flat_indices] > 0)
    retry_columns, is_retry_matched = match_top_k(match_quality.masked_fill(is_excluded, -math.inf))
    columns = torch.where(has_match, columns, retry_columns)
    positive_gt_indices = gt_indices.expand_as(columns).flatten()
    return Positives(
        gt_indices=positive_gt_indices,
        batch_indices=ground_truth.batch_indices[positive_gt_indices],
        location_indices=candidates.gather(1, columns).flatten(),
        is_valid=(is_matched | is_retry_matched).flatten(),
    )
