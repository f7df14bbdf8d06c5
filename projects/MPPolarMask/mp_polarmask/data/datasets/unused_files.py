"""Decides what becomes of the files that no label source uses."""

from collections.abc import Iterable
from pathlib import Path

from .diagnostics import Diagnostics, Problem
from .inventory import GENERATED, Inventory, Status, is_image_file
from .label_files import UNKNOWN_FORMAT, UNKNOWN_SUFFIX, Format, LabelFiles
from .label_sources import NO_IMAGE, LabelledImage, LabelSource, ParsedSource, ReaderContext
from .legacy import LEGACY_IGNORED
from .mask_images import compute_mask_scores, list_stem_names
from .naming import Layout, is_in_label_directory, is_visualization_directory
from .pairing import AmbiguousImageError
from .yolo import YoloSource

TEST_SPLIT = "test split"
CELLPOSE_ADVICE = (
    "it is a pickle, which can run code and is never loaded: export the masks with Cellpose's "
    "File > Save masks as PNG/tif, or cellpose.io.save_masks, as NAME_masks.png beside NAME"
)


def ignore_predictions(files: LabelFiles, inventory: Inventory, diagnostics: Diagnostics) -> None:
    """Ignore each output of `predict` that has no corrections, beside other labels."""
    if not inventory.predictions:
        return
    # A COCO file is a complete output, whatever else its directory holds.
    coco_paths = inventory.predictions.keys() & files.documents[Format.COCO].keys()
    directory_paths = inventory.predictions.keys() - coco_paths
    output_directories = {path.parent for path in directory_paths}
    masks = compute_mask_scores(files.images, Layout(inventory.root))
    auxiliary_formats = (Format.CLASS_LIST, Format.SPLIT_LIST)
    label_paths = [
        path
        for label_format, documents in files.documents.items()
        if label_format not in auxiliary_formats
        for path in documents
    ]
    user_paths = [path for path in (*label_paths, *masks) if not inventory.predictions.get(path)]

    def get_output_key(path: Path) -> Path | None:
        """Return the outermost output directory that holds `path`."""
        return next(filter(output_directories.__contains__, reversed(path.parents)), None)

    # A new or modified label file of a generated type means that a user has reviewed the output.
    generated_types = {(get_output_key(path), path.suffix) for path in directory_paths}
    user_types = {(get_output_key(path), path.suffix) for path in user_paths}
    reviewed = {directory for directory, _ in user_types & generated_types}
    ignored = {path for path in directory_paths if get_output_key(path) not in reviewed}
    ignored |= set(filter(inventory.predictions.get, coco_paths))
    if user_paths and ignored:
        inventory.ignore(ignored, GENERATED)
        files.images = [path for path in files.images if path not in ignored]
        for documents in files.documents.values():
            for path in ignored.intersection(documents):
                del documents[path]
        outputs = {path if path in coco_paths else get_output_key(path) for path in ignored}
        for name in sorted(map(str, outputs)):
            diagnostics.add(Problem.UNCORRECTED_PREDICTIONS, name)


