"""Reads labelme and X-AnyLabeling JSON, one file for each image."""

import base64
import hashlib
import io
import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils
from PIL import Image

from ...errors import UserError
from ...structures import convert_mask_to_rle
from ..image_types import check_pixel_count
from .archives import get_cache_directory
from .diagnostics import Diagnostics, Problem
from .geometry import encode_crop, merge_segmentations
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
from .naming import normalize_class_name, split_path
from .parsed import ParsedObject, Polygons, Rle, report_malformed

_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip", "cuboid")
_POLYGON_TYPES = ("polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral")
_IGNORE_LABEL = "__ignore__"
_ERASER_LABEL = "_background_"


def read_labelme_sources(context: ReaderContext) -> list[LabelSource]:
    documents = context.files.documents[Format.LABELME]
    if not documents:
        return []
    source = ParsedSource(Format.LABELME, find_common_directory(documents), context.layout)
    # Users rename the two files together, and leave `imagePath` as it was.
    pairs = context.index.pair_files(
        (path for path in documents if not _has_matching_image_path(path, documents[path])),
        lambda path: [path.stem, _get_image_path(path, documents[path]).stem],
    )
    for path, document in documents.items():
        try:
            with report_malformed(path.name):
                image = _find_image(path, document, pairs.get(path))
                if image is None:
                    context.inventory.set_status([path], Status.UNREAD, NO_IMAGE)
                else:
                    labelled_image = _parse_image(path, document, image, source.diagnostics)
                    if context.options.legacy_reading:
                        objects = labelled_image.objects
                        labelled_image.objects = [replace(item, is_box=False) for item in objects]
                    source.add_image(image, labelled_image)
        except (UserError, OSError) as error:
            context.inventory.set_status([path], Status.UNREAD, str(error))
    return [source]


def _get_image_path(path: Path, document: dict[str, Any]) -> Path:
    components = split_path(str(document.get("imagePath") or path.name))
    return Path(os.path.normpath(path.parent.joinpath(*components)))


def _has_matching_image_path(path: Path, document: dict[str, Any]) -> bool:
    image = _get_image_path(path, document)
    return image.stem == path.stem and image != path and image.is_file()


def _find_image(path: Path, document: dict[str, Any], paired: Path | None) -> Path | None:
    """Return the image that is named as the file, the embedded one, or that of `imagePath`."""
    has_other_labels = (
        paired and paired.parent != path.parent and paired.with_suffix(".json").exists()
    )
    if paired and not (has_other_labels and document["imageData"]):
        return paired
    stated = _get_image_path(path, document)
    if not document["imageData"] or _has_matching_image_path(path, document):
        return stated if stated != path and stated.is_file() else None
    data = base64.b64decode(json.loads(path.read_bytes())["imageData"])
    copy = get_cache_directory() / "embedded" / hashlib.sha256(data).hexdigest()[:16] / stated.name
    if not copy.is_file() or copy.stat().st_size != len(data):
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    return copy


def _parse_image(
    path: Path, document: dict[str, Any], image: Path, diagnostics: Diagnostics
) -> LabelledImage:
    """Shapes with one label and `group_id` are one object. An eraser cuts the earlier shapes."""
    stated_size = document.get("imageWidth"), document.get("imageHeight")
    size: Any = stated_size if all(stated_size) else read_image_size(image)
    if size is None:
        return LabelledImage([path])
    width, height = (round(float(value)) for value in size)
    check_pixel_count(width, height)
    groups: dict[tuple[str, str], ParsedObject] = {}
    for number, shape in enumerate(document["shapes"], 1):
        location = f"{path.name}, shape {number}"
        label = normalize_class_name(str("" if shape.get("label") is None else shape["label"]))
        shape_type = str(shape.get("shape_type") or "polygon")
        if shape_type in _TYPES_WITHOUT_AREA:
            diagnostics.add(Problem.NO_AREA, location)
            continue
        if not label:
            diagnostics.add(Problem.BAD_RECORD, f"{location} has no label")
            continue
        segmentation = _parse_shape(shape, shape_type, height, width)
        if label == _ERASER_LABEL:
            eraser = _encode_rle(segmentation, height, width)
            groups = {key: _erase_region(item, eraser) for key, item in groups.items()}
            continue
        group_id = shape.get("group_id")
        key = label, location if group_id in (None, "") else str(group_id)
        is_box = shape_type == "rectangle" and key not in groups
        if key in groups:
            location = groups[key].location
            parts = [groups[key].segmentation, segmentation]
            segmentation = merge_segmentations(parts, height, width)
        is_ignored = label == _IGNORE_LABEL
        class_name = None if is_ignored else label
        groups[key] = ParsedObject(location, class_name, segmentation, is_box, is_ignored)
    return LabelledImage([path], list(groups.values()), (width, height))


def _parse_shape(shape: dict[str, Any], shape_type: str, height: int, width: int) -> Polygons | Rle:
    points = np.array(shape["points"], float).reshape(-1, 2)
    if shape_type == "mask":
        image = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
        check_pixel_count(*image.size)
        left, top = points.min(0).round().astype(int).tolist()
        return encode_crop(np.asarray(image.convert("L")) > 0, left, top, height, width)
    if shape_type == "circle":
        center, rim = points
        radius = math.dist(center, rim)
        angles = np.linspace(0, 2 * np.pi, int(np.clip(3 * radius, 32, 360)), endpoint=False)
        points = center + radius * np.c_[np.cos(angles), np.sin(angles)]
    elif shape_type == "rectangle" and len(points) == 2:
        points = points[[[0, 0], [1, 0], [1, 1], [0, 1]], [0, 1]]
    elif shape_type not in _POLYGON_TYPES:
        raise ValueError(f"unknown shape_type {shape_type}")
    return [points.ravel().tolist()]


def _erase_region(item: ParsedObject, eraser: Rle) -> ParsedObject:
    """A rectangle with a part erased is no longer a box."""
    rle = _encode_rle(item.segmentation, *eraser["size"])
    if not mask_utils.area(mask_utils.merge([rle, eraser], True)):
        return item
    remainder = convert_mask_to_rle(mask_utils.decode(rle) > mask_utils.decode(eraser))
    return ParsedObject(item.location, item.class_name, remainder, is_ignored=item.is_ignored)


def _encode_rle(segmentation: Polygons | Rle, height: int, width: int) -> Any:
    empty = encode_crop(np.zeros((1, 1), bool), 0, 0, height, width)
    return merge_segmentations([segmentation, empty], height, width)
