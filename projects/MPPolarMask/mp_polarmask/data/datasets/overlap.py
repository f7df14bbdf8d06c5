"""Decides between label sources that label the same images.

Sources with different images are all read. One whose images are all in other sources, with the
same foreground, is a conversion or a subset of them. Any other overlap is an error.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_utils

from ...errors import UserError
from ...ops import trace_rle
from ...structures import compress_rle
from ..image_io import read_stored_values
from .geometry import encode_crop, merge_segmentations
from .label_files import Format
from .label_sources import LabelSource, read_image_size
from .mask_images import MaskSource
from .naming import normalize_class_name, normalize_file_name

_MIN_FOREGROUND_IOU = 0.7  # Converters rasterize differently, and drop crowds and holes.
_MIN_COPY_CORRELATION = 0.98  # of an image's pixels with those of its JPEG copy
_COMPARED_IMAGE_COUNT = 20
_COMPARED_COPY_COUNT = 3  # for each pair of directories


def select_sources(
    sources: Iterable[LabelSource],
) -> tuple[list[LabelSource], dict[LabelSource, LabelSource]]:
    """Return the sources to read, and for each redundant source one that replaces it."""
    selected: list[LabelSource] = []
    redundant = {}
    image_sources: dict[Path, LabelSource] = {}
    images_by_stem: dict[str, list[Path]] = defaultdict(list)
    for source in sorted(sources, key=_compute_priority):
        originals = _find_copies(source, image_sources, images_by_stem)
        originals |= {image: image for image in source.splits if image in image_sources}
        if originals and not _is_complement(source, originals, image_sources):
            other = image_sources[next(iter(originals.values()))]
            is_box_copy = source.has_only_boxes() and not other.has_only_boxes()
            if not is_box_copy and (reason := _find_difference(source, originals, image_sources)):
                raise UserError(
                    f"Images ({len(originals)}, such as {next(iter(originals)).name}) are both in "
                    f"{other} and in {source}, but {reason}. "
                    "Name the one to read, or move the other out of the directory."
                )
            redundant[source] = other
            continue
        selected.append(source)
        for image in source.splits.keys() - image_sources.keys():
            image_sources[image] = source
            images_by_stem[normalize_file_name(image.stem)].append(image)
    return sorted(selected, key=lambda source: source.path), redundant


def _compute_priority(source: LabelSource) -> tuple[object, ...]:
    format_rank = list(Format).index(source.format)
    has_splits = any(source.splits.values())
    depth = len(source.path.parts)
    return source.has_only_boxes(), -len(source.splits), format_rank, not has_splits, depth


def _find_copies(
    source: LabelSource,
    image_sources: Mapping[Path, LabelSource],
    images_by_stem: Mapping[str, list[Path]],
) -> dict[Path, Path]:
    """Map the images that a converter copied or encoded again to those of another format."""
    candidates = defaultdict(list)
    for image in source.splits if image_sources else ():
        others = images_by_stem.get(normalize_file_name(image.stem), [])
        is_unique = len(others) == 1 and others[0] != image
        if is_unique and image_sources[others[0]].format is not source.format:
            candidates[image.parent, others[0].parent].append((image, others[0]))
    return {
        image: original
        for pairs in candidates.values()
        if all(_is_copy(*pair) for pair in pairs[:_COMPARED_COPY_COUNT])
        for image, original in pairs
    }


def _is_copy(first: Path, second: Path) -> bool:
    try:
        arrays = [read_stored_values(path)[0].values for path in (first, second)]
    except UserError:
        return False
    if arrays[0].shape[:2] != arrays[1].shape[:2]:
        return False
    stride = max(arrays[0].shape[:2]) // 512 + 1
    values = np.array([array[::stride, ::stride].mean(2).ravel() for array in arrays])
    if not np.ptp(values, axis=1).all():
        return bool(abs(values[0] - values[1]).max() < 1)
    return bool(np.corrcoef(values)[0, 1] >= _MIN_COPY_CORRELATION)


def _is_complement(
    source: LabelSource, originals: Mapping[Path, Path], image_sources: Mapping[Path, LabelSource]
) -> bool:
    """Whether it adds other classes to the images, or shares some with another split's file."""
    if any(image_sources[image].format is not source.format for image in originals.values()):
        return False
    if source.format in (Format.MASKS, Format.YOLO):
        return False
    others = {image_sources[image] for image in originals.values()}
    splits = source.list_splits()
    other_splits = {split for other in others for split in other.list_splits()}
    if None not in splits | other_splits and splits.isdisjoint(other_splits):
        return True
    names = {name for image in originals for name in _count_classes(source, image)}
    other_names = {n for i in originals.values() for n in _count_classes(image_sources[i], i)}
    return names.isdisjoint(other_names)


def _find_difference(
    source: LabelSource, originals: Mapping[Path, Path], image_sources: Mapping[Path, LabelSource]
) -> str | None:
    if len(originals) < len(source.splits) + source.missing_image_count:
        return "neither has all the images of the other"
    for image, original in originals.items():
        other = image_sources[original]
        if other.format is source.format:
            splits = {source.splits[image], other.splits[original]}
            if len(splits - {None}) > 1:
                return f"they put {image.name} in different splits"
            if _count_classes(source, image) != _count_classes(other, original):
                return f"they have different objects or classes in {image.name}"
    pairs = list(originals.items())[:: len(originals) // _COMPARED_IMAGE_COUNT + 1]
    ious = [
        max(
            _compute_iou(first, second)
            for first in _list_foregrounds(source, image)
            for second in _list_foregrounds(image_sources[original], original)
        )
        for image, original in pairs
    ]
    if np.mean(ious) < _MIN_FOREGROUND_IOU:
        return f"their foregrounds have a mean IoU of only {np.mean(ious):.2f}"
    return None


def _count_classes(source: LabelSource, image: Path) -> Counter[str]:
    return Counter(normalize_class_name(str(item.class_name)) for item in source.get_objects(image))


def _list_foregrounds(source: LabelSource, image: Path) -> Sequence[np.ndarray]:
    """Return the union of the objects. For masks, return it for each plausible background."""
    if isinstance(source, MaskSource):
        arrays = [read_stored_values(p)[0].values for p in source.images[image].label_paths]
        nonzero = [values.any(2) for values in arrays]
        unlike_corner = [(values != values[0, 0]).any(2) for values in arrays]
        same_size = [mask for mask in nonzero if mask.shape == nonzero[0].shape]
        return [np.any(same_size, 0), *nonzero[:4], *unlike_corner[:4]]
    width, height = read_image_size(image) or (1, 1)
    empty = encode_crop(np.zeros((1, 1), bool), 0, 0, height, width)
    rles = [empty]
    for item in source.get_objects(image):
        with suppress(TypeError, ValueError, KeyError):  # Validation reports the record.
            if isinstance(item.segmentation, dict):
                rle = compress_rle(item.segmentation)
                if rle["size"] == [height, width]:
                    trace_rle(rle["counts"], height, width)  # It rejects corrupt counts.
                    rles.append(rle)
            else:
                polygons = [np.array(part, float).ravel() for part in item.segmentation]
                parts = [part.tolist() for part in polygons if np.isfinite(part).all()]
                rles.append(merge_segmentations([parts, empty], height, width))  # type: ignore[arg-type]
    return [mask_utils.decode(mask_utils.merge(rles)) > 0]


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    if first.shape != second.shape:
        return 0.0
    union_area = np.count_nonzero(first | second)
    return np.count_nonzero(first & second) / union_area if union_area else 1.0