def account_for_remaining_files(
    context: ReaderContext,
    sources: list[LabelSource],
    labelled_images: set[Path],
    diagnostics: Diagnostics,
) -> None:
    """Give each file that no source uses its status, and report those that matter."""
    inventory = context.inventory
    documents = context.files.documents
    used_paths = {path for source in sources for path in (*source.splits, *source.label_files)}
    remaining = [path for path in inventory.list_undecided() if path not in used_paths]
    is_test_used = any("test" in source.list_splits() for source in sources)

    def is_in_test_split(path: Path) -> bool:
        return (
            bool(sources) and not is_test_used and context.layout.get_split(path.parent) == "test"
        )

    images = []
    for path in remaining:
        if is_in_test_split(path):
            inventory.ignore([path], TEST_SPLIT)
        elif is_image_file(path) and is_visualization_directory(path.parent):
            inventory.ignore([path], "visualization")
        elif is_image_file(path):
            images.append(path)
        elif path in documents[Format.CLASS_LIST] or path in documents[Format.SPLIT_LIST]:
            inventory.ignore([path], "a list that no label file needs")
        elif path in documents[Format.CELLPOSE_PICKLE]:
            image = _find_image(context, path, [path.name[: -len("_seg.npy")]])
            if image in labelled_images:
                inventory.ignore([path], "Cellpose's pickle of an image with other labels")
            else:
                inventory.set_status([path], Status.UNREAD, CELLPOSE_ADVICE)
        else:
            inventory.set_status([path], Status.UNREAD, "no reader uses it")
    if context.options.image_directory and inventory.statuses:
        labelled_directories = {image.parent for image in labelled_images}
        outside = (path for path in context.index.images if path not in inventory.statuses)
        images += [
            p for p in outside if p not in labelled_images and p.parent in labelled_directories
        ]

    _mark_unknown_label_files(context, set(images))
    for reason, paths in inventory.group_paths(Status.UNREAD).items():
        paths = sorted(set(paths) - used_paths)
        inventory.ignore(filter(is_in_test_split, paths), TEST_SPLIT)
        paths = [path for path in paths if not is_in_test_split(path)]
        problem = Problem.UNPAIRED_LABELS if reason == NO_IMAGE else Problem.UNREAD_LABELS
        if reason == NO_IMAGE and context.options.unpaired != "auto":
            inventory.ignore(paths, "label file without an image")
            problem = Problem.STRAY_LABELS
        elif context.options.legacy_reading:
            inventory.ignore(paths, LEGACY_IGNORED)
            problem = Problem.LEGACY_UNREAD
        for index, path in enumerate(paths):
            suffix = "" if index or reason == NO_IMAGE else f": {reason}"
            diagnostics.add(problem, inventory.format_path(path) + suffix)
    _add_backgrounds(context, sources, images, diagnostics)


def _mark_unknown_label_files(context: ReaderContext, unlabelled_images: set[Path]) -> None:
    """A file in an unknown format that is named after an unlabelled image holds its labels.

    One with an unknown suffix, such as `.npy` or `.mat`, may also be a cache or a camera's sidecar
    file, so it counts only if its directory or its name has a word such as `masks`.
    """
    image_directories = {image.parent for image in unlabelled_images}
    ignored = context.inventory.group_paths(Status.IGNORED)
    paths = ignored.get(UNKNOWN_FORMAT, []) + [
        path
        for path in ignored.get(UNKNOWN_SUFFIX, [])
        if list_stem_names(path)[0] != path.stem
        or (path.parent not in image_directories and is_in_label_directory(path, context.layout))
    ]
    reason = f"it is named after an image without labels, but is {UNKNOWN_FORMAT}"
    for path in paths if unlabelled_images else ():
        if _find_image(context, path, list_stem_names(path)) in unlabelled_images:
            context.inventory.set_status([path], Status.UNREAD, reason)


def _find_image(context: ReaderContext, path: Path, names: list[str]) -> Path | None:
    try:
        match = context.index.find_image(names, path)
    except AmbiguousImageError:
        return None
    return match.image if match else None


def _add_backgrounds(
    context: ReaderContext,
    sources: list[LabelSource],
    images: Iterable[Path],
    diagnostics: Diagnostics,
) -> None:
    """Add the images without a label file as backgrounds where that applies, or leave them out."""
    mode = context.options.unpaired
    has_limit = mode == "auto" and not context.options.legacy_reading
    remaining = dict.fromkeys(images)
    for source in sources:
        if isinstance(source, YoloSource) and mode != "skip" and remaining:
            for image in source.add_backgrounds(remaining, has_limit):
                del remaining[image]
    if mode == "background" and sources and remaining:
        backgrounds = ParsedSource(sources[0].format, context.inventory.root, context.layout)
        for image in remaining:
            backgrounds.add_image(image, LabelledImage([]))
        sources.append(backgrounds)
        return
    context.inventory.ignore(remaining, "image without labels")
    for image in remaining if sources else ():
        diagnostics.add(Problem.UNLABELLED_IMAGE, context.inventory.format_path(image))
