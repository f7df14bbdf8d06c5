"""Compares the keys and shapes of stored weights with those of a model."""

from collections.abc import Iterable, Mapping

from torch import Tensor

StateDict = Mapping[str, Tensor]
# Caffe2 weights have the statistics folded into each norm, and deformable offsets start at zero.
_OPTIONAL_SUFFIXES = (
    "running_mean",
    "running_var",
    "num_batches_tracked",
    "_offset.weight",
    "_offset.bias",
)


def find_unmatched_keys(weights: StateDict, model_state: StateDict) -> set[str]:
    """Return the keys of `model_state` that are absent from `weights` or have another shape."""
    return {
        key
        for key, tensor in model_state.items()
        if key not in weights or weights[key].shape != tensor.shape
    }


def select_required_keys(keys: Iterable[str]) -> set[str]:
    """Return `keys` without those that initial weights may omit."""
    return {key for key in keys if not key.endswith(_OPTIONAL_SUFFIXES)}


def has_backbone_weights(weights: StateDict, model_state: StateDict) -> bool:
    """Return whether `weights` has every required tensor of the model's bottom-up backbone."""
    return not any(
        "bottom_up." in key
        for key in select_required_keys(find_unmatched_keys(weights, model_state))
    )


def describe_mismatch(weights: StateDict, model_state: StateDict, source_name: str) -> str | None:
    """Return an error message, or None if `weights` has exactly the model's keys and shapes."""
    keys = find_unmatched_keys(weights, model_state) | (weights.keys() - model_state.keys())
    if not keys:
        return None
    return (
        f"{source_name} does not fit the config: the weights of {format_layer_names(keys)} are "
        "missing, unexpected or of another shape. Use the config.yaml of the run that trained it."
    )


def format_layer_names(keys: Iterable[str]) -> str:
    """Return the distinct first two components of `keys`, separated by commas."""
    return ", ".join(sorted({".".join(key.split(".")[:2]) for key in keys}))
