"""Reads a file, directory or zip of labels, and accounts for every file in it.

1. The inventory lists the tree, and label files are identified by their content.
2. Each reader pairs its files with images, and returns label sources.
3. Sources that label the same images are compared. All others are read.
4. Each remaining file is ignored for a stated reason, or is an error.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import UserError
from ...garbage_collection import disable_garbage_collection
from .archives import extract_archive
from .class_lists import CLASS_LIST_NAMES
from .coco import CocoSource, read_coco_document, read_coco_sources
from .diagnostics import Diagnostics, Problem
from .image_paths import PathResolver
from .inventory import Inventory, Status, is_image_file, list_images
from .label_files import Format, LabelFiles, classify_file
from .label_sources import LabelSource, ParsedSource, ReaderContext
from .labelme import read_labelme_sources
from .legacy import select_legacy_format, select_legacy_sources
from .mask_images import compute_mask_scores, read_mask_sources
from .naming import Layout
from .options import ReaderOptions
from .overlap import select_sources
from .pairing import ImageIndex
from .tool_files import read_project_sources, read_sidecar_sources
from .unused_files import (
    CELLPOSE_ADVICE,
    TEST_SPLIT,
    account_for_remaining_files,
    ignore_predictions,
)
from .validation import AnnotationSet, restore_splits, validate_document
from .voc import apply_split_lists
from .yolo import read_yolo_sources
from .yolo_yaml import YoloConfig, list_data_directories, parse_yolo_yaml

_SINGLE_FILE_FORMATS = (
    *(Format.LABELME, Format.VIA, Format.CVAT, Format.LABEL_STUDIO, Format.GEOJSON),
    *(Format.IMAGEJ, Format.YOLO_YAML),
)


@dataclass
class Dataset:
    annotation_sets: list[AnnotationSet]  # Their boxes await `boxes.resolve_boxes`.
    inventory: Inventory
    diagnostics: list[Diagnostics]  # of discovery, of each reader and of each annotation set


def read_labels(path: str | Path, options: ReaderOptions) -> Dataset:
    """Read and validate the labels in `path`. The caller reports `Dataset.diagnostics`."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (keeps symbolic links)
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if options.image_directory:
        image_directory = Path(os.path.abspath(options.image_directory))  # noqa: PTH100
        if not image_directory.is_dir():
            raise UserError(f"The image directory {image_directory} does not exist.")
        options = replace(options, image_directory=image_directory)
    diagnostics = Diagnostics(str(path))
    with disable_garbage_collection():
        inventory, sources = _discover_sources(path, options, diagnostics)
        documents = [document for source in sources for document in source.build_documents()]
        for source in sources:
            for label_path, label_format in source.label_files.items():
                inventory.set_status([label_path], Status.LABEL, label_format.value)
            inventory.set_status(source.splits, Status.IMAGE)
        all_diagnostics = [diagnostics, *(source.diagnostics for source in sources)]
        if not documents:
            for entry in all_diagnostics:
                entry.raise_if_fatal()
            raise UserError(
                f"{path} has no labels in a known format: COCO, YOLO, labelme, VIA, CVAT, Label "
                "Studio, GeoJSON, ImageJ ROIs, or masks in a directory `masks` or named like "
                f"`NAME_mask.png`. Its files: {inventory.summarize_counts()}. If these are masks "
                "of images elsewhere, name the image directory too."
            )
        has_both_splits = {document.split == "val" for document in documents} == {True, False}
        for document in documents:
            split = "val" if document.split == "val" else "train"
            document.split = split if has_both_splits else None
        annotation_sets = [validate_document(document, options) for document in documents]
    all_diagnostics += [annotation_set.diagnostics for annotation_set in annotation_sets]
    if len(annotation_sets) == 1:
        annotation_sets = restore_splits(annotation_sets[0])
    return Dataset(annotation_sets, inventory, all_diagnostics)


