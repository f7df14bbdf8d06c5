"""Iterative refinement of ray lengths from features sampled around each ray's end."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ..config import get_option
from ..errors import UserError
from ..ops import MIN_RAY_LENGTH, get_ray_directions, sample_points
from .high_resolution_branch import resize_like
from .polar_contours import PolarContours
from .polar_head import Proposals

FINE_STRIDE = 4
_SAMPLE_OFFSETS = (-1.5, -0.6, 0.0, 0.6, 1.5)  # from the ray's end along the ray, in steps
_MIN_STEP = 2.0  # pixels
_DILATIONS = (1, 2, 1)
_GEOMETRY_CHANNELS = 6


class FineMap(nn.Module):
    """Builds the stride-4 feature map that the refiner and the mask head read.

    It fuses the finest pyramid level, for semantics, with a backbone output, for edges.
    """

    @configurable
    def __init__(
        self, *, in_feature: str, fine_channels: int, level_channels: int, width: int
    ) -> None:
        """
        Args:
            in_feature: the name of the backbone's stride-4 output.
            fine_channels: its channel count.
            level_channels: the channel count of the finest pyramid level.
            width: the output channel count.
        """
        super().__init__()
        self.in_feature = in_feature
        self.backbone_lateral = nn.Sequential(
            nn.Conv2d(fine_channels, width, 1), nn.GroupNorm(1, width)
        )
        self.pyramid_lateral = nn.Sequential(
            nn.Conv2d(level_channels, width, 1), nn.GroupNorm(1, width)
        )
        self.fusion_conv = nn.Conv2d(width, width, 3, padding=1)
        nn.init.kaiming_normal_(self.fusion_conv.weight)

    @classmethod
    def from_config(cls, cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        fine_shapes = {name: shape for name, shape in shapes.items() if shape.stride == FINE_STRIDE}
        if not fine_shapes:
            raise UserError(
                "REFINER.STEPS and CARVING.ENABLED need a backbone output with stride 4, but none "
                f"of {', '.join(shapes)} has that stride."
            )
        fine_shape = get_option("FINE_MAP.IN_FEATURE", model_cfg.FINE_MAP.IN_FEATURE, fine_shapes)
        return {
            "in_feature": model_cfg.FINE_MAP.IN_FEATURE,
            "fine_channels": fine_shape.channels,
            "level_channels": shapes[model_cfg.IN_FEATURES[0]].channels,
            "width": model_cfg.FINE_MAP.WIDTH,
        }

    def forward(self, backbone_features: Tensor, pyramid_features: Tensor) -> Tensor:
        """Return a `(B, width, H / 4, W / 4)` map."""
        upsampled = resize_like(self.pyramid_lateral(pyramid_features), backbone_features)
        return self.fusion_conv((self.backbone_lateral(backbone_features) + upsampled).relu_())


class RefinerRound(nn.Module):
    """Predicts a length delta for every ray, in steps of `step_ratio` times the mean radius."""

    sample_offsets: Tensor

    def __init__(self, fine_width: int, instance_width: int, width: int, step_ratio: float) -> None:
        super().__init__()
        self.step_ratio = step_ratio
        self.sample_projection = nn.Conv2d(len(_SAMPLE_OFFSETS) * fine_width, width, 1)
        self.geometry_projection = nn.Linear(_GEOMETRY_CHANNELS, width, bias=False)
        self.instance_projection = nn.Linear(instance_width, width, bias=False)
        self.circular_convs = nn.ModuleList(
            nn.Conv2d(width, width, (1, 3), dilation=(1, dilation)) for dilation in _DILATIONS
        )
        self.delta_predictor = nn.Linear(width, 1)
        nn.init.zeros_(self.delta_predictor.weight)
        nn.init.zeros_(self.delta_predictor.bias)
        self.register_buffer("sample_offsets", torch.tensor(_SAMPLE_OFFSETS), persistent=False)

    def forward(
        self, fine_map: Tensor, proposals: Proposals, contours: PolarContours, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return the refined `(M, S, n)` rays, and their `(M, S, n, width)` features in `dtype`."""
        rays = contours.rays
        # The (x, y) axis comes first, because broadcasting over a last axis of size 2 is slow.
        centers = contours.centers.permute(2, 0, 1)[..., None]  # (2, M, S, 1)
        directions = get_ray_directions(rays.shape[-1], rays.device).T[
            :, None, None
        ]  # (2, 1, 1, n)
        radii = proposals.mean_radii[:, None, None]
        steps = (self.step_ratio * radii).clamp(min=_MIN_STEP)
        lengths = (rays[..., None] + steps[..., None] * self.sample_offsets).flatten(
            2
        )  # (M, S, 5n)
        sample_directions = directions[..., None] / FINE_STRIDE
        sample_directions = sample_directions.expand(-1, -1, -1, -1, len(_SAMPLE_OFFSETS))
        points = centers / FINE_STRIDE + lengths * sample_directions.flatten(3)
        sampled_features = sample_points(
            fine_map, proposals.batch_indices, points.flatten(2), dtype
        )

        relative_ends = (centers - centers[:, :, :1] + rays * directions) / radii
        relative_lengths = torch.stack([rays / radii, (steps / radii).expand_as(rays)])
        geometry = torch.cat([relative_ends, directions.expand_as(relative_ends), relative_lengths])
        with torch.autocast(rays.device.type, dtype) if dtype != torch.float32 else nullcontext():
            features = self._compute_ray_features(sampled_features, geometry, proposals.features)
            deltas = self.delta_predictor(features)[..., 0]
        return (rays + steps * deltas).clamp(min=MIN_RAY_LENGTH), features

    def _compute_ray_features(
        self, sampled_features: Tensor, geometry: Tensor, instance_features: Tensor
    ) -> Tensor:
        """Sum the projected inputs, and apply residual circular convolutions along each contour.

        The convolutions see the M instances as the batch, S contours as rows and n rays as columns.
        """
        shape = geometry.shape[1:]  # (M, S, n)
        samples = sampled_features.reshape(*shape, self.sample_projection.in_channels).permute(
            0, 3, 1, 2
        )
        features = self.geometry_projection(geometry.flatten(1).T).unflatten(0, shape)
        features = features + self.instance_projection(instance_features)[:, None, None]
        features = features.add_(self.sample_projection(samples).permute(0, 2, 3, 1)).relu_()
        padding = sum(_DILATIONS)
        features = torch.cat([features[:, :, -padding:], features, features[:, :, :padding]], 2)
        for conv, dilation in zip(self.circular_convs, _DILATIONS):
            residual = conv(features.permute(0, 3, 1, 2)).relu_().permute(0, 2, 3, 1)
            features = features[:, :, dilation:-dilation] + residual
        return features


