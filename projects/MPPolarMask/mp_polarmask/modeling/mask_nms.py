"""Non-maximum suppression of masks that are stored as a flat list of map locations."""

from typing import Any

import torch
from torch import Tensor

from .packed_rois import RoILocations
from .scatter import scatter_max

# A suppressed mask must not suppress others, which takes iterations to converge. After an odd
# number of them, no kept mask is a duplicate.
_ITERATION_COUNT = 3


def apply_mask_nms(
    locations: RoILocations,
    is_in_mask: Tensor,
    scores: Tensor,
    classes: Tensor,
    location_count: int,
    max_overlap: float,
) -> Tensor:
    """Suppress each mask of which higher-scoring masks of its class cover `max_overlap` or more.

    Args:
        locations: P pairs of an instance index and a flat index below `location_count`.
        is_in_mask: `(P,)`, whether the location belongs to that instance's mask.
        scores: `(M,)`. An instance with score 0 is already suppressed.
        classes: `(M,)`.

    Returns:
        `(M,)`, True for the instances to keep. An empty mask is not kept.
    """
    instance_indices = locations.roi_indices
    membership = is_in_mask.float()
    zeros = torch.zeros_like(scores)
    areas = zeros.scatter_add(0, instance_indices, membership)
    order = scores.sort().indices
    ranks = zeros.scatter(0, order, torch.arange(order.shape[0], device=order.device) + 1.0)
    group_indices = classes[instance_indices] * location_count + locations.map_indices
    group_count: Any = (classes.max().item() + 1) * location_count
    torch._check(group_count >= 1)
    keep = scores > 0
    for _ in range(_ITERATION_COUNT):
        kept_ranks = (ranks * keep)[instance_indices] * membership
        max_ranks = scatter_max(kept_ranks, group_indices, group_count, 0)[group_indices]
        is_covered = max_ranks > ranks[instance_indices]
        keep = zeros.scatter_add(0, instance_indices, membership * is_covered) < max_overlap * areas
    return keep
