"""Selects the locations of the dense maps that become detections, by top-k and NMS."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor

from ..config import AUTO, get_option
from ..errors import UserError
from .box_nms import BOX_NMS_FUNCTIONS
from .polar_contours import compute_ray_ends
from .polar_head import DenseMaps
from .polygon_nms import PolygonNms

MAX_DETECTIONS = 100_000  # per image
DEFAULT_MAX_DETECTIONS = 100
_CANDIDATES_PER_DETECTION = 10


@dataclass(frozen=True)
class TopKLimits:
    """Per-image limits of one prediction call. A count of None is unlimited."""

    max_candidates: int | None = None  # before NMS
    max_detections: int | None = None  # after NMS
    score_threshold: Any = None  # Overrides the decoder's score threshold. A tensor during export.
    min_size: float = 0  # In input pixels. Smaller contours may be dropped before refinement.

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        """Read `TOPK_CANDIDATES` and `TEST.DETECTIONS_PER_IMAGE`."""
        counts = cfg.MODEL.MP_POLARMASK.TOPK_CANDIDATES, cfg.TEST.DETECTIONS_PER_IMAGE
        max_candidates, max_detections = (
            count if count != AUTO and count > 0 else None for count in counts
        )
        return cls(max_candidates, max_detections)

    def apply_default_limits(self, default_max_detections: int = DEFAULT_MAX_DETECTIONS) -> Self:
        """Replace each unlimited count with a finite default, as Detectron2's tools expect."""
        max_detections = self.max_detections or default_max_detections
        max_candidates = _CANDIDATES_PER_DETECTION * max(max_detections, DEFAULT_MAX_DETECTIONS)
        return replace(
            self,
            max_candidates=self.max_candidates or max_candidates,
            max_detections=max_detections,
        )

    def iterate_attempts(self) -> Iterator[Self]:
        """Yield increasing limits, to try in order until enough detections pass the threshold.

        With a detection limit but no candidate limit, the top detections are typically among the
        top candidates, so decoding all candidates is seldom necessary.
        """
        count = self.max_detections if self.max_candidates is None else None
        while count and count < MAX_DETECTIONS:
            yield replace(self, max_detections=count).apply_default_limits()
            count = max(2 * count, DEFAULT_MAX_DETECTIONS // 4)
        yield self if self.max_candidates else replace(self, max_detections=None)


@dataclass
class Candidates:
    """The D selected locations of each image. Padding has probability 0."""

    location_indices: Tensor  # (B, D)
    classes: Tensor  # (B, D)
    probabilities: Tensor  # (B, D): of the class
    is_truncated: Tensor  # (): whether any image has reached a limit


class Decoder:
    """Selects candidates by class probability times quality, and holds the NMS settings."""

    @configurable
    def __init__(
        self,
        *,
        candidate_threshold: float = 0.02,
        nms_threshold: float = 0.5,
        nms_boxes: str = "upright",
        mask_nms_threshold: float = 1.0,
        uses_local_maxima: bool = False,
        score_threshold: float = 0.05,
        max_candidates: int | None = None,
        max_detections: int | None = None,
    ) -> None:
        """
        Args:
            candidate_threshold: the minimum class probability.
            nms_threshold: the IoU of box NMS or, for convex hulls, the overlap of mask NMS.
            nms_boxes: "upright" (axis-aligned) or "turned" (rotated), the boxes that NMS compares.
            mask_nms_threshold: the maximum IoU of two final masks of one class. 1 disables it.
            uses_local_maxima: select the 3x3 local maxima of the score instead of applying box NMS.
            score_threshold: the minimum final score, the root of class probability times quality.
            max_candidates, max_detections: the limits of the model's `forward`.
        """
        self.candidate_threshold = candidate_threshold
        self.nms_threshold = nms_threshold
        self.apply_box_nms = get_option("NMS_BOXES", nms_boxes, BOX_NMS_FUNCTIONS)
        self.polygon_nms = PolygonNms(mask_nms_threshold)
        self.uses_local_maxima = uses_local_maxima
        self.score_threshold = score_threshold
        self.limits = TopKLimits(max_candidates, max_detections).apply_default_limits()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        limits = TopKLimits.from_config(cfg)
        return {
            "candidate_threshold": model_cfg.CANDIDATE_THRESH,
            "nms_threshold": model_cfg.NMS_THRESH,
            "nms_boxes": model_cfg.NMS_BOXES,
            "mask_nms_threshold": model_cfg.MASK_NMS_THRESH,
            "uses_local_maxima": model_cfg.ASSEMBLY == "envelope",
            "score_threshold": model_cfg.SCORE_THRESH_TEST,
            "max_candidates": limits.max_candidates,
            "max_detections": limits.max_detections,
        }

    def __call__(self, maps: DenseMaps, image_sizes: Tensor, limits: TopKLimits) -> Candidates:
        """Select candidates within `(B, 2)` image widths and heights, which exclude padding."""
        locations = maps.locations
        threshold = self.get_score_threshold(limits)
        batch_indices = torch.arange(maps.class_logits.shape[0], device=locations.points.device)
        batch_indices = batch_indices[:, None]
        corners = locations.points - locations.strides[:, None] / 2
        quality = maps.quality_logits.sigmoid() * (corners < image_sizes[:, None]).all(-1)
        max_logits = maps.class_logits.amax(-1)
        if self.uses_local_maxima:
            quality = quality * locations.find_local_maxima(max_logits.sigmoid() * quality)

        # A candidate matters only if it may pass the threshold, or suppress one that may.
        min_probability = threshold**2
        may_pass = (max_logits.sigmoid() > min_probability) & (quality > 0)
        min_scores = min_probability * torch.where(may_pass, quality, 1).amin(1, keepdim=True)

        def select_top_k(logits: Tensor, quality: Tensor) -> tuple[Tensor, Tensor]:
            probability = logits.sigmoid()
            scores = (probability * quality * (probability >= self.candidate_threshold)).flatten(1)
            scores = scores * (scores >= min_scores)
            if limits.max_candidates is None:
                return scores.topk(_count_max_per_row(scores > 0), 1)
            return scores.topk(torch.sym_min(limits.max_candidates, scores.shape[1]), 1)

        # The top (location, class) pairs are all at the top locations, which are far fewer to sort.
        scores, location_indices = select_top_k(max_logits, quality)
        logits = maps.class_logits[batch_indices, location_indices]  # (B, K, k)
        if self.uses_local_maxima:
            logits, classes = logits.max(-1)
            probabilities = logits.sigmoid() * (scores > 0)
            is_truncated = (scores[:, -1] > 0).any()
            candidates = Candidates(location_indices, classes, probabilities, is_truncated)
            return _trim_candidates(candidates, threshold)
        scores, pair_indices = select_top_k(logits, quality.gather(1, location_indices)[..., None])
        location_indices = location_indices.gather(1, pair_indices // logits.shape[2])
        classes = pair_indices % logits.shape[2]

        rays = maps.decode_main_rays(batch_indices, location_indices)
        vertices = compute_ray_ends(locations.points[location_indices], rays)
        limit = limits.max_detections or location_indices.shape[1]
        kept_indices = self.apply_box_nms(vertices, classes, scores > 0, self.nms_threshold, limit)
        is_valid = kept_indices >= 0
        kept_indices = kept_indices.clamp(min=0)
        is_truncated = (is_valid[:, -1] | (scores[:, -1] > 0)).any()
        if limits.min_size:
            sizes = (vertices.amax(2) - vertices.amin(2)).amax(-1)
            is_valid &= sizes.gather(1, kept_indices) >= limits.min_size
        kept_logits = logits.flatten(1).gather(1, pair_indices.gather(1, kept_indices))
        candidates = Candidates(
            location_indices=location_indices.gather(1, kept_indices),
            classes=classes.gather(1, kept_indices),
            probabilities=kept_logits.sigmoid() * is_valid,
            is_truncated=is_truncated,
        )
        # Trimming synchronizes with a GPU, which is still cheaper than refining unlimited padding.
        if kept_indices.is_cpu or limits.max_detections is None:
            return _trim_candidates(candidates, threshold)
        return candidates

    def get_score_threshold(self, limits: TopKLimits) -> float:
        return self.score_threshold if limits.score_threshold is None else limits.score_threshold


def validate_detection_count(detection_count: int) -> None:
    """Raise `UserError` if one image's `detection_count` exceeds `MAX_DETECTIONS`."""
    if detection_count > MAX_DETECTIONS:
        raise UserError(
            f"An image has over {MAX_DETECTIONS:,} detections, which is the limit. Raise the score "
            "threshold, or split the image."
        )


def _trim_candidates(candidates: Candidates, score_threshold: float) -> Candidates:
    """Drop the padding, and candidates that cannot reach `score_threshold` even at quality 1."""
    count = _count_max_per_row(candidates.probabilities > score_threshold**2)
    if not torch.compiler.is_exporting():
        validate_detection_count(count)
        # A CPU compiles and caches the refiner's kernels for each distinct count, so round it up.
        multiple = min(max(1 << count.bit_length() >> 4, 1), 16)
        count = min(count + -count % multiple, candidates.location_indices.shape[1])
    order = candidates.probabilities.topk(count, 1).indices
    return Candidates(
        location_indices=candidates.location_indices.gather(1, order),
        classes=candidates.classes.gather(1, order),
        probabilities=candidates.probabilities.gather(1, order),
        is_truncated=candidates.is_truncated,
    )


def _count_max_per_row(flags: Tensor) -> Any:
    """Return the largest number of True values in a row of `(B, K)` flags.

    It is at least 1, because not every runtime supports empty tensors.
    """
    count = flags.sum(1).max().clamp(min=1).item()
    torch._check(count >= 1)
    torch._check(count <= flags.shape[1])
    return count
