"""The embedding mask head, which `CARVING.ENABLED` adds.

An instance's mask consists of the foreground pixels in its polygons whose semi-convolutional
embedding is close to the instance's seed embedding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from ..config import get_option
from ..ops import RoIMaskLogits, sample_points
from .feature_locations import gather_features, generate_box_points
from .high_resolution_branch import HIGH_RESOLUTION_STRIDE, HighResolutionBranch, resize_like
from .packed_rois import RoILocations, compute_integer_boxes, find_positive_locations, pack_rois
from .polar_contours import (
    ContourDistanceField,
    PolarContours,
    compute_bounding_boxes,
    compute_hull_depth,
)
from .ray_refiner import FINE_STRIDE
from .scatter import scatter_max
from .semiconv import KERNELS, Embedding, apply_semi_convolution

_POSITION_UNIT = 128  # pixels
_BOX_GRID_SIZE = 16  # Seeds and prior logits are smooth, so a coarse grid over a box suffices.
_SEED_WINDOW_SIZE = 8  # pixels
# A logit falls by half of the largest competing logit, so it rises by 2 without competition.
_MIN_COMPETING_LOGIT = -4.0
_FOREGROUND_GAIN = 4
_FOREGROUND_BIAS = -2.0


@dataclass
class Seeds:
    """The reference embeddings of M instances, and the parameters of their affinity kernels."""

    batch_indices: Tensor  # (M,)
    psi: Tensor  # (M, D)
    positions: Tensor  # (M, 2)
    weights: Tensor  # (M, D): of each dimension of Ψ
    biases: Tensor  # (M,)

    def __getitem__(self, index: Any) -> "Seeds":
        return Seeds(*(field[index] for field in vars(self).values()))


class EmbeddingMaskHead(nn.Module):
    """Predicts masks within convex hulls (`ASSEMBLY "envelope"`).

    The seed is read at the hull's center, which lies on the object. A foreground map, shared by
    all instances, determines the boundaries.
    """

    uses_hulls = True

    @configurable
    def __init__(
        self,
        *,
        width: int,
        instance_width: int,
        pixel_std: Sequence[float],
        embedding_dim: int = 8,
        kernel: str = "laplacian",
        high_resolution: bool = True,
    ) -> None:
        """
        Args:
            width: the channel count of the stride-4 feature map.
            instance_width: the channel count of the polar head's features.
            pixel_std: the values by which the input pixels were divided.
            embedding_dim: D, the dimension of Ψ.
            kernel: a key of `KERNELS`.
            high_resolution: predict at stride 2 instead of 4, with a `HighResolutionBranch`.
        """
        super().__init__()
        self.kernel = get_option("CARVING.KERNEL", kernel, KERNELS)()
        out_channels = embedding_dim + 1  # Φ and the seed logit
        self.embedding_convs = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=2, dilation=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, out_channels, 1),
        )
        self.prior_scale = nn.Parameter(torch.tensor(0.5))
        self.bias = nn.Parameter(torch.tensor(4.0))
        self.high_resolution_branch = (
            HighResolutionBranch(width, out_channels, pixel_std, is_guided=self.uses_hulls)
            if high_resolution
            else None
        )
        self.stride = get_mask_stride(high_resolution)
        self.context_conv = None
        if self.uses_hulls:
            self.context_conv = nn.Conv2d(instance_width, width + out_channels, 1, bias=False)
            self.seed_controller = nn.Linear(instance_width, 2 * embedding_dim + 1, bias=False)
            nn.init.normal_(self.context_conv.weight, std=0.01)
            nn.init.zeros_(self.seed_controller.weight)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        model_cfg = cfg.MODEL.MP_POLARMASK
        return {
            "width": model_cfg.FINE_MAP.WIDTH,
            "instance_width": model_cfg.HEAD.WIDTH,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "embedding_dim": model_cfg.CARVING.DIMENSIONS,
            "kernel": model_cfg.CARVING.KERNEL,
            "high_resolution": model_cfg.CARVING.DETAIL,
        }

    def get_half_precision_modules(self) -> list[nn.Module]:
        """Return the submodules that may run in half precision."""
        modules = (self.embedding_convs, self.high_resolution_branch, self.context_conv)
        return [module for module in modules if module is not None]

    def forward(self, fine_map: Tensor, pixels: Tensor, ray_features: Tensor) -> Tensor:
        """Predict Φ and the seed logit, which rates how suitable a location is as a seed.

        Args:
            fine_map: `(B, width, H / 4, W / 4)`.
            pixels: `(B, 3, H, W)`, normalized.
            ray_features: the polar head's features on the finest level, which encode the extent
                of the object at each location.

        Returns:
            `phi_map`, of shape `(B, D + 1, H / stride, W / stride)`.
        """
        shift: Tensor | int = 0
        if self.context_conv is not None:
            width = fine_map.shape[1]
            context = resize_like(self.context_conv(ray_features), fine_map)
            fine_map = (fine_map + context[:, :width]).relu_()
            shift = context[:, width:]
        features = self.embedding_convs[:-1](fine_map)
        coarse_map = self.embedding_convs[-1](features) + shift
        if self.high_resolution_branch is None:
            return coarse_map
        return self.high_resolution_branch(coarse_map, features, pixels)

    def compute_foreground_logits(self, seed_logits: Tensor) -> Tensor:
        """Convert seed logits to the logits that their locations belong to any object."""
        return _FOREGROUND_GAIN * seed_logits.float() + _FOREGROUND_BIAS

    def compute_foreground_map(self, phi_map: Tensor) -> Tensor:
        """Return the `(B, height, width)` foreground logits of all locations."""
        # Indexing a channels-last view keeps the gradient in channels-last format.
        return self.compute_foreground_logits(phi_map.permute(0, 2, 3, 1)[..., -1])

    def gather_embeddings(
        self, phi_map: Tensor, batch_indices: Tensor, coordinates: Tensor
    ) -> tuple[Embedding, Tensor]:
        """Return Ψ and the `(M, K)` seed logits at `(M, K, 2)` integer x and y of `phi_map`."""
        values = gather_features(phi_map, batch_indices, coordinates)
        positions = _compute_positions(coordinates, self.stride)
        return apply_semi_convolution(values[..., :-1], positions), values[..., -1]

    def compute_seeds(
        self,
        phi_map: Tensor,
        batch_indices: Tensor,
        contours: PolarContours,
        mean_radii: Tensor,
        instance_features: Tensor,
    ) -> Seeds:
        """Average the foreground's Ψ around each center, and adapt the kernel to the instance.

        Args:
            batch_indices, mean_radii: `(M,)`, as in `Proposals`.
            instance_features: `(M, instance_width)`, at each instance's location.
        """
        centers = contours.centers[:, 0]
        boxes = torch.cat([centers - _SEED_WINDOW_SIZE / 2, centers + _SEED_WINDOW_SIZE / 2], 1)
        points = generate_box_points(boxes / self.stride, _SEED_WINDOW_SIZE // self.stride)
        embeddings, seed_logits = self.gather_embeddings(phi_map, batch_indices, points.long())
        log_probabilities = F.logsigmoid(self.compute_foreground_logits(seed_logits.detach()))
        kernel_parameters = self.seed_controller(instance_features)
        mean = embeddings.compute_mean(log_probabilities.softmax(1))[:, 0]
        shifts, log_weights = (kernel_parameters[:, :-1] / 2).chunk(2, 1)
        return Seeds(
            batch_indices=batch_indices,
            psi=mean.psi + shifts,
            positions=mean.position,
            weights=log_weights.clamp(-3, 3).exp(),
            biases=kernel_parameters[:, -1] + self.bias,
        )

    def compute_prior_logits(
        self, contours: PolarContours, mean_radii: Tensor, points: Tensor
    ) -> Tensor:
        """Return `(M, K)` mask logits at `(M, K, 2)` pixel positions, from the contours alone."""
        centers = contours.centers.detach()[:, 0]
        depth = compute_hull_depth(centers, contours.rays.detach()[:, 0], points)
        # An object touches its hull, so the logit does not grow with the depth inside it.
        return (16 * depth / mean_radii[:, None]).clamp(-16, 0)

    def compute_affinity_logits(
        self, seeds: Seeds, embeddings: Embedding, prior_logits: Tensor
    ) -> Tensor:
        """Return the `(M, K)` logits that foreground locations belong to each seed's instance."""
        weights = seeds.weights[:, None]
        weighted_seeds = Embedding(seeds.psi[:, None] * weights, seeds.positions[:, None])
        weighted_embeddings = Embedding(embeddings.psi * weights, embeddings.position)
        log_kernel = self.kernel(weighted_embeddings, weighted_seeds)
        return log_kernel + self.prior_scale * prior_logits + seeds.biases[:, None]

    def predict_mask_logits(
        self,
        phi_map: Tensor,
        seeds: Seeds,
        contours: PolarContours,
        mean_radii: Tensor,
        polygons: Tensor,
        is_confident: Tensor | None = None,
    ) -> tuple[RoIMaskLogits, RoILocations]:
        """Predict the mask of each instance in the bounding box of its `(M, P, V, 2)` polygons.

        Args:
            is_confident: `(M,)`, the instances that lower the logits of the others where their
                RoIs overlap. With None, instances do not compete.

        Returns:
            The mask logits, and the foreground locations, outside which no logit is positive.
        """
        foreground = self.compute_foreground_map(phi_map)
        _, height, width = foreground.shape
        boxes = compute_integer_boxes(
            compute_bounding_boxes(polygons.flatten(1, 2)) / self.stride, height, width
        )
        rois = pack_rois(boxes)
        logits, locations = find_positive_locations(foreground, seeds.batch_indices, rois)
        roi_indices = locations.roi_indices
        coordinates = locations.coordinates[:, None]  # (P, 1, 2)

        box_points = generate_box_points(boxes, _BOX_GRID_SIZE) * self.stride
        prior_maps = self.compute_prior_logits(contours, mean_radii, box_points)
        prior_maps = prior_maps.view(-1, 1, _BOX_GRID_SIZE, _BOX_GRID_SIZE)
        corners, roi_sizes = rois[roi_indices, None, 1:].chunk(2, -1)
        points = ((coordinates - corners + 0.5) * _BOX_GRID_SIZE / roi_sizes).permute(2, 0, 1)
        prior_logits = sample_points(prior_maps, roi_indices, points, torch.float32)[..., 0]

        seeds = seeds[roi_indices]
        embeddings, _ = self.gather_embeddings(phi_map, seeds.batch_indices, coordinates)
        affinities = self.compute_affinity_logits(seeds, embeddings, prior_logits)[:, 0]
        if is_confident is not None:
            competing_logits = _compute_max_of_others(
                torch.where(is_confident[roi_indices], affinities, _MIN_COMPETING_LOGIT),
                locations.map_indices,
                foreground.numel(),
            )
            affinities = affinities - competing_logits / 2
        packed_indices = locations.packed_indices
        logits = logits.scatter(0, packed_indices, affinities.minimum(logits[packed_indices]))
        return RoIMaskLogits(logits, rois, self.stride, self.stride), locations


