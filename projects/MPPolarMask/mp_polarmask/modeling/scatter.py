"""Reductions over groups of elements, in operators that export to ONNX."""

from torch import Tensor


def scatter_max(
    values: Tensor, group_indices: Tensor, group_count: int, min_value: float
) -> Tensor:
    """Return the `(group_count,)` maximum of each group, clamped below at `min_value`.

    `values` and `group_indices` have the same shape.
    """
    maxima = values.new_full((group_count,), min_value)
    return maxima.scatter_reduce(0, group_indices.flatten(), values.flatten(), "amax")


def scatter_sum(values: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the `(group_count, C)` sums of `(P, C)` values, grouped by `(P,)` indices."""
    sums = values.new_zeros(group_count, values.shape[1])
    return sums.scatter_add(0, group_indices[:, None].expand_as(values), values)
