"""Reads an Ultralytics `data.yaml`: the class names, and the images of each split."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import UserError
from .image_paths import PathResolver
from .label_files import read_lines
from .naming import find_last_split, parse_split_name, split_path

_SPLITS = ("train", "val", "test")


@dataclass
class YoloConfig:
    path: Path
    class_names: dict[int, str]
    # Image directories and images, with their split. One in several splits has the first.
    splits: dict[Path, str] = field(default_factory=dict)
    list_paths: list[Path] = field(default_factory=list)  # text files that list images
    missing_entries: dict[str, str] = field(default_factory=dict)  # the split of each

    def get_split(self, image: Path) -> str | None:
        return next(filter(None, map(self.splits.get, (image, *image.parents))), None)


def parse_yolo_yaml(path: Path, document: dict[str, Any], has_moved_images: bool) -> YoloConfig:
    """With `has_moved_images`, an entry stands for its label directory if only that exists."""
    if "kpt_shape" in document:
        raise UserError(f"{path} describes keypoints. Export the labels as YOLO segmentation.")
    config = YoloConfig(path, _parse_class_names(path, document))
    resolver = PathResolver()
    bases = [path.parent, path.parent / str(document.get("path") or "")]
    entries = {parse_split_name(str(key)): value for key, value in document.items() if value}
    for split in _SPLITS:
        value = entries.get(split, [])
        for entry in map(str, value if isinstance(value, list) else [value]):
            label_entry = "/".join(_replace_images_component(split_path(entry)))
            target = _resolve_entry(label_entry, bases, resolver) if has_moved_images else None
            target = target or _resolve_entry(entry, bases, resolver)
            if target is None:
                config.missing_entries.setdefault(entry, split)
            elif target.is_dir():
                config.splits.setdefault(target, split)
            else:
                config.list_paths.append(target)
                for name in filter(None, map(str.strip, read_lines(target))):
                    if image := _resolve_entry(name, [target.parent, *bases], resolver):
                        config.splits.setdefault(image, split)
                    else:
                        config.missing_entries.setdefault(name, f"{split} list")
    return config


def list_data_directories(config: YoloConfig) -> Iterator[Path]:
    """Yield the directories of the config's images and of their label files."""
    resolver = PathResolver()
    for directory in {path if path.is_dir() else path.parent for path in config.splits}:
        yield directory
        label_components = _replace_images_component(directory.parts[1:])
        if label_directory := resolver.resolve_path("", label_components, os.path.isdir):
            yield Path(label_directory)


def _parse_class_names(path: Path, document: dict[str, Any]) -> dict[int, str]:
    names = document.get("names") or []
    try:
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        class_names = {int(key): str(name) for key, name in pairs}
        class_count = int(document.get("nc") or len(class_names))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"In {path}, `names` must be a list or map class ids to names, and `nc` an integer."
        ) from error
    if class_names and class_count != len(class_names):
        raise UserError(f"In {path}, `nc` is {class_count}, but `names` has {len(class_names)}.")
    return class_names or {key: str(key) for key in range(min(class_count, 100_000))}


def _replace_images_component(components: Sequence[str]) -> list[str]:
    """Replace the last `images` by `labels`, as Ultralytics does."""
    result = list(components)
    if indices := [index for index, name in enumerate(result) if name.lower() == "images"]:
        result[indices[-1]] = "labels"
    return result


def _resolve_entry(entry: str, bases: Sequence[Path], resolver: PathResolver) -> Path | None:
    """Return the longest existing suffix of `entry`, which is often a path on another machine.

    A copy of the data set beside the YAML file comes before the original.
    """
    components = [name for name in split_path(entry) if name != ".."]
    split = find_last_split(components[-3:])
    suffixes = [components[start:] for start in range(len(components))]
    suffixes = [suffix for suffix in suffixes if not split or find_last_split(suffix) == split]
    # `../B/train/images` is another data set, but Roboflow's `../train/images` is this one.
    is_other_set = entry.startswith("..") and len(components) > 2
    candidates = [(bases[0], split_path(entry))] if is_other_set else []
    candidates += [(bases[0], suffix) for suffix in suffixes]
    candidates += [(Path("/") if entry.startswith("/") else b, split_path(entry)) for b in bases]
    candidates += [(base, suffix) for base in bases[1:] for suffix in suffixes]
    for base, names in candidates:
        if path := resolver.resolve_path(str(base).rstrip("/"), names, os.path.exists):
            return Path(os.path.normpath(path))
    return None
