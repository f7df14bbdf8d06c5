"""Non-maximum suppression of the final masks of a model whose masks are unions of polygons."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..ops import sample_polygons
from .polar_contours import compute_bounding_boxes

# Detections are sorted along an axis, and compared with this many on either side. The axis is
# oblique, so that the rows and columns of a regular layout do not collapse onto one position.
_NEIGHBOR_RADIUS = 128
_AXIS_SLOPE = 0.618
# Of those neighbors, the masks of this many with the highest box IoU are compared.
_PAIRS_PER_DETECTION = 4
_MIN_BOX_IOU = 0.25
# Coprime, because a thin object lies along its box's diagonal, where a square grid would alias.
_SAMPLE_ROWS = 31
_SAMPLE_COLUMNS = 48
_CHUNK_SIZE = 4096  # detections or pairs; bounds the memory


@dataclass(frozen=True)
class PolygonNms:
    """Suppresses a detection whose mask IoU with a higher-scoring one of its class exceeds
    `max_iou`. A limit of 1 disables it.

    Time and memory are linear in the detection count, and no value is read from a GPU.
    """

    max_iou: float = 1.0

    def suppress_scores(
        self,
        polygons: Tensor,
        scores: Tensor,
        classes: Tensor,
        image_sizes: Tensor,
        score_threshold: Any,
    ) -> Tensor:
        """Return `scores` with 0 for each duplicate.

        Args:
            polygons: `(B, D, P, V, 2)`, parts of one orientation.
            scores: `(B, D)`. Those up to `score_threshold` are ignored.
            classes: `(B, D)`.
            image_sizes: `(B, 2)`, the width and height to which the masks are clipped.
            score_threshold: a float, or a scalar tensor during export.
        """
        if self.max_iou >= 1:
            return scores
        boxes = compute_bounding_boxes(polygons.flatten(2, 3)).clamp(min=0)
        boxes = boxes.minimum(image_sizes.repeat(1, 2)[:, None].float())
        valid_scores = torch.where(scores > score_threshold, scores, 0)
        first, second, is_pair = _find_pairs(boxes, valid_scores, classes)
        if is_pair.is_cpu:  # On a GPU, counting the pairs would synchronize.
            if torch.compiler.is_exporting():  # Not every runtime takes empty tensors.
                is_listed = is_pair | (torch.arange(is_pair.shape[0]) == 0)
                pair_indices = is_listed.nonzero()[:, 0]
                torch._check(pair_indices.shape[0] >= 1)
            elif not len(pair_indices := is_pair.nonzero()[:, 0]):
                return scores
            first, second, is_pair = (pairs[pair_indices] for pairs in (first, second, is_pair))

        ious = _compute_mask_ious(polygons.flatten(0, 1), boxes.flatten(0, 1), first, second)
        is_duplicate = is_pair & (ious > self.max_iou)
        counts = torch.zeros_like(scores).flatten().scatter_add(0, first, is_duplicate.float())
        return torch.where(counts.view_as(scores) > 0, 0, scores)


def _find_pairs(boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pair each detection with the higher-scoring ones of its class whose `(B, D, 4)` boxes
    overlap it most.

    Returns:
        Flat indices of the lower-scoring and of the higher-scoring detection of a fixed number of
        pairs per detection, and whether each pair is valid and not padding.
    """
    batch_size, count = scores.shape
    device = scores.device
    left, top, right, bottom = boxes.unbind(-1)
    positions = torch.where(scores > 0, left + right + _AXIS_SLOPE * (top + bottom), -1)
    image_starts = torch.arange(batch_size, device=device)[:, None] * count
    order = (positions.sort(1).indices + image_starts).flatten()
    areas = (right - left) * (bottom - top)
    fields = [left, top, right, bottom, areas, scores, classes.float()]
    table = torch.stack(fields).flatten(1).index_select(1, order)  # (7, B * D)

    radius = _NEIGHBOR_RADIUS
    if not torch.compiler.is_exporting():
        radius = min(radius, max(count - 1, _PAIRS_PER_DETECTION))
    offsets = torch.arange(-radius, radius + 1, device=device)
    all_ranks = torch.arange(order.shape[0], device=device)
    all_starts = image_starts.expand(-1, count).flatten()
    chunks = []
    for ranks, starts in zip(_split_chunks(all_ranks), _split_chunks(all_starts[:, None])):
        unclipped = ranks[:, None] + offsets
        neighbors = unclipped.maximum(starts).minimum(starts + (count - 1))
        first = table.index_select(1, ranks)[..., None]
        second = table.index_select(1, neighbors.flatten()).unflatten(1, neighbors.shape)
        width, height = (first[2:4].minimum(second[2:4]) - first[:2].maximum(second[:2])).relu()
        first_area, first_score, first_class = first[4:]
        second_area, second_score, second_class = second[4:]
        intersections = width * height
        ious = intersections / (first_area + second_area - intersections).clamp(min=1e-6)
        is_better = (second_score > first_score) | ((second_score == first_score) & (offsets < 0))
        is_candidate = is_better & (neighbors == unclipped) & (first_score > 0)
        is_candidate = is_candidate & (first_class == second_class)
        ious, columns = torch.where(is_candidate, ious, 0).topk(_PAIRS_PER_DETECTION, 1)
        chunks.append((neighbors.gather(1, columns), ious > _MIN_BOX_IOU))
    neighbors, is_pair = map(torch.cat, zip(*chunks))
    repeated_order = order[:, None].expand_as(neighbors)
    return repeated_order.flatten(), order[neighbors.flatten()], is_pair.flatten()


def _compute_mask_ious(polygons: Tensor, boxes: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Estimate the mask IoU of each pair of indices, on a grid over the union of its boxes."""
    ious = []
    for pairs in _split_chunks(torch.stack([first, second], 1)):
        pair_boxes = boxes[pairs]  # (M, 2, 4)
        low = pair_boxes[..., :2].amin(1)
        high = pair_boxes[..., 2:].amax(1).maximum(low + 1)
        windows = torch.cat([low, high], 1)
        first_masks, second_masks = (
            sample_polygons(polygons[indices], windows, _SAMPLE_ROWS, _SAMPLE_COLUMNS).flatten(1)
            for indices in pairs.unbind(1)
        )
        intersections = (first_masks & second_masks).float().sum(1)
        ious.append(intersections / (first_masks | second_masks).float().sum(1).clamp(min=1))
    return torch.cat(ious)


def _split_chunks(values: Tensor) -> tuple[Tensor, ...]:
    return (values,) if torch.compiler.is_exporting() else values.split(_CHUNK_SIZE)
