"""Reads COCO and LVIS JSON, and finds the directory of its images."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UserError
from .coco_builder import CocoDocument
from .diagnostics import Diagnostics
from .geometry import build_rectangle
from .image_paths import PathResolver
from .label_files import Format
from .label_sources import LabelSource, ReaderContext
from .naming import find_last_split, is_visualization_directory, split_path, split_words
from .options import ReaderOptions
from .parsed import ParsedObject
from .validation import has_segmentation

_SAMPLE_COUNT = 20  # file names that are tried in each candidate directory


class CocoSource(LabelSource):
    """COCO files that differ only in their split."""

    def __init__(self, documents: Mapping[Path, CocoDocument]) -> None:
        super().__init__(Format.COCO, next(iter(documents)))
        self.documents = dict(documents)
        self.label_files = dict.fromkeys(documents, Format.COCO)
        self._index_images()

    def list_splits(self) -> set[str | None]:
        return {document.split for document in self.documents.values()}

    def get_objects(self, image: Path) -> list[ParsedObject]:
        objects = []
        for class_name, annotation in self._annotations_by_image[image]:
            with suppress(TypeError, ValueError, KeyError):  # Validation reports the record.
                is_box = not has_segmentation(annotation)
                segmentation: Any = annotation.get("segmentation")
                if is_box:
                    segmentation = build_rectangle(annotation["bbox"][:2], annotation["bbox"][2:])
                objects.append(ParsedObject("", class_name, segmentation, is_box))
        return objects

    def has_only_boxes(self) -> bool:
        lists = [document.content["annotations"] for document in self.documents.values()]
        annotations = (entry for entries in lists for entry in _filter_dicts(entries))
        return any(lists) and not any(map(has_segmentation, annotations))

    def remove_split(self, split: str) -> list[Path]:
        earlier_images = self.splits
        paths = [path for path, document in self.documents.items() if document.split == split]
        for path in paths:
            del self.documents[path], self.label_files[path]
        self._index_images()
        return [*paths, *(earlier_images.keys() - self.splits.keys())]

    def build_documents(self) -> list[CocoDocument]:
        self.__dict__.pop("_annotations_by_image", None)  # Validation frees each annotation.
        return list(self.documents.values())

    def _index_images(self) -> None:
        images = [
            (entry.get("resolved_path"), document.split)
            for document in self.documents.values()
            for entry in _filter_dicts(document.content["images"])
        ]
        self.splits = {path: split for path, split in images if path}
        self.missing_image_count = sum(not path for path, _ in images)

    @cached_property
    def _annotations_by_image(self) -> dict[Path | None, list[tuple[str | None, dict[str, Any]]]]:
        annotations = defaultdict(list)
        for document in self.documents.values():
            images, categories = (
                {str(entry.get("id")): entry.get(field) for entry in _filter_dicts(entries)}
                for entries, field in [
                    (document.content["images"], "resolved_path"),
                    (document.content["categories"], "name"),
                ]
            )
            for entry in _filter_dicts(document.content["annotations"]):
                class_name = categories.get(str(entry.get("category_id")))
                annotations[images.get(str(entry.get("image_id")))].append((class_name, entry))
        return annotations


def read_coco_sources(context: ReaderContext) -> list[LabelSource]:
    contents = context.files.documents[Format.COCO]
    resolver = PathResolver()
    return [
        CocoSource(
            {
                path: read_coco_document(
                    path, contents[path], split, context.options, resolver, context
                )
                for path, split in splits.items()
            }
        )
        for splits in context.layout.group_by_split(list(contents))
    ]


def read_coco_document(
    path: Path,
    content: Any,
    split: str | None,
    options: ReaderOptions,
    resolver: PathResolver,
    context: ReaderContext | None = None,
) -> CocoDocument:
    """With a `context`, its images are searched if the directories near `path` have none."""
    if isinstance(content, dict) and content.get("categories") is None:
        content["categories"] = []
    for key in ("images", "annotations", "categories"):
        if not isinstance(content, dict) or not isinstance(content.get(key), list):
            raise UserError(f'{path} has no "{key}" list. Export the labels in COCO format.')
    entries = list(_filter_dicts(content["images"]))
    for entry in entries:
        entry.pop("resolved_path", None)
        if "file_name" not in entry and "coco_url" in entry:  # LVIS
            entry["file_name"] = "/".join(split_path(str(entry["coco_url"]))[-2:])
    document = CocoDocument(content, split, None, Diagnostics(str(path)))
    if not (options.image_directory or options.require_images or context):
        return document

    names = [str(entry.get("file_name")) for entry in entries[:: len(entries) // _SAMPLE_COUNT + 1]]
    directories = _list_directories(
        path, content, options.image_directory, context, names, resolver
    )
    document.image_directory = _select_directory(path, split, directories, names, resolver)
    for entry in entries:
        name = str(entry.get("file_name"))
        image = resolver.locate_image(str(document.image_directory), name)
        image = image or resolver.locate_image(str(document.image_directory / "images"), name)
        entry["resolved_path"] = image and Path(os.path.normpath(image))
    return document


def _select_directory(
    path: Path,
    split: str | None,
    directories: Iterator[Path],
    names: Sequence[str],
    resolver: PathResolver,
) -> Path:
    """Return the first directory if it has any of `names`, or else the one that has the most."""
    first = next(directories)
    if any(resolver.locate_image(str(first), name) for name in names):
        return first
    split = split or find_last_split([path.parent.name, path.stem])
    matches = {}
    for directory in directories:
        components = [name for name in directory.parts[-2:] if name != path.parent.name]
        if split and find_last_split(components) not in (None, split):
            continue
        images = frozenset(filter(None, (resolver.locate_image(str(directory), n) for n in names)))
        if images:
            matches[directory] = images
    words = set(split_words(path.stem))

    def compute_rank(directory: Path) -> tuple[int, ...]:
        directory_words = {word for name in directory.parts[-2:] for word in split_words(name)}
        return (
            len(matches[directory]),
            not is_visualization_directory(directory),
            directory.is_relative_to(path.parent),
            {"mask", "masks"}.isdisjoint(split_words(directory.name)),
            len(words & directory_words),
        )

    best = max(matches, key=compute_rank, default=first)
    for directory, images in matches.items():
        if compute_rank(directory) == compute_rank(best) and images != matches[best]:
            raise UserError(
                f"The images of {path} may be in {best} or {directory}. Name their directory."
            )
    return best


def _list_directories(
    path: Path,
    content: dict[str, Any],
    image_directory: Path | None,
    context: ReaderContext | None,
    names: Sequence[str],
    resolver: PathResolver,
) -> Iterator[Path]:
    """Yield the directories that may hold the images, the likeliest first."""
    start = image_directory or path.parent
    info = content.get("info")
    hint = info.get("image_folder") if isinstance(info, dict) else None  # from `predict --dataset`
    if not image_directory and isinstance(hint, str) and (start / hint).is_dir():
        yield start / hint
    is_beside = not image_directory and start.name.lower().startswith(("annotation", "label"))
    for top in [start, start.parent] if is_beside else [start]:
        yield top
        for directory in resolver.list_subdirectories(top):
            yield directory
            for subdirectory in resolver.list_subdirectories(directory):
                if "images" in (directory.name.lower(), subdirectory.name.lower()):
                    yield subdirectory
    for name in names[:3] if context else ():
        with suppress(UserError):  # The directories above may still decide.
            if context and (match := context.index.find_image(split_path(name)[-1:], path)):
                yield match.image.parent


def _filter_dicts(entries: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (entry for entry in entries if isinstance(entry, dict))
