"""MP-Head: dense classification and ray regression, and the contours that a location predicts.

Shapes use B images, L locations, k classes, n rays, S contours per instance and W feature channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import get_norm
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ..errors import UserError
from .feature_locations import FeatureLocations
from .polar_contours import PolarContours, get_quadrant_signs

# A head is built from `(cfg, input_shapes)`, and has MPHead's attributes and methods.
POLAR_HEAD_REGISTRY = Registry("POLAR_HEAD")

_CLASS_PRIOR = 0.01
_MAX_EXPONENT = 8.0


@dataclass
class DenseMaps:
    """The head's outputs at every location. Exported graphs name their tensors after the fields."""

    locations: FeatureLocations
    class_logits: Tensor  # (B, L, k): the paper's C
    quality_logits: Tensor  # (B, L): the paper's P
    main_rays: Tensor  # (B, L, n): the paper's M, as logarithms
    offsets: Tensor  # (B, L, 8 or 0): the paper's A_1 to A_4, as logarithms
    aux_rays: Tensor  # (B, L, n or 0), as logarithms
    features: Tensor  # (B, L, W): the output of the ray tower

    def get_finest_features(self) -> Tensor:
        """Return `features` on the finest level, as `(B, W, height, width)`."""
        _, height, width = self.locations.levels[0]
        return self.features[:, : height * width].unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def decode_main_rays(self, batch_indices: Tensor, location_indices: Tensor) -> Tensor:
        """Return the `(..., n)` main ray lengths at the given locations, in pixels."""
        log_lengths = self.main_rays[batch_indices, location_indices]
        return 2 * _decode_lengths(log_lengths, self.locations.strides[location_indices][..., None])


@dataclass
class Proposals:
    """The instances that M locations predict, in pixels."""

    batch_indices: Tensor  # (M,)
    main_rays: Tensor  # (M, n): to the farthest intersection with the boundary
    centers: Tensor  # (M, S, 2)
    ray_stages: list[Tensor]  # (M, S, n) each: from the dense maps, then after each refinement
    features: Tensor  # (M, W)
    refined_quality_logits: Tensor | None = None  # (M,)

    @property
    def contours(self) -> PolarContours:
        """The contours after the last stage."""
        return PolarContours(self.centers, self.ray_stages[-1])

    @property
    def mean_radii(self) -> Tensor:
        """The `(M,)` mean length of the main rays, which normalizes an instance's distances."""
        return self.main_rays.detach().mean(-1)


