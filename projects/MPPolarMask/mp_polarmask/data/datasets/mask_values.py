"""Converts a set of mask images to objects, with one interpretation of their values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np

from ...errors import UserError
from .class_lists import ClassList, format_value, is_background_name, is_ignore_name
from .legacy import format_legacy_value, has_legacy_instance_ids, select_legacy_mask_values
from .mask_encoding import (
    CLASS_MULTIPLIER,
    IGNORE_VALUES,
    VOC_VOID_COLOR,
    EncodingResolver,
    MaskEncoding,
    collect_values,
    format_values,
)
from .mask_pixels import summarize_mask_files
from .mask_runs import MaskSummary, Region, count_parts
from .parsed import ParsedImage, ParsedLabels, ParsedObject

_MAX_CLASS_COUNT = 32  # If more values than this recur, they are instance ids.


class _Meaning(Enum):
    INSTANCES = "each value is an object"
    OBJECT_FILES = "each file is an object"
    BINARY = (
        "each connected region is an object, so objects that touch are one (--shapes as-drawn "
        "makes each file one object)"
    )
    CLASSES = "each value is a class, and each connected region an object"
    CLASS_INSTANCE = f"each value is an object, as class x {CLASS_MULTIPLIER} + instance"


@dataclass(frozen=True)
class MaskFile:
    path: Path
    class_name: str | None = None  # the directory's name, where each class has a directory


@dataclass(frozen=True)
class ImageMasks:
    """The mask files of one image: one file, or one for each object or class."""

    files: Sequence[MaskFile]
    class_mask: Path | None = None  # Pascal VOC's SegmentationClass beside SegmentationObject


def parse_masks(
    images: Sequence[ImageMasks],
    source_name: str,
    *,
    shapes: str = "auto",
    mask_values: str = "",
    class_list: ClassList | None = None,
    is_named_semantic: bool = False,
    legacy_reading: bool = False,
) -> ParsedLabels:
    """Read each mask file once, and interpret the values of all files in the same way.

    Args:
        images: The masks of the whole set, in all splits.
        source_name: The set's name in messages.
        shapes: `--shapes`: "auto", "as-drawn" or "connected".
        mask_values: `--mask-values` (DATASETS.MASK_VALUES), as the user typed it: comma-separated
            items of `plain`, `soft`, `class-instance`, `background=VALUE`, `ignore=VALUE` and
            `ignore=none`.
        class_list: The class list beside the masks.
        is_named_semantic: Whether the masks' directory name contains "class" or "semantic".
        legacy_reading: DATASETS.LEGACY_READING. It replaces the defaults of `shapes` and
            `mask_values`, and the names of classes.

    Returns:
        One image for each of `images`, in order, with its size and without names. `notes` states
        the decision.

    Raises:
        UserError: A file is unreadable or lossy, or two interpretations are plausible.
    """
    paths = [file.path for image in images for file in image.files]
    summaries = summarize_mask_files(paths)
    values = collect_values(summaries.values())
    has_class_masks = any(image.class_mask for image in images)
    has_object_files = any(len(image.files) > 1 for image in images)
    if legacy_reading and shapes == "auto" and not (has_object_files or has_class_masks):
        legacy_reading = has_legacy_instance_ids(summaries)
    if legacy_reading:
        shapes = "as-drawn" if shapes == "auto" else shapes
        mask_values = mask_values or select_legacy_mask_values(summaries, has_object_files)
        has_classes = has_class_masks or (shapes == "connected" and len(values) > 2)
        if class_list and not (has_classes and class_list.path.suffix == ".txt"):
            class_list = None
    names = class_list.select_names(values) if class_list else {}
    # A class list says nothing about instance ids, even if it has a name for some of them.
    has_class_values = not has_class_masks and all(
        value in names or value <= 0 or value in (*IGNORE_VALUES, VOC_VOID_COLOR)
        for value in values
    )
    resolver = EncodingResolver(
        summaries, source_name, mask_values, names if has_class_values else {}
    )
    encoding = resolver.resolve_encoding(has_object_files)
    meaning = _select_meaning(images, encoding, source_name, shapes, names, is_named_semantic)

    class_summaries = summarize_mask_files([i.class_mask for i in images if i.class_mask])
    if class_list and has_class_masks:
        names = class_list.select_names(collect_values(class_summaries.values()))
    if legacy_reading and (has_class_masks or meaning is _Meaning.CLASSES):
        class_values = collect_values(class_summaries.values()) or values
        names = {value: format_legacy_value(value) for value in class_values if value > 0} | names
    builder = _ObjectBuilder(encoding, meaning, shapes, names, class_list, class_summaries)
    parsed_images = [builder.build_image(image) for image in images]
    return ParsedLabels(parsed_images, notes=[_describe_decision(encoding, meaning, source_name)])


def _select_meaning(
    images: Sequence[ImageMasks],
    encoding: MaskEncoding,
    source_name: str,
    shapes: str,
    names: Mapping[int, str],
    is_named_semantic: bool,
) -> _Meaning:
    if encoding.is_class_instance:
        return _Meaning.CLASS_INSTANCE
    is_binary = len(encoding.foreground) <= 1
    if shapes == "connected":
        return _Meaning.BINARY if is_binary else _Meaning.CLASSES
    value_sets = {
        path: encoding.foreground.intersection(summary.values.tolist())
        for path, summary in encoding.summaries.items()
    }
    has_several_files = any(len(image.files) > 1 for image in images)
    has_object_files = has_several_files and all(len(v) <= 1 for v in value_sets.values())
    as_drawn = _Meaning.OBJECT_FILES if has_object_files else _Meaning.INSTANCES
    if shapes == "as-drawn" or any(image.class_mask for image in images):
        return as_drawn
    has_class_directories = any(file.class_name for image in images for file in image.files)
    if has_several_files and not has_class_directories:
        if not has_object_files:
            path = max(value_sets, key=lambda path: len(value_sets[path]))
            raise UserError(
                f"{path} is one of several masks of its image, but has the values "
                f"{format_values(value_sets[path])}. Keep one directory of masks, or add "
                "--shapes as-drawn if each value in each file is an object."
            )
        return as_drawn
    if is_binary and not has_class_directories:
        return _Meaning.BINARY

    is_listed = len(_list_classes(names)) > 1 and encoding.foreground <= names.keys()
    sets = [values for values in value_sets.values() if values]
    evidence = _find_class_evidence(encoding, sets, has_class_directories)
    if is_named_semantic:
        evidence = "their directory is named after classes"
    if is_listed and not has_class_directories:
        if evidence or all(len(values) == len(_list_classes(names)) for values in sets):
            return _Meaning.CLASSES
        evidence = "the class list has a name for every value"
    if not evidence:
        return as_drawn
    raise UserError(
        f"The masks of {source_name} may give each class a value, not each object: {evidence}. "
        "Add --shapes connected to take each connected region as an object, so that objects "
        "of a class that touch are one, or --shapes as-drawn if each value is an object. If some "
        f"of the values ({format_values(encoding.foreground)}) are background, also add "
        "--mask-values background=VALUE for each, separated by commas."
    )


def _find_class_evidence(
    encoding: MaskEncoding, value_sets: Sequence[set[int]], has_class_directories: bool
) -> str | None:
    """Instance ids count up in each image or rarely recur. Class ids recur, skip and have parts."""
    if not value_sets:
        return None
    background = list(encoding.background)
    excluded = background + list(encoding.ignored)
    summaries = encoding.summaries.values()
    part_counts = [n for s in summaries for n in count_parts(s, ~np.isin(s.values, excluded))]
    if has_class_directories and all(len(values) == 1 for values in value_sets):
        return "each class has a directory" if max(part_counts) > 1 else None
    if np.mean([np.isin(summary.values, background).any() for summary in summaries]) < 0.5:
        return "most have no background"
    is_constant = all(values == value_sets[0] for values in value_sets)
    if np.mean(part_counts) >= (1.5 if is_constant else 2.2):
        return f"a value has {np.mean(part_counts):.1f} separate regions on average"
    use_counts = Counter(value for values in value_sets for value in values)
    if len(use_counts) > _MAX_CLASS_COUNT or use_counts.total() < 2 * len(use_counts):
        return None
    orders = sorted(use_counts), [value for value, _ in use_counts.most_common()]
    skip_fraction = min(
        np.mean([values != set(order[: len(values)]) for values in value_sets]) for order in orders
    )
    return "the same few values recur, with gaps" if skip_fraction > 0.2 else None


def _list_classes(names: Mapping[int, str]) -> list[str]:
    return [
        name for name in names.values() if not (is_background_name(name) or is_ignore_name(name))
    ]


@dataclass
class _ObjectBuilder:
    encoding: MaskEncoding
    meaning: _Meaning
    shapes: str
    names: Mapping[int, str]
    class_list: ClassList | None
    class_summaries: Mapping[Path, MaskSummary]

    def build_image(self, image: ImageMasks) -> ParsedImage:
        summaries = {file.path: self.encoding.summaries[file.path] for file in image.files}
        if image.class_mask:
            summaries[image.class_mask] = self.class_summaries[image.class_mask]
        sizes = {(summary.width, summary.height): path for path, summary in summaries.items()}
        if len(sizes) > 1:
            listed = ", ".join(f"{path} is {w} x {h}" for (w, h), path in sizes.items())
            raise UserError(f"The masks of one image differ in size: {listed}.")
        objects = [item for file in image.files for item in self._build_objects(file, image)]
        return ParsedImage(size=next(iter(sizes), None), objects=objects)

    def _build_objects(self, file: MaskFile, image: ImageMasks) -> list[ParsedObject]:
        summary = self.encoding.summaries[file.path]
        is_ignored = np.isin(summary.values, list(self.encoding.ignored))
        is_object = ~is_ignored & ~np.isin(summary.values, list(self.encoding.background))
        connected = self.shapes == "connected" or self.meaning in (
            _Meaning.BINARY,
            _Meaning.CLASSES,
        )
        regions = summary.build_regions(is_object, connected=connected)
        class_names: Sequence[str | None]
        if image.class_mask:
            class_names = self._find_majority_classes(regions, image.class_mask)
        else:
            class_names = [file.class_name or self._get_class_name(r.value, file) for r in regions]
        objects = [
            ParsedObject(
                f"{file.path.name}, value {format_value(region.value)}",
                class_name,
                summary.encode_region(region),
            )
            for region, class_name in zip(regions, class_names)
        ]
        if is_ignored.any():
            location = f"{file.path.name}, value {format_values(summary.values[is_ignored])}"
            rle = summary.encode_union(is_ignored)
            objects.append(ParsedObject(location, None, rle, is_ignored=True))
        return objects

    def _get_class_name(self, value: int, file: MaskFile) -> str | None:
        if self.meaning is _Meaning.CLASS_INSTANCE:
            return self._get_listed_name(value // CLASS_MULTIPLIER, file.path)
        if self.meaning is _Meaning.CLASSES:
            return self._get_listed_name(value, file.path)
        classes = _list_classes(self.names)
        if len(classes) == 1:
            return classes[0]
        name = self.names.get(value) if self.meaning is _Meaning.BINARY else None
        return name if name in classes else None

    def _get_listed_name(self, class_value: int, path: Path) -> str:
        if self.class_list and class_value not in self.names:
            raise UserError(
                f"{path} has the class {format_value(class_value)}, but {self.class_list.path} "
                f"names only {format_values(self.names)}. Complete or remove the list."
            )
        return self.names.get(class_value) or format_value(class_value)

    def _find_majority_classes(self, regions: Sequence[Region], path: Path) -> list[str]:
        """Name each region after the most frequent class under it in the class mask `path`."""
        summary = self.class_summaries[path]
        pixel_indices = summary.decode_indices()
        is_class = np.array([self._is_class_value(value) for value in summary.values.tolist()])
        class_names = []
        for region in regions:
            indices = np.concatenate([pixel_indices[start:end] for start, end in region.runs])
            votes = np.bincount(indices, minlength=len(is_class))
            # 255 is the class of a binary class mask, and void only beside another class.
            if (votes * is_class).any():
                votes *= is_class
            value = int(summary.values[votes.argmax()])
            if value <= 0 and not is_class[votes.argmax()]:
                raise UserError(
                    f"{path} has no class under the object with the value "
                    f"{format_value(region.value)}. Export both masks again."
                )
            class_names.append(self._get_listed_name(value, path))
        return class_names

    def _is_class_value(self, value: int) -> bool:
        if value in self.names:
            return bool(_list_classes({value: self.names[value]}))
        return value > 0 and value not in (*IGNORE_VALUES, VOC_VOID_COLOR)


def _describe_decision(encoding: MaskEncoding, meaning: _Meaning, source_name: str) -> str:
    clauses = [meaning.value, f"background: {format_values(encoding.background) or 'none'}"]
    if encoding.is_soft:
        clauses.append("soft edges are thresholded at half their range")
    if encoding.ignored:
        clauses.append(f"ignored: {format_values(encoding.ignored)}")
    return f"In the masks of {source_name}, {'; '.join(clauses)}. --mask-values overrides this."