class Refiner(nn.Module):
    """Refines the rays of proposals in several rounds, and optionally predicts their mask IoU."""

    @configurable
    def __init__(
        self,
        *,
        fine_width: int,
        instance_width: int,
        width: int,
        steps: Sequence[float],
        first_round_passes: int,
        rescore: bool,
    ) -> None:
        """
        Args:
            fine_width: the channel count of the stride-4 feature map.
            instance_width: the channel count of the polar head's features.
            width: the hidden channel count.
            steps: each round's step, as a fraction of the mean main ray.
            first_round_passes: how often inference applies the first round. Training does so once.
            rescore: predict the mask IoU, which replaces the polar head's quality.
        """
        super().__init__()
        self.rounds = nn.ModuleList(
            RefinerRound(fine_width, instance_width, width, step_ratio) for step_ratio in steps
        )
        self.first_round_passes = first_round_passes
        self.iou_head = None
        if rescore:
            self.iou_head = nn.Sequential(
                nn.Linear(2 * width + instance_width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1)
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        return {
            "fine_width": model_cfg.FINE_MAP.WIDTH,
            "instance_width": model_cfg.HEAD.WIDTH,
            "width": model_cfg.REFINER.WIDTH,
            "steps": model_cfg.REFINER.STEPS,
            "first_round_passes": model_cfg.REFINER.FIRST_ROUND_PASSES,
            "rescore": model_cfg.REFINER.RESCORE,
        }

    def get_half_precision_modules(self) -> list[nn.Module]:
        """Return the submodules that may run in half precision."""
        return [layer for refiner_round in self.rounds for layer in refiner_round.children()]

    def forward(self, fine_map: Tensor, proposals: Proposals, dtype: torch.dtype) -> Proposals:
        """Return `proposals` with one more ray stage per pass, and the refined quality if any.

        Args:
            fine_map: `(B, fine_width, H / 4, W / 4)`, in float32, as is all geometry.
            dtype: in which the layers run, unless their weights are in half precision.
        """
        weight_dtype = next(self.rounds.parameters()).dtype
        if weight_dtype != torch.float32:
            dtype = weight_dtype
        centers = proposals.centers.detach()
        ray_stages = list(proposals.ray_stages)
        extra_passes = 0 if self.training else self.first_round_passes - 1
        for refiner_round in [self.rounds[0]] * extra_passes + list(self.rounds):
            contours = PolarContours(centers, ray_stages[-1].detach())
            rays, features = refiner_round(fine_map, proposals, contours, dtype)
            ray_stages.append(rays)
        quality_logits = None
        if self.iou_head is not None:
            contour_features = features.mean(2).float()
            pooled = [contour_features.mean(1), contour_features.amax(1), proposals.features]
            quality_logits = self.iou_head(torch.cat(pooled, 1))[:, 0]
        return replace(proposals, ray_stages=ray_stages, refined_quality_logits=quality_logits)