class ContourMaskHead(EmbeddingMaskHead):
    """Cuts holes and gaps out of contours that follow the object's boundary (other assemblies).

    It has no foreground map, pools the seed over the contours' area, and uses one kernel for all
    instances.
    """

    uses_hulls = False

    def compute_foreground_logits(self, seed_logits: Tensor) -> Tensor:
        return torch.full_like(seed_logits, 1e4, dtype=torch.float32)

    def compute_seeds(
        self,
        phi_map: Tensor,
        batch_indices: Tensor,
        contours: PolarContours,
        mean_radii: Tensor,
        instance_features: Tensor,
    ) -> Seeds:
        """Average Ψ over each box, weighted by the softmax of the seed and prior logits."""
        height, width = phi_map.shape[-2:]
        boxes = compute_integer_boxes(
            contours.compute_boxes().detach() / self.stride, height, width
        )
        points = generate_box_points(boxes, _BOX_GRID_SIZE)
        embeddings, seed_logits = self.gather_embeddings(phi_map, batch_indices, points.long())
        logits = seed_logits + self.compute_prior_logits(contours, mean_radii, points * self.stride)
        mean = embeddings.compute_mean(logits.softmax(1))[:, 0]
        return Seeds(
            batch_indices=batch_indices,
            psi=mean.psi,
            positions=mean.position,
            weights=torch.ones_like(mean.psi),
            biases=torch.zeros_like(mean_radii) + self.bias,
        )

    def compute_prior_logits(
        self, contours: PolarContours, mean_radii: Tensor, points: Tensor
    ) -> Tensor:
        field = ContourDistanceField(contours.centers, points, contours.rays.shape[-1])
        distances = field.compute_signed_distance(contours.rays.detach())
        return (8 * distances / mean_radii[:, None]).clamp(-8, 4)


