"""Muon: momentum whose singular values are set to about 1 before it is applied to a weight matrix.

All directions of a hidden layer then learn at a similar rate. Unlike timm's optimizer, this one
batches the matrices of equal shape, and skips a non-finite step without reading from the device.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The Gram matrices are recomputed between these two stages, or rounding errors could diverge.
_ITERATIONS_PER_STAGE = (2, 3)
# The typical root mean square of AdamW's update. Matching it lets both use one learning rate.
_UPDATE_RMS = 0.2


@torch.no_grad()
def step_hidden_layers(optimizer: Any, *_: Any) -> None:
    """Apply Muon to the parameter groups with "is_hidden", as a pre-hook of AdamW's step.

    It sets their gradients to None, so that AdamW skips them. No weight or momentum changes if
    `optimizer.found_inf` is nonzero. Weights of one shape are stacked to save kernel launches.
    """
    is_finite = optimizer.found_inf == 0
    for group in optimizer.param_groups:
        if not group["is_hidden"]:
            continue
        weights_by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            weights_by_shape[weight.shape].append(weight)
            if not (state := optimizer.state[weight]):
                state |= {"step": weight.new_zeros(()), "momentum": torch.zeros_like(weight)}
        step_size = is_finite * group["lr"]
        for weights in weights_by_shape.values():
            states = [optimizer.state[weight] for weight in weights]
            updates = _compute_updates(weights, [state["momentum"] for state in states], is_finite)
            updates.add_(torch.stack(weights), alpha=group["weight_decay"]).mul_(step_size)
            torch._foreach_sub_(weights, updates.unbind())
            for weight, state in zip(weights, states):
                state["step"] += is_finite
                weight.grad = None


def _compute_updates(weights: list[Any], momenta: list[Tensor], is_finite: Tensor) -> Tensor:
    """Advance `momenta` if `is_finite`, and return the stacked Nesterov updates of `weights`."""
    momentum = torch.stack(momenta)
    gradient = torch.where(is_finite, torch.stack([weight.grad for weight in weights]), momentum)
    torch._foreach_copy_(momenta, momentum.lerp_(gradient, 1 - _MOMENTUM).unbind())
    updates = _orthogonalize_matrices(gradient.lerp_(momentum, _MOMENTUM).flatten(2))
    return (_UPDATE_RMS * max(updates.shape[1:]) ** 0.5 * updates).reshape(momentum.shape)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Set the singular values of each matrix of shape (N, rows, columns) to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for iteration_count in _ITERATIONS_PER_STAGE:
        matrices = _compose_newton_schulz_steps(matrices @ matrices.mT, iteration_count) @ matrices
    return matrices


def _compose_newton_schulz_steps(gram_matrices: Tensor, iteration_count: int) -> Tensor:
    """Return the left factor that applies `iteration_count` Newton-Schulz steps to matrices X.

    Both it and `gram_matrices`, X Xᵀ, have shape (N, rows, rows), which is far smaller than X.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    step = torch.baddbmm(gram_matrices, gram_matrices, gram_matrices, beta=cubic, alpha=quintic)
    step.diagonal(dim1=1, dim2=2).add_(linear)
    if iteration_count == 1:
        return step
    return _compose_newton_schulz_steps(step @ gram_matrices @ step, iteration_count - 1) @ step
