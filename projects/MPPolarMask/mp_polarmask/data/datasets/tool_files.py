"""Pairs the parsed files of VIA, CVAT, Label Studio, QuPath, ImageJ and VOC with their images."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .cvat import parse_cvat
from .diagnostics import Problem
from .geojson import parse_geojson
from .imagej_roi import parse_imagej_roi
from .inventory import Status
from .label_files import Format
from .label_sources import (
    NO_IMAGE,
    LabelledImage,
    LabelSource,
    ParsedSource,
    ReaderContext,
    find_common_directory,
    read_image_size,
)
from .label_studio import parse_label_studio
from .naming import parse_split_name, split_path
from .parsed import ParsedImage, ParsedLabels
from .via import parse_via
from .voc import parse_voc_xml

_FILE_WORDS = r"roi[-_ ]?set|rois?|annotations?|objects|detections|labels?"
_FILE_AFFIX = re.compile(rf"[-_. ]*({_FILE_WORDS})$|^({_FILE_WORDS})[-_. ]+", re.I)


def read_project_sources(context: ReaderContext) -> list[LabelSource]:
    """Read the formats in which one file labels many images."""
    options = context.options
    parsers: dict[Format, Callable[[Any, Path], ParsedLabels]] = {
        Format.VIA: lambda document, path: parse_via(document, path, options.class_attribute),
        Format.CVAT: lambda _, path: parse_cvat(path),
        Format.LABEL_STUDIO: lambda tasks, path: parse_label_studio(tasks, path, options.shapes),
    }
    sources: list[LabelSource] = []
    for label_format, parse_file in parsers.items():
        documents = context.files.documents[label_format]
        for splits in context.layout.group_by_split(list(documents)):
            source = ParsedSource(label_format, next(iter(splits)), context.layout)
            for path, split in splits.items():
                labels = parse_file(documents.pop(path), path)
                source.label_files[path] = label_format
                source.add_parser_notes(labels)
                for image in labels.images:
                    _add_project_image(source, path, image, split, context)
            sources.append(source)
    return sources


def read_sidecar_sources(context: ReaderContext) -> list[LabelSource]:
    """Read the formats with one file for each image, which is named after the image."""
    parsers: dict[Format, Callable[[Any, Path, Path], ParsedLabels]] = {
        Format.GEOJSON: lambda data, path, image: parse_geojson(data, path, read_image_size(image)),
        Format.IMAGEJ: lambda _, path, __: parse_imagej_roi(path),
        Format.VOC_XML: lambda _, path, __: parse_voc_xml(path),
    }
    sources: list[LabelSource] = []
    for label_format, parse_file in parsers.items():
        documents = context.files.documents[label_format]
        if not documents:
            continue
        source = ParsedSource(label_format, find_common_directory(documents), context.layout)
        pairs = context.index.pair_files(documents, _list_image_names)
        for path, document in documents.items():
            image_path = pairs.get(path) or _find_only_image(path, context)
            if image_path is None:
                context.inventory.set_status([path], Status.UNREAD, NO_IMAGE)
                continue
            labels = parse_file(document, path, image_path)
            source.add_parser_notes(labels)
            (image,) = labels.images
            if path.suffix.lower() == ".roi" and image_path in source.images:  # one object a file
                source.images[image_path].objects += image.objects
                source.images[image_path].label_paths.append(path)
                source.label_files[path] = label_format
            else:
                source.add_image(image_path, LabelledImage([path], image.objects, image.size))
        sources.append(source)
    return sources


def _add_project_image(
    source: ParsedSource, path: Path, image: ParsedImage, split: str | None, context: ReaderContext
) -> None:
    split = parse_split_name(image.subset or "") or split
    for components in filter(None, map(split_path, image.names)):
        # The path that the tool states selects among images with the same name.
        directories = [name for name in components[:-1] if name != ".."]
        subset = [split] if split and context.layout.get_split(path.parent) != split else []
        stated_path = path.parent.joinpath(*subset, *directories, path.name)
        if match := context.index.find_image(components[-1:], stated_path):
            source.add_image(match.image, LabelledImage([path], image.objects, image.size), split)
            return
    source.missing_image_count += 1
    name = image.names[0] if image.names else ""
    if context.options.unpaired == "auto" and image.objects:
        source.diagnostics.add(Problem.MISSING_IMAGE, f"{name!r} of {path.name}")
    else:
        source.diagnostics.add(Problem.STRAY_LABELS, f"{name!r} of {path.name}")


def _list_image_names(path: Path) -> list[str]:
    """`RoiSet.zip` and single `.roi` files may be in a directory that is named after the image."""
    name = _FILE_AFFIX.sub("", path.stem)
    names = [path.stem, name]
    if not name or path.suffix.lower() == ".roi":
        names += [path.parent.name, _FILE_AFFIX.sub("", path.parent.name)]
    return list(filter(None, names))


def _find_only_image(path: Path, context: ReaderContext) -> Path | None:
    """A file with a generic name, such as `RoiSet.zip`, labels the only image beside it."""
    images = context.index.images_by_directory.get(path.parent, [])
    is_generic = not _FILE_AFFIX.sub("", path.stem) or path.suffix.lower() == ".roi"
    return images[0] if is_generic and len(images) == 1 else None
