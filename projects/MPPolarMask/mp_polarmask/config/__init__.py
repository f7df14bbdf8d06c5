"""MP-PolarMask's config keys, config loading, and automatic values."""

from .defaults import FORMAT_VERSION, TRAIN_DATASET_NAME, VAL_DATASET_NAME, add_mp_polarmask_config
from .loading import (
    apply_overrides,
    clone_mutable_config,
    get_option,
    list_builtin_configs,
    read_config,
)
from .node import AUTO
from .unsupported import reject_unsupported_keys

__all__ = [
    "AUTO",
    "FORMAT_VERSION",
    "TRAIN_DATASET_NAME",
    "VAL_DATASET_NAME",
    "add_mp_polarmask_config",
    "apply_overrides",
    "clone_mutable_config",
    "get_option",
    "list_builtin_configs",
    "read_config",
    "reject_unsupported_keys",
]