def _discover_sources(
    path: Path, options: ReaderOptions, diagnostics: Diagnostics
) -> tuple[Inventory, list[LabelSource]]:
    files = LabelFiles()
    named_format = None
    if path.is_file():
        try:
            result = classify_file(path)
        except UserError as error:
            raise UserError(f"Cannot read {path}: {error}") from error
        if not isinstance(result, str) and result[0] is Format.COCO:
            document = read_coco_document(path, result[1], None, options, PathResolver())
            return Inventory(path.parent), [CocoSource({path: document})]
        if not isinstance(result, str) and result[0] in _SINGLE_FILE_FORMATS:
            named_format = result[0]
            files.documents[named_format][path] = result[1]
        elif path.suffix.lower() != ".zip":
            raise UserError(_describe_unusable_file(path, result))

    if named_format:
        inventory = Inventory(path.parent)
        if named_format is not Format.YOLO_YAML and not options.image_directory:
            files.images = list_images(path.parent)
    else:
        inventory = Inventory(path if path.is_dir() else extract_archive(path))
        files.add_files(inventory.add_tree(inventory.root), inventory)
        ignore_predictions(files, inventory, diagnostics)
        if options.legacy_reading:
            named_format = select_legacy_format(files, inventory, diagnostics)
    yolo_configs = _read_yolo_configs(files, inventory, options)
    context = _build_context(files, inventory, options)

    sources = [
        *read_labelme_sources(context),
        *read_project_sources(context),
        *read_sidecar_sources(context),
        *read_coco_sources(context),
        *read_yolo_sources(context, yolo_configs, named_format is Format.YOLO_YAML),
    ]
    if not named_format:
        labelled_images = {image for source in sources for image in source.splits}
        sources += read_mask_sources(context, labelled_images)
    if not options.legacy_reading:
        for source in sources:
            if isinstance(source, ParsedSource):
                apply_split_lists(source, files.documents[Format.SPLIT_LIST])
        sources = _remove_redundant_sources(sources, inventory, diagnostics)
    else:
        sources = select_legacy_sources(sources, named_format)
    labelled_images = {image for source in sources for image in source.splits}
    _remove_test_split(sources, inventory, diagnostics)
    account_for_remaining_files(context, sources, labelled_images, diagnostics)
    return inventory, sources


def _describe_unusable_file(path: Path, classification: tuple[Format, object] | str) -> str:
    if path.name.lower().endswith("_seg.npy"):
        return f"Cannot read {path}: {CELLPOSE_ADVICE}."
    if isinstance(classification, str) and not is_image_file(path) and path.suffix != ".txt":
        return (
            f'Cannot use {path}: {classification}. A COCO file has the lists "images" and '
            '"annotations", and a YOLO data.yaml has `names`.'
        )
    return f"{path} is one file of a data set. Name the directory with all labels and images."


def _read_yolo_configs(
    files: LabelFiles, inventory: Inventory, options: ReaderOptions
) -> list[YoloConfig]:
    """Also add the directories that they name to the inventory, if those are outside the tree."""
    configs = [
        parse_yolo_yaml(path, document, bool(options.image_directory))
        for path, document in files.documents[Format.YOLO_YAML].items()
    ]
    for config in configs:
        directories = sorted(list_data_directories(config)) or [config.path.parent]
        for directory in directories:
            files.add_files(inventory.add_tree(directory), inventory)
    return configs


def _build_context(
    files: LabelFiles, inventory: Inventory, options: ReaderOptions
) -> ReaderContext:
    for name in (*CLASS_LIST_NAMES, "obj.names"):  # The root may be only the label directory.
        if options.image_directory and (path := inventory.root.parent / name).is_file():
            files.documents[Format.CLASS_LIST][path] = None
    candidates = files.images
    images = files.images
    if options.image_directory:
        images = list_images(options.image_directory)
    layout = Layout(inventory.root, [*inventory.statuses, *images])
    mask_scores = compute_mask_scores(candidates, layout)
    if options.image_directory and not inventory.root.is_relative_to(options.image_directory):
        outside = [path for path in candidates if not path.is_relative_to(options.image_directory)]
        mask_scores = {path: mask_scores[path] for path in outside if path in mask_scores}
        mask_scores = mask_scores or dict.fromkeys(outside, 1)
    elif options.image_directory and inventory.root != options.image_directory:
        mask_scores = mask_scores or dict.fromkeys(candidates, 1)
    index = ImageIndex(images, layout, mask_scores)
    return ReaderContext(options, inventory, files, layout, index, mask_scores)


def _remove_redundant_sources(
    sources: Sequence[LabelSource], inventory: Inventory, diagnostics: Diagnostics
) -> list[LabelSource]:
    selected, redundant = select_sources(sources)
    for source, original in redundant.items():
        reason = f"a copy of the {original.format.value} labels"
        if source.has_only_boxes() and not original.has_only_boxes():
            reason = "boxes of images that have outlines"
        inventory.ignore([*source.label_files, *source.splits], reason)
        diagnostics.add(Problem.REDUNDANT_LABELS, f"{source} repeat {original}")
    return selected


def _remove_test_split(
    sources: Sequence[LabelSource], inventory: Inventory, diagnostics: Diagnostics
) -> None:
    splits = {split for source in sources for split in source.list_splits()}
    if "test" in splits and len(splits) > 1:
        for source in sources:
            inventory.ignore(source.remove_split("test"), TEST_SPLIT)
        diagnostics.notes[f"The test split of {diagnostics.name} is left out."] = None
