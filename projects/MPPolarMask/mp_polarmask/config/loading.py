"""Loads a config by path or by name, without executing code from the file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import yaml
from detectron2.config import CfgNode, get_cfg

from ..errors import UserError
from .defaults import FORMAT_VERSION, add_mp_polarmask_config
from .node import AUTO, PolarCfgNode, flatten_settings

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout in the repository's root.
_CONFIG_DIRECTORY = _PACKAGE_DIRECTORY / "configs"
if not _CONFIG_DIRECTORY.is_dir():
    _CONFIG_DIRECTORY = _PACKAGE_DIRECTORY.parents[2] / "configs"

# Keys of Detectron2's main branch that 0.6 does not have. A run's config.yaml may contain them, and
# prediction needs none of them.
_DETECTRON2_MAIN_KEYS = re.compile(
    r"FLOAT32_PRECISION|DATALOADER\.REPEAT_SQRT|SOLVER\.(BASE_LR_END|NUM_DECAYS|RESCALE_INTERVAL)"
    r"|MODEL\.ROI_BOX_HEAD\.(FED_LOSS_\w+|USE_FED_LOSS|USE_SIGMOID_CE)"
)


class _ConfigFile(PolarCfgNode):
    @classmethod
    def _open_cfg(cls, filename: str) -> IO[str]:
        """Fall back to the built-in config of that name, also for the `_BASE_` of a user's file."""
        path = Path(filename)
        builtin_path = _CONFIG_DIRECTORY / f"{path.name.removesuffix('.yaml')}.yaml"
        if builtin_path.is_file() and not path.is_file():
            path = builtin_path
        return path.open(encoding="utf-8-sig")


def read_config(config: str | Path) -> CfgNode:
    """Load a YAML file, or a built-in config by name. Unlike `get_config`, do not migrate it."""
    name = str(config)
    if not Path(name).is_file() and name.removesuffix(".yaml") not in list_builtin_configs():
        builtin_names = ", ".join(list_builtin_configs())
        raise UserError(f"{name} is neither a file nor a built-in config: {builtin_names}")
    cfg = get_cfg()
    add_mp_polarmask_config(cfg)
    try:
        tree = _ConfigFile.load_yaml_with_base(name, allow_unsafe=False)
        auto_selected_pairs = tree.pop("CHOSEN", [])
        for key, value in flatten_settings(tree):
            if key == "FORMAT_VERSION" and value > FORMAT_VERSION:
                raise UserError("it was written by a newer MP-PolarMask. Upgrade to open it.")
            if not _DETECTRON2_MAIN_KEYS.fullmatch(key) or key in dict(flatten_settings(cfg)):
                _merge_setting(cfg, key, value)
        cfg.mark_auto_selected(auto_selected_pairs)
    except (TypeError, AttributeError, AssertionError, RecursionError) as error:
        raise UserError(
            f"{name} must be a YAML mapping of KEY: VALUE lines. See configs/."
        ) from error
    except (ValueError, OSError, yaml.YAMLError) as error:
        raise UserError(f"{name}: {error}") from error
    return cfg


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    """Apply `[KEY, VALUE, ...]` to `cfg` in place. Raise `UserError` for an invalid pair."""
    if len(overrides) % 2:
        raise UserError(f"Overrides come in KEY VALUE pairs: {' '.join(map(str, overrides))}")
    PolarCfgNode.convert_in_place(cfg)
    for key, value in zip(overrides[::2], overrides[1::2]):
        _merge_setting(cfg, key, value)


def clone_mutable_config(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` that is not frozen, as a `PolarCfgNode`."""
    cfg = cfg.clone()
    PolarCfgNode.convert_in_place(cfg)
    cfg.defrost()
    return cfg


def list_builtin_configs() -> list[str]:
    """Return the sorted names of the configs in configs/, without the base file."""
    names = (path.stem for path in _CONFIG_DIRECTORY.glob("*.yaml"))
    return sorted(name for name in names if not name.startswith("Base"))


def get_option(key: str, value: str, options: dict[str, Any]) -> Any:
    """Return `options[value]`, or raise a `UserError` that names the setting `key`."""
    if value not in options:
        raise UserError(f"{key} must be one of {', '.join(options)}, not {value!r}.")
    return options[value]


def _merge_setting(cfg: CfgNode, key: str, value: Any) -> None:
    """As `merge_from_list`, but accept 1 for a float key, and keep 2024 a string for a str key."""
    *sections, name = key.split(".")
    node = cfg
    for section in sections:
        node = node.get(section) if isinstance(node, CfgNode) else None
    if not isinstance(node, CfgNode) or (name not in node and not node.is_new_allowed()):
        matches = [
            full_key for full_key, _ in flatten_settings(cfg) if full_key.endswith(f".{key}")
        ]
        hint = f"Use {' or '.join(matches)}." if matches else "See docs/config-reference.md."
        raise UserError(f"Unknown config key {key}. {hint}")
    default = node.setdefault(name, None)
    if value_type := cfg.get_auto_type(key):
        if value == AUTO:
            node[name] = AUTO
            return
        default = value_type() if default == AUTO else default
    try:
        if value is None and default is not None:
            raise ValueError("no value")
        if isinstance(default, str):
            node[name] = str(value)
        else:
            cfg.merge_from_list([key, float(value) if isinstance(default, float) else value])
    except (ValueError, TypeError) as error:
        raise UserError(f"{key} takes a value like {default!r}, not {value!r}.") from error
