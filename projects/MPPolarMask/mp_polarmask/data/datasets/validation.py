"""Validates a COCO document, to which every format is converted, and builds dataset dicts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from detectron2.structures import BoxMode

from ...errors import UserError
from ...formatting import format_count
from ..dataset_dicts import DatasetDict
from ..image_types import check_pixel_count
from .coco_builder import DEFAULT_CLASS_NAME, CocoDocument
from .crowd_flags import can_be_brush_mask, find_brush_classes, is_from_brush_tool
from .diagnostics import Diagnostics, Problem
from .image_paths import find_images
from .naming import normalize_class_name
from .options import ReaderOptions
from .segmentations import read_polygons, read_rle

VALIDATION_IDS_KEY = "validation_image_ids"  # in the `info` of a file from `annotate`
_BOX_TOLERANCE = 2.0  # pixels
_MIN_BOX_SIZE = 2.0  # pixels: tools export thinner objects without a mask


@dataclass
class AnnotationSet:
    """Detectron2's dataset dicts, but each `category_id` is still the file's.

    An object with only a bounding box has `is_box`, and its `segmentation` is that rectangle, until
    `boxes.resolve_boxes` or `box_masks.segment_boxes` replaces it.
    """

    records: list[DatasetDict]
    categories: dict[Any, str]  # the names of those with annotations, by id
    diagnostics: Diagnostics
    split: str | None = None  # "train" or "val", if the source has both
    has_images: bool = True  # False if the images were not checked
    header: dict[str, Any] = field(default_factory=dict)  # the document, without its two long lists


def validate_document(document: CocoDocument, options: ReaderOptions) -> AnnotationSet:
    """Also validate the images, if the document has an image directory.

    With `options.keeps_entries`, the result is to be written again: each record and annotation has
    its COCO `entry`, and unused categories and thin boxes are kept.
    """
    crowd_masks = options.crowd_masks
    content = document.content
    diagnostics = document.diagnostics
    parse_image = partial(_parse_image_entry, keeps_entry=options.keeps_entries)
    records_by_id = _index_entries(content["images"], "image", parse_image, diagnostics)
    records = list(records_by_id.values())
    names = _read_class_names(content, diagnostics)
    if document.image_directory is not None:
        find_images(records, document.image_directory, diagnostics)
    has_brush_masks = crowd_masks == "objects" or is_from_brush_tool(content)
    entries = content["annotations"]
    crowd_candidates = []
    for index, entry in enumerate(entries):
        entries[index] = None  # The parsed file is most of the memory.
        try:
            added = _add_annotation(entry, records_by_id, names, diagnostics, options.keeps_entries)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            location = isinstance(entry, dict) and entry.get("location")
            location = location or f"annotations[{index}]"
            diagnostics.add(Problem.BAD_RECORD, f"{location}: {_format_error(error)}")
        else:
            if added and added[1]["iscrowd"] and can_be_brush_mask(entry):
                crowd_candidates.append(added)

    if crowd_candidates and crowd_masks != "crowds":
        brush_ids = names if has_brush_masks else find_brush_classes(records, crowd_candidates)
        for record, item in crowd_candidates:
            item["iscrowd"] = int(item["category_id"] not in brush_ids)
            location = f"{names[item['category_id']]!r} in image {record['image_id']}"
            diagnostics.add(Problem.MAYBE_PAINTED if item["iscrowd"] else Problem.PAINTED, location)
    categories = _select_used_classes(records, names, diagnostics)
    categories = names if options.keeps_entries else categories
    has_images = document.image_directory is not None
    header = {key: value for key, value in content.items() if key not in ("images", "annotations")}
    return AnnotationSet(records, categories, diagnostics, document.split, has_images, header)


def restore_splits(labels: AnnotationSet) -> list[AnnotationSet]:
    """Return a training and a validation set, if `annotate` wrote both to this one file."""
    info = labels.header.get("info")
    val_ids = info.get(VALIDATION_IDS_KEY) if isinstance(info, dict) else None
    val_keys = set(map(str, val_ids)) if isinstance(val_ids, list) else set()
    splits: dict[str, list[DatasetDict]] = {"train": [], "val": []}
    for record in labels.records:
        splits["val" if str(record["image_id"]) in val_keys else "train"].append(record)
    if not all(splits.values()):
        return [labels]
    return [replace(labels, records=records, split=key) for key, records in splits.items()]


def has_segmentation(entry: dict[str, Any]) -> bool:
    return bool(entry.get("segmentation")) and entry["segmentation"] != [[]]


def _read_class_names(content: dict[str, Any], diagnostics: Diagnostics) -> dict[Any, str]:
    if content["categories"]:
        return _index_entries(content["categories"], "category", _parse_class_name, diagnostics)
    keys = set()
    for entry in content["annotations"]:
        with suppress(ValueError, AttributeError, OverflowError):  # Reported when it is read.
            keys.add(_parse_id(entry.get("category_id")))
    names = {key: str(key) if len(keys) > 1 else DEFAULT_CLASS_NAME for key in keys or [1]}
    for name in names.values() if keys else ():
        diagnostics.add(Problem.NO_CATEGORIES, repr(name))
    return names


def _select_used_classes(
    records: list[DatasetDict], names: dict[Any, str], diagnostics: Diagnostics
) -> dict[Any, str]:
    items = [item for record in records for item in record["annotations"]]
    used_ids = {item["category_id"] for item in items}
    used_names = {names[key] for key in used_ids}
    object_names = {names[item["category_id"]] for item in items if not item["iscrowd"]}
    if items and all(x + w <= 1.1 and y + h <= 1.1 for x, y, w, h in (i["bbox"] for i in items)):
        diagnostics.add(Problem.NOT_PIXELS, format_count(len(items), "object"))
    if not object_names:
        diagnostics.add(
            Problem.NO_OBJECTS,
            f"{format_count(len(records), 'image')}, {format_count(len(items), 'crowd region')}",
        )
    for name in dict.fromkeys(names.values()):
        if used_names and name not in used_names:
            diagnostics.add(Problem.UNUSED_CATEGORY, repr(name))
        elif object_names and name not in object_names:
            diagnostics.add(Problem.ONLY_CROWDS, repr(name))
    return {
        key: names[key] for key in sorted(used_ids, key=lambda key: (isinstance(key, str), key))
    }


def _format_error(error: Exception) -> str:
    return f"no {error}" if isinstance(error, KeyError) else str(error)


def _parse_id(value: Any) -> int | str:
    """Return the same id for 7, 7.0 and "7"."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else value
    if isinstance(value, (int, float)) and value == int(value):
        return int(value)
    raise ValueError(f"{value!r} is not an id")