@POLAR_HEAD_REGISTRY.register()
class MPHead(nn.Module):
    """A classification tower and a ray tower, shared by all pyramid levels.

    The regression branches are channel ranges of one convolution.
    """

    @configurable
    def __init__(
        self,
        *,
        in_channels: int,
        strides: Sequence[int],
        num_classes: int,
        num_rays: int,
        width: int,
        num_convs: int,
        norm: str,
        aux_centers: bool,
        aux_rays_from_main_map: bool,
        first_aux_star: int,
    ) -> None:
        """
        Args:
            strides: the stride of each input level, finest first.
            num_rays: the number of rays of a contour, a multiple of 4.
            width, num_convs, norm: the channel count, depth and normalization of each tower.
            aux_centers: predict one auxiliary center per quadrant.
            aux_rays_from_main_map: read the auxiliary rays from the map of the main rays.
            first_aux_star: the index of the first contour that uses auxiliary rays: 1 if the main
                center's contour uses the main rays, else 0.
        """
        super().__init__()
        if num_rays < 4 or num_rays % 4:
            raise UserError(f"MODEL.MP_POLARMASK.NUM_RAYS must be a multiple of 4, not {num_rays}.")
        self.strides = list(strides)
        self.first_aux_contour = first_aux_star
        self.aux_rays_from_main_map = aux_rays_from_main_map
        has_aux_map = (aux_centers or first_aux_star == 0) and not aux_rays_from_main_map
        # Quality, main rays, offsets and auxiliary rays.
        self.branch_widths = [1, num_rays, 8 if aux_centers else 0, num_rays if has_aux_map else 0]

        self.class_tower = _build_tower(in_channels, width, num_convs, norm)
        self.ray_tower = _build_tower(in_channels, width, num_convs, norm)
        self.classify = nn.Conv2d(width, num_classes, 3, padding=1)
        self.regress = nn.Conv2d(width, sum(self.branch_widths), 3, padding=1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.normal_(module.weight, std=0.01)
                bias = math.log(_CLASS_PRIOR) if module is self.classify else 0
                nn.init.constant_(module.bias, bias)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shapes: Sequence[Any]) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        if model_cfg.ASSEMBLY == "sequence" and not model_cfg.AUX_CENTERS:
            raise UserError('MODEL.MP_POLARMASK.ASSEMBLY "sequence" needs AUX_CENTERS True.')
        return {
            "in_channels": input_shapes[0].channels,
            "strides": [shape.stride for shape in input_shapes],
            "num_classes": model_cfg.NUM_CLASSES,
            "num_rays": model_cfg.NUM_RAYS,
            "width": model_cfg.HEAD.WIDTH,
            "num_convs": model_cfg.HEAD.NUM_CONVS,
            "norm": model_cfg.HEAD.NORM,
            "aux_centers": model_cfg.AUX_CENTERS and model_cfg.ASSEMBLY in ("sequence", "union"),
            "aux_rays_from_main_map": model_cfg.AUX_RAYS.FROM_MAIN_MAP,
            "first_aux_star": 0 if model_cfg.ASSEMBLY == "union" else 1,
        }

    def forward(self, levels: Sequence[Tensor]) -> DenseMaps:
        """Predict the dense maps from one `(B, C, H, W)` feature map per level."""
        ray_features = [self.ray_tower(level) for level in levels]
        class_logits = _flatten_levels([self.classify(self.class_tower(level)) for level in levels])
        regression = _flatten_levels([self.regress(features) for features in ray_features])
        quality, main_rays, offsets, aux_rays = regression.float().split(self.branch_widths, -1)
        return DenseMaps(
            locations=FeatureLocations.from_features(levels, self.strides),
            class_logits=class_logits.float(),
            quality_logits=quality[..., 0],
            main_rays=main_rays,
            offsets=offsets,
            aux_rays=aux_rays,
            features=_flatten_levels(ray_features),
        )

    def decode_proposals(
        self, maps: DenseMaps, batch_indices: Tensor, location_indices: Tensor
    ) -> Proposals:
        """Decode the centers and rays that are predicted at `(M,)` locations."""
        locations = maps.locations
        strides = locations.strides[location_indices][:, None, None]
        centers = locations.points[location_indices][:, None]  # (M, 1, 2)
        if maps.offsets.shape[-1]:  # Eq. 1
            log_offsets = maps.offsets[batch_indices, location_indices].unflatten(1, (4, 2))
            offsets = _decode_lengths(log_offsets, strides) * get_quadrant_signs(centers.device)
            centers = torch.cat([centers, centers + offsets], 1)

        main_rays = maps.decode_main_rays(batch_indices, location_indices)
        rays = [main_rays[:, None]] if self.first_aux_contour else []
        origins = centers[:, self.first_aux_contour :]
        if self.aux_rays_from_main_map:
            log_lengths = locations.sample_maps(
                maps.main_rays, batch_indices, location_indices, origins, nearest=True
            )
            rays.append(2 * _decode_lengths(log_lengths, strides))
        elif maps.aux_rays.shape[-1]:
            log_lengths = locations.sample_maps(
                maps.aux_rays, batch_indices, location_indices, origins
            )
            rays.append(_decode_lengths(log_lengths, strides))
        features = maps.features[batch_indices, location_indices].float()
        return Proposals(batch_indices, main_rays, centers, [torch.cat(rays, 1)], features)


def _decode_lengths(log_lengths: Tensor, strides: Tensor) -> Tensor:
    return strides * log_lengths.clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()


def _flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Concatenate `(B, C, H, W)` maps to `(B, L, C)`."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)


def _build_tower(in_channels: int, width: int, num_convs: int, norm: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in [in_channels] + [width] * (num_convs - 1):
        layers.append(nn.Conv2d(channels, width, 3, padding=1))
        layers += [get_norm(norm, width) or nn.Identity(), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)