def _compute_max_of_others(logits: Tensor, map_indices: Tensor, location_count: int) -> Tensor:
    """For each of `(P,)` logits, return the largest different one with the same map index."""

    def compute_location_max(values: Tensor) -> Tensor:
        return scatter_max(values, map_indices, location_count, _MIN_COMPETING_LOGIT)[map_indices]

    largest = compute_location_max(logits)
    is_smaller = logits < largest
    second_largest = compute_location_max(torch.where(is_smaller, logits, _MIN_COMPETING_LOGIT))
    return torch.where(is_smaller, largest, second_largest)


def get_mask_stride(high_resolution: bool) -> int:
    """Return the stride of `phi_map` and of the mask logits."""
    return HIGH_RESOLUTION_STRIDE if high_resolution else FINE_STRIDE


def compute_dense_embeddings(phi_map: Tensor, stride: int) -> Embedding:
    """Return Ψ at every location of `phi_map`, with shape `(B, height, width, D)`."""
    batch_size, _, height, width = phi_map.shape
    x, y = (torch.arange(size, device=phi_map.device) for size in (width, height))
    coordinates = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    positions = _compute_positions(coordinates, stride).expand(batch_size, -1, -1, -1)
    return apply_semi_convolution(phi_map[:, :-1].permute(0, 2, 3, 1), positions)


def _compute_positions(coordinates: Tensor, stride: int) -> Tensor:
    return (coordinates + 0.5) * (stride / _POSITION_UNIT)
