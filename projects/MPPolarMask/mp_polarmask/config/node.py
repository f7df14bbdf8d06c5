"""A `CfgNode` that accepts the value "auto", and records which values were selected for it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import yaml
from detectron2.config import CfgNode

AUTO = "auto"
# Names in a node's `__dict__`, where yacs also keeps its state.
_AUTO_TYPES = "__auto_types__"
_AUTO_SELECTED = "__auto_selected__"
# Setting one of these SOLVER keys resets an auto-selected MAX_ITER, which was computed from them.
_MAX_ITER_INPUTS = ("EPOCHS", "ITER_RANGE")


class PolarCfgNode(CfgNode):
    """Every write to a key makes its value user-set, even if the value does not change.

    Only `mark_auto_selected` does the opposite. Files store those marks as `CHOSEN`.
    """

    @classmethod
    def convert_in_place(cls, node: CfgNode) -> None:
        """Change the class of `node` and its descendants. yacs merges only nodes of one class."""
        if isinstance(node, cls):
            return
        object.__setattr__(node, "__class__", cls)
        for child in node.values():
            if isinstance(child, CfgNode):
                cls.convert_in_place(child)
        node.mark_auto_selected(node.pop("CHOSEN", []))

    @property
    def CHOSEN(self) -> list[list[Any]]:
        """The `[key, value]` pairs of the auto-selected values."""
        pairs = flatten_settings(self)
        return [[key, to_yaml_value(value)] for key, value in pairs if self.is_auto_selected(key)]

    def allow_auto(self, key: str, value_type: type) -> None:
        """Let `key` hold either `AUTO` or a `value_type`."""
        node, name = self._split_key(key)
        vars(node).setdefault(_AUTO_TYPES, {})[name] = value_type

    def get_auto_type(self, key: str) -> type | None:
        """Return the type that `allow_auto` declared for `key`, or None."""
        node, name = self._split_key(key)
        return vars(node).get(_AUTO_TYPES, {}).get(name)

    def is_auto_selected(self, key: str) -> bool:
        node, name = self._split_key(key)
        return name in vars(node).get(_AUTO_SELECTED, ())

    def mark_auto_selected(self, pairs: Iterable[Sequence[Any]]) -> None:
        """Mark each `(key, value)` pair's key, unless the key now has a different value."""
        for key, value in pairs:
            node, name = self._split_key(key)
            # The values differ if the user has edited a stored file.
            if name in node and to_yaml_value(node[name]) == to_yaml_value(value):
                vars(node).setdefault(_AUTO_SELECTED, set()).add(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, CfgNode):
            PolarCfgNode.convert_in_place(value)
        super().__setitem__(name, value)
        vars(self).get(_AUTO_SELECTED, set()).discard(name)
        if name in _MAX_ITER_INPUTS and self.is_auto_selected("MAX_ITER"):
            self["MAX_ITER"] = AUTO

    def update(self, *arguments: Any, **values: Any) -> None:
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def merge_from_list(self, cfg_list: Sequence[Any]) -> None:
        assert len(cfg_list) % 2 == 0, f"Overrides must be KEY VALUE pairs, not {cfg_list}."
        for key, value in zip(cfg_list[::2], cfg_list[1::2]):
            value_type = self.get_auto_type(key)
            if value_type is None:
                super().merge_from_list([key, value])
                continue
            node, name = self._split_key(key)
            if value != AUTO:  # yacs parses it, and checks its type against the current value's.
                typed_node = CfgNode({name: value_type()})
                typed_node.merge_from_list([name, value])
                value = typed_node[name]
            node[name] = value

    def merge_from_other_cfg(self, cfg_other: CfgNode) -> None:
        remainder = PolarCfgNode(cfg_other)
        auto_selected_pairs = remainder.pop("CHOSEN", None) or getattr(cfg_other, "CHOSEN", [])
        for key, value in flatten_settings(cfg_other):
            if self.get_auto_type(key):
                self.merge_from_list([key, value])
                node, name = remainder._split_key(key)
                del node[name]
        super().merge_from_other_cfg(remainder)
        self.mark_auto_selected(auto_selected_pairs)

    @classmethod
    def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> dict[str, Any]:
        """Also removes the keys that `filename` sets from the `CHOSEN` of its `_BASE_`."""
        tree = super().load_yaml_with_base(filename, allow_unsafe=allow_unsafe)
        if "CHOSEN" not in tree:
            return tree
        with cls._open_cfg(filename) as file:
            file_tree = yaml.load(file, yaml.BaseLoader)
        if "CHOSEN" in file_tree:
            return tree
        file_settings = dict(flatten_settings(file_tree))
        tree["CHOSEN"] = [pair for pair in tree["CHOSEN"] if pair[0] not in file_settings]
        sets_inputs = any(f"SOLVER.{name}" in file_settings for name in _MAX_ITER_INPUTS)
        if sets_inputs and ["SOLVER.MAX_ITER", tree["SOLVER"].get("MAX_ITER")] in tree["CHOSEN"]:
            tree["SOLVER"]["MAX_ITER"] = AUTO
        return tree

    def dump(self, **options: Any) -> str:
        stored_cfg = self.clone()
        if "FORMAT_VERSION" in self:  # the root node
            stored_cfg["CHOSEN"] = stored_cfg.CHOSEN
        return CfgNode.dump(stored_cfg, **options)

    def __reduce__(self) -> tuple[type[Self], tuple[()], tuple[dict[str, Any], dict[str, Any]]]:
        # By default, `copy` and `pickle` restore items through `__setitem__`, which clears marks.
        return type(self), (), (dict(self), self.__dict__)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        items, attributes = state
        super().update(items)
        self.__dict__.update(attributes)

    def _split_key(self, key: str) -> tuple[CfgNode, str]:
        """Return the node that holds the dotted `key`, and the last part of `key`.

        The node is a new, empty one if a section of `key` does not exist.
        """
        *sections, name = key.split(".")
        node = self
        for section in sections:
            node = node.get(section)
            if not isinstance(node, CfgNode):
                return CfgNode(), name
        return node, name


def flatten_settings(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every leaf of `tree`."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def to_yaml_value(value: Any) -> Any:
    """Return `value` as it is after a YAML round trip: a tuple becomes a list."""
    return list(value) if isinstance(value, tuple) else value
