"""Reads YOLO segmentation labels: one text file for each image, with or without a `data.yaml`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ...errors import UserError
from .class_lists import CLASS_LIST_NAMES
from .diagnostics import Problem
from .geometry import build_rectangle
from .inventory import Status
from .label_files import UNKNOWN_FORMAT, Format, read_lines
from .label_sources import (
    NO_IMAGE,
    LabelledImage,
    LabelSource,
    ParsedSource,
    ReaderContext,
    find_common_directory,
    read_image_size,
)
from .naming import Layout, is_in_label_directory, normalize_class_name
from .parsed import ParsedObject
from .yolo_rows import Row, parse_label_directory
from .yolo_yaml import YoloConfig

_MAX_BACKGROUND_FRACTION = 1 / 3  # of a directory's images; Ultralytics recommends up to 10%


class YoloSource(ParsedSource):
    def __init__(self, path: Path, layout: Layout, config: YoloConfig | None = None) -> None:
        super().__init__(Format.YOLO, path, layout)
        self.config = config

    def add_backgrounds(self, unlabelled_images: Iterable[Path], has_limit: bool) -> list[Path]:
        """Take images without a label file as background, as Ultralytics does, and return them.

        With `has_limit`, it is an error if a directory has implausibly many.
        """
        labelled_counts = Counter(image.parent for image in self.images)
        images_by_directory = defaultdict(list)
        for image in unlabelled_images:
            split = self.config.get_split(image) if self.config else None
            if split in ("train", "val") or (not self.config and image.parent in labelled_counts):
                images_by_directory[image.parent].append((image, split))
        for directory, images in images_by_directory.items():
            labelled_count = labelled_counts[directory]
            image_count = labelled_count + len(images)
            max_count = max(_MAX_BACKGROUND_FRACTION * image_count, min(labelled_count, 1))
            if has_limit and len(images) > max_count:
                example = f"{len(images)} of {image_count} in {directory}, as {images[0][0].name}"
                self.diagnostics.add(Problem.MISSING_LABELS, example)
            for image, split in images:
                self.add_image(image, LabelledImage([]), split)
                if len(images) <= max_count:
                    self.diagnostics.add(Problem.ASSUMED_BACKGROUND, image.name)
        return [image for images in images_by_directory.values() for image, _ in images]


def read_yolo_sources(
    context: ReaderContext, configs: Sequence[YoloConfig], is_yaml_named: bool
) -> list[LabelSource]:
    """Return a source for each of `configs`, and one for each class list of the other files.

    With `is_yaml_named`, the user chose the YAML file, and other label files are ignored.
    """
    pairs = _pair_label_files(context)
    if pairs:
        for path, reason in context.files.yaml_errors.items():
            context.inventory.set_status([path], Status.UNREAD, reason)
    sources: list[LabelSource] = []
    unlisted = dict(pairs)
    for config in configs:
        source = _read_config_source(config, pairs, context)
        unlisted = {path: image for path, image in unlisted.items() if image not in source.splits}
        sources.append(source)

    class_lists = _list_class_lists(context)
    scopes = [*class_lists, *(config.path for config in configs)]
    groups: dict[Path | None, dict[Path, Path]] = defaultdict(dict)
    nearest_files = context.layout.find_nearest_files({path.parent for path in unlisted}, scopes)
    for path, image in unlisted.items():
        groups[nearest_files[path.parent]][path] = image
    config_directories = {config.path.parent: config.path for config in configs}
    for nearest, group in groups.items():
        if is_yaml_named:
            context.inventory.ignore(group, f"not listed in {configs[0].path.name}")
        elif nearest and nearest.parent in config_directories:
            yaml_name = context.inventory.format_path(config_directories[nearest.parent])
            reason = f"{yaml_name} does not list its image: add it there, or name that file itself"
            context.inventory.set_status(group, Status.UNREAD, reason)
        else:
            source = YoloSource(find_common_directory(group), context.layout)
            if nearest:
                source.label_files[nearest] = Format.CLASS_LIST
            _add_label_files(source, group, _read_class_names(nearest), {}, context)
            sources.append(source)
    return sources


def _pair_label_files(context: ReaderContext) -> dict[Path, Path]:
    """Text files of numbers elsewhere than among labels may be anything, and are ignored."""
    paths = context.files.documents[Format.YOLO]
    pairs = context.index.pair_files(paths, lambda path: [path.stem])
    # An empty file is a background's label only where other files have rows.
    if not any(map(paths.get, pairs)) and not context.files.documents[Format.YOLO_YAML]:
        pairs = {
            path: image
            for path, image in pairs.items()
            if is_in_label_directory(path, context.layout)
        }
    label_directories = {path.parent for path in pairs}
    for path in paths.keys() - pairs.keys():
        if not paths[path]:
            context.inventory.ignore([path], "empty")
        elif path.parent in label_directories or is_in_label_directory(path, context.layout):
            context.inventory.set_status([path], Status.UNREAD, NO_IMAGE)
        else:
            context.inventory.ignore([path], UNKNOWN_FORMAT)
    return pairs


def _read_config_source(
    config: YoloConfig, pairs: Mapping[Path, Path], context: ReaderContext
) -> YoloSource:
    source = YoloSource(config.path, context.layout, config)
    source.label_files[config.path] = Format.YOLO_YAML
    source.label_files |= dict.fromkeys(config.list_paths, Format.SPLIT_LIST)
    splits = {}
    # In `val/data.yaml`, a single `train` entry says nothing about the split.
    has_one_split = len(set(config.splits.values())) == 1
    directory_split = context.layout.get_split(config.path.parent) if has_one_split else None
    for path, image in pairs.items():
        split = config.get_split(image) or config.get_split(path)
        is_unlisted = not split and not config.splits and path.is_relative_to(config.path.parent)
        if split or is_unlisted:
            splits[path] = directory_split or split
    for entry, split in config.missing_entries.items():
        if split == "train" and not context.options.image_directory:
            raise UserError(
                f"{config.path} names {entry!r}, which is neither beside it nor under its `path`. "
                "Correct that line, or name the image directory."
            )
        if split in ("train list", "val list"):
            is_skipped = context.options.unpaired != "auto"
            source.diagnostics.add(
                Problem.STRAY_LABELS if is_skipped else Problem.MISSING_IMAGE, entry
            )
        elif split == "val":
            source.diagnostics.notes[f"{config.path} names {entry!r}, which does not exist."] = None
    _check_class_lists(config, {path.parent for path in splits}, context)
    _add_label_files(
        source, {path: pairs[path] for path in splits}, config.class_names, splits, context
    )
    return source


def _check_class_lists(config: YoloConfig, directories: set[Path], context: ReaderContext) -> None:
    """Refuse a class list among the label files that numbers the YAML file's classes otherwise."""
    class_ids = {normalize_class_name(name): key for key, name in config.class_names.items()}
    class_lists = _list_class_lists(context)
    for path in set(context.layout.find_nearest_files(directories, class_lists).values()):
        names = _read_class_names(path) if path and path.is_relative_to(config.path.parent) else {}
        for key, name in names.items():
            if class_ids.get(name, key) != key:
                raise UserError(
                    f"The class {name!r} has the id {key} in {path}, but {class_ids[name]} in "
                    f"{config.path}. Correct or remove one of these files."
                )


