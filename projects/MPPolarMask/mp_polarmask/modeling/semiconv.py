"""Semi-convolutional embeddings (Novotny et al., ECCV 2018), independent of the detector.

A convolution gives identical objects the same embedding Φ. With each pixel's position u added,
Ψ = Φ + u can point at the center of that pixel's instance instead. Kernels return log K, which is
added to a logit.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Embedding:
    psi: Tensor  # (..., D): Ψ, with two geometric dimensions followed by those of appearance
    position: Tensor  # (..., 2): u

    def __getitem__(self, index: Any) -> "Embedding":
        return Embedding(self.psi[index], self.position[index])

    def compute_mean(self, weights: Tensor) -> "Embedding":
        """Average K pixels with `(..., K)` weights that sum to 1, keeping that dimension."""
        # No matrix product: OpenVINO may run one in bfloat16, which is too coarse for positions.
        psi, position = (
            (weights[..., None] * values).sum(-2, keepdim=True)
            for values in (self.psi, self.position)
        )
        return Embedding(psi, position)


def apply_semi_convolution(phi: Tensor, position: Tensor) -> Embedding:
    """Return Ψ = Φ + (x, y, 0, ...) for `(..., D)` convolution outputs at `(..., 2)` positions."""
    return Embedding(phi + F.pad(position, (0, phi.shape[-1] - 2)), position)


class SteeredBilateralKernel(nn.Module):
    """A Gaussian of Ψ: the product of a geometric factor and an appearance factor."""

    def compute_geometric_term(self, first: Embedding, second: Embedding) -> Tensor:
        return _compute_log_gaussian(first.psi[..., :2] - second.psi[..., :2])

    def forward(self, first: Embedding, second: Embedding) -> Tensor:
        geometric_term = self.compute_geometric_term(first, second)
        return geometric_term + _compute_log_gaussian(first.psi[..., 2:] - second.psi[..., 2:])


class BilateralKernel(SteeredBilateralKernel):
    """The same Gaussian, with a geometric factor on the positions u, without learned offsets."""

    def compute_geometric_term(self, first: Embedding, second: Embedding) -> Tensor:
        return _compute_log_gaussian(first.position - second.position)


class LaplacianKernel(nn.Module):
    """exp(-‖Ψ_u - Ψ_v‖ / sigma), with a learned sigma."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.tensor(math.log(0.25)))

    def forward(self, first: Embedding, second: Embedding) -> Tensor:
        return -torch.linalg.vector_norm(first.psi - second.psi, dim=-1) / self.log_sigma.exp()


KERNELS = {
    "laplacian": LaplacianKernel,
    "steered_bilateral": SteeredBilateralKernel,
    "bilateral": BilateralKernel,
}


def compute_pull_loss(psi: Tensor, is_member: Tensor) -> Tensor:
    """Return the mean distance of an instance's embeddings to their mean.

    Args:
        psi: `(..., K, D)`.
        is_member: `(..., K)`, whether each pixel belongs to the instance.
    """
    weights = is_member / is_member.sum(-1, keepdim=True).clamp(min=1)
    return (torch.linalg.vector_norm(psi - weights[..., None, :] @ psi, dim=-1) * weights).sum(-1)


def compute_margin_loss(psi: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Return a hinge loss on the squared distances of all pairs of embeddings.

    It is 0 if they are below 1 - `margin` within an instance, and above 1 + `margin` between two.

    Args:
        psi: `(..., K, D)`.
        labels: `(..., K)`. Label 0 is background, which is separated from the instances but not
            pulled together.
    """
    squared_distances = (psi[..., :, None, :] - psi[..., None, :, :]).square().sum(-1)
    is_different = labels[..., :, None] != labels[..., None, :]
    is_same = ~is_different & (labels[..., None] != 0)

    def compute_mean_hinge(excess: Tensor, is_pair: Tensor) -> Tensor:
        return (excess.relu() * is_pair).sum((-2, -1)) / is_pair.sum((-2, -1)).clamp(min=1)

    pull_loss = compute_mean_hinge(squared_distances - (1 - margin), is_same)
    push_loss = compute_mean_hinge(1 + margin - squared_distances, is_different)
    return pull_loss + push_loss


def _compute_log_gaussian(difference: Tensor) -> Tensor:
    return -difference.square().sum(-1) / 2