def _parse_class_name(entry: dict[str, Any]) -> str:
    if entry["name"] is None:
        raise ValueError("its name is null")
    return normalize_class_name(str(entry["name"]))


def _index_entries[T](
    entries: list[Any], kind: str, parse_entry: Callable[[Any], T], diagnostics: Diagnostics
) -> dict[Any, T]:
    values: dict[Any, T] = {}
    for number, entry in enumerate(entries, 1):
        try:
            key = _parse_id(entry["id"])
            value = parse_entry(entry)
        except UserError as error:
            diagnostics.add(Problem.OVER_LIMIT, f"{kind} {entry['id']}: {error}")
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            diagnostics.add(Problem.BAD_RECORD, f"{kind} number {number}: {_format_error(error)}")
        else:
            if values.setdefault(key, value) != value:
                diagnostics.add(Problem.REPEATED_ID, f"{kind} id {key}")
    return values


def _parse_image_entry(entry: dict[str, Any], keeps_entry: bool) -> DatasetDict:
    # A size of 0 is unknown, and is read from the image.
    width, height = (round(float(entry.get(key) or 0)) for key in ("width", "height"))
    if width and height:
        check_pixel_count(width, height)
    record: DatasetDict = {
        "image_id": _parse_id(entry["id"]),
        "file_name": str(entry["file_name"]),
        "width": width,
        "height": height,
        "annotations": [],
    }
    if entry.get("resolved_path"):
        record["resolved_path"] = entry["resolved_path"]
    if keeps_entry:
        record["entry"] = entry
    return record


def _add_annotation(
    entry: dict[str, Any],
    records: dict[Any, DatasetDict],
    names: dict[Any, str],
    diagnostics: Diagnostics,
    keeps_entry: bool,
) -> tuple[DatasetDict, DatasetDict] | None:
    """Return the image's record and the new annotation, unless it is skipped."""
    is_implied = len(names) == 1 and entry.get("category_id") is None
    category_id = next(iter(names)) if is_implied else _parse_id(entry["category_id"])
    image_id = _parse_id(entry["image_id"])
    if image_id not in records or category_id not in names:
        unknown = f"category {category_id}" if image_id in records else f"image {image_id}"
        diagnostics.add(Problem.UNKNOWN_ID, f"annotation {entry.get('id')} names {unknown}")
        return None
    record = records[image_id]
    segmentation: Any = entry.get("segmentation")
    location = entry.get("location") or f"annotation {entry.get('id')} of image {image_id}"
    is_crowd = entry.get("iscrowd") in (1, "1", "true")
    is_box = entry.get("is_box") is True
    if not has_segmentation(entry):
        x, y, width, height = map(float, entry.get("bbox") or (0, 0, 0, 0))
        if min(width, height) < (0 if keeps_entry else _MIN_BOX_SIZE):
            diagnostics.add(Problem.DEGENERATE, location)
            return None
        segmentation = [[x, y, x + width, y, x + width, y + height, x, y + height]]
        is_box = True

    read_segmentation: Any = read_rle if isinstance(segmentation, dict) else read_polygons
    segmentation, box = read_segmentation(segmentation, record, location, diagnostics)
    if box is None:
        return None
    left, top, right, bottom = box
    if right <= 0 or bottom <= 0 or 0 < record["width"] <= left or 0 < record["height"] <= top:
        diagnostics.add(Problem.OUTSIDE, location)
        return None
    bbox = [left, top, right - left, bottom - top]
    item = {"category_id": category_id, "iscrowd": int(is_crowd), "segmentation": segmentation}
    item |= {"bbox": bbox, "bbox_mode": BoxMode.XYWH_ABS}
    if (
        entry.get("model_labelled") is True
        and "predicted_iou" in entry
        and not (is_box or is_crowd)
    ):
        x, y, width, height = map(float, entry.get("bbox") or bbox)  # the true box
        item |= {"bbox": [x, y, width, height], "predicted_iou": float(entry["predicted_iou"])}
    elif not all(map(_is_near, entry.get("bbox") or (), bbox)):
        diagnostics.add(Problem.WRONG_BOX, location)
    if keeps_entry:
        item["entry"] = entry
    if is_box and not is_crowd:
        item["is_box"] = True
    record["annotations"].append(item)
    return record, item


def _is_near(stated: Any, actual: float) -> bool:
    return stated not in (None, "") and abs(float(stated) - actual) <= _BOX_TOLERANCE
