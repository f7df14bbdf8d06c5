"""Distinguishes brush masks from crowds: CVAT and Datumaro give every RLE mask `iscrowd: 1`."""

from collections import Counter
from typing import Any

from ..dataset_dicts import DatasetDict

_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]
_MIN_COCO_CROWD_ID = 9e11
_MIN_ISOLATED_COUNT = 2


def is_from_brush_tool(content: dict[str, Any]) -> bool:
    return content.get("licenses") == _DATUMARO_LICENSES or any(
        isinstance(entry, dict) and isinstance(entry.get("attributes"), dict)
        for entry in content["annotations"][:1000]
    )


def can_be_brush_mask(entry: dict[str, Any]) -> bool:
    """Whether an annotation with `iscrowd: 1` is RLE that nothing else marks as a crowd."""
    is_coco_crowd = isinstance(entry.get("id"), int) and entry["id"] >= _MIN_COCO_CROWD_ID
    attributes = entry.get("attributes")
    has_crowd_attribute = isinstance(attributes, dict) and any(
        attributes.get(key) in (True, "true", "1") for key in ("iscrowd", "is_crowd")
    )
    is_rle = isinstance(entry.get("segmentation"), dict)
    return is_rle and not is_coco_crowd and not has_crowd_attribute


def find_brush_classes(
    records: list[DatasetDict], masks: list[tuple[DatasetDict, DatasetDict]]
) -> set[Any]:
    """Return the category ids whose `masks`, (record, annotation) pairs, cannot be crowds.

    A crowd is the remainder of its class in an image, so crowds are rarer than the class's
    objects, and occur beside them.
    """
    object_counts = Counter(
        item["category_id"] for r in records for item in r["annotations"] if not item["iscrowd"]
    )
    mask_counts = Counter(mask["category_id"] for _, mask in masks)
    isolated_counts = Counter(
        mask["category_id"]
        for record, mask in masks
        if all(
            item["iscrowd"] or item["category_id"] != mask["category_id"]
            for item in record["annotations"]
        )
    )
    brush_ids = {
        key
        for key, count in mask_counts.items()
        if count > object_counts[key] or isolated_counts[key] >= max(count / 2, _MIN_ISOLATED_COUNT)
    }
    # If most masks are brush masks, the tool wrote all of them that way.
    is_majority = 2 * sum(mask_counts[key] for key in brush_ids) > len(masks)
    return set(mask_counts) if is_majority else brush_ids