def _list_class_lists(context: ReaderContext) -> list[Path]:
    paths = context.files.documents[Format.CLASS_LIST]
    mask_list_names = set(CLASS_LIST_NAMES) - {"classes.txt"}
    return [path for path in paths if path.name.lower() not in mask_list_names]


def _read_class_names(path: Path | None) -> dict[int, str]:
    names = list(map(normalize_class_name, read_lines(path))) if path else []
    # Tools disagree on whether a blank line takes an id.
    if "" in "\n".join(names).rstrip().split("\n") and any(names):
        raise UserError(f"{path} has a blank line before a class name. Remove it, or name its id.")
    return {key: name for key, name in enumerate(names) if name}


def _add_label_files(
    source: YoloSource,
    pairs: Mapping[Path, Path],
    class_names: Mapping[int, str],
    splits: Mapping[Path, str | None],
    context: ReaderContext,
) -> None:
    source.class_names = list(class_names.values())
    paths_by_directory = defaultdict(list)
    for path in pairs:
        paths_by_directory[path.parent].append(path)
    unnamed_ids = set()
    for paths in paths_by_directory.values():
        detect_poses = context.options.shapes != "as-drawn" and not context.options.legacy_reading
        for path, rows in parse_label_directory(paths, source.diagnostics, detect_poses).items():
            image = LabelledImage([path], size=read_image_size(pairs[path]))
            for row in rows:
                location = f"{path.name}, line {row.line_number}"
                if class_names and row.class_id not in class_names:
                    known = f"the class list has ids {min(class_names)} to {max(class_names)}"
                    example = f"{location} has class {row.class_id}, and {known}"
                    source.diagnostics.add(Problem.UNKNOWN_ID, example)
                elif image.size:
                    name = class_names.get(row.class_id, str(row.class_id))
                    image.objects.append(_build_object(row, location, name, image.size))
                    unnamed_ids |= set() if class_names else {row.class_id}
            source.add_image(pairs[path], image, splits.get(path))
    for class_id in sorted(unnamed_ids):
        source.diagnostics.add(Problem.NO_CATEGORIES, f"'{class_id}'")


def _build_object(row: Row, location: str, class_name: str, size: tuple[int, int]) -> ParsedObject:
    points = row.values.reshape(-1, 2) * size
    if len(points) > 2:
        return ParsedObject(location, class_name, [points.ravel().tolist()])
    center, box_size = points
    box = build_rectangle(center - box_size / 2, box_size)
    return ParsedObject(location, class_name, box, is_box=True)
