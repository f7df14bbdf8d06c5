"""Writes the labels that `annotate` read and completed: as COCO, YOLO or labelme."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_utils

from ..data.dataset_dicts import DatasetDict
from ..data.datasets.validation import VALIDATION_IDS_KEY, AnnotationSet
from ..errors import UserError
from ..structures.mask_crop import MaskCrop
from .dataset_writers import DatasetDirectoryWriter
from .polygons import convert_mask_to_polygons
from .result_writers import Result, open_json_list, open_text_file

_READER_KEYS = ("resolved_path", "location", "is_box")  # what the readers add to COCO's entries


def write_coco_file(labels: AnnotationSet, path: Path) -> None:
    """Write `labels`, which were read with `keeps_entries`, with all their source's fields."""
    root = _find_image_root(labels.records)
    images = [
        _copy_entry(record)
        | {"id": record["image_id"], "width": record["width"], "height": record["height"]}
        | {"file_name": Path(record["file_name"]).relative_to(root).as_posix()}
        for record in labels.records
    ]
    source_info = labels.header.get("info")
    info = dict(source_info) if isinstance(source_info, dict) else {}
    info["image_folder"] = os.path.relpath(root.resolve(), path.parent.resolve())
    info.pop(VALIDATION_IDS_KEY, None)
    if val_ids := [record["image_id"] for record in labels.records if record["split"] == "val"]:
        info[VALIDATION_IDS_KEY] = val_ids
    source_categories = {str(entry["name"]): entry for entry in labels.header["categories"]}
    categories = [
        source_categories.get(name, {}) | {"id": key, "name": name}
        for key, name in labels.categories.items()
    ]
    content = labels.header | {"info": info, "categories": categories, "images": images}
    with open_text_file(path) as file:
        file.write(f'{json.dumps(content).removesuffix("}")}, "annotations": ')
        with open_json_list(file) as append_item:
            for entry in _generate_coco_annotations(labels.records):
                append_item(entry)
        file.write("}")


def _find_image_root(records: Sequence[DatasetDict]) -> Path:
    """Return the directory to which the source's file names are relative, or else a common one."""
    roots = {record["file_name"].removesuffix(f"/{record['listed_as']}") for record in records}
    if len(roots) == 1 and (root := roots.pop()) and Path(root).is_dir():
        return Path(root)
    return Path(os.path.commonpath([Path(record["file_name"]).parent for record in records]))


def _copy_entry(item: DatasetDict) -> Result:
    return {key: value for key, value in item["entry"].items() if key not in _READER_KEYS}


def _generate_coco_annotations(records: Sequence[DatasetDict]) -> Iterator[Result]:
    """The source's ids are kept if they are distinct."""
    items = [(record, item) for record in records for item in record["annotations"]]
    source_ids = {str(item["entry"]["id"]) for _, item in items if "id" in item["entry"]}
    for number, (record, item) in enumerate(items, 1):
        entry = _copy_entry(item)
        if len(source_ids) < len(items):
            entry["id"] = number
        entry |= {key: item[key] for key in ("category_id", "iscrowd")}
        entry["image_id"] = record["image_id"]
        rle = item["segmentation"]
        if isinstance(item["segmentation"], list):
            entry["segmentation"] = [polygon.tolist() for polygon in item["segmentation"]]
            rle = None
        if "predicted_iou" in item:
            entry |= {"model_labelled": True, "predicted_iou": item["predicted_iou"], "area": None}
        if not entry.get("area"):
            size = record["height"], record["width"]
            rle = rle or mask_utils.merge(mask_utils.frPyObjects(entry["segmentation"], *size))
            entry["area"] = int(mask_utils.area(rle))
        entry["bbox"] = entry.get("bbox") or item["bbox"]
        yield entry


def build_copy_names(records: Sequence[DatasetDict]) -> dict[str, DatasetDict]:
    """Return the records by the path of their image in a YOLO or labelme data set."""
    records_by_name = {}
    for split in dict.fromkeys(record["split"] for record in records):
        split_records = [record for record in records if record["split"] == split]
        root = os.path.commonpath([Path(record["file_name"]).parent for record in split_records])
        for record in split_records:
            if record.get("ignore_exif"):
                raise UserError(
                    f"The labels of {record['file_name']} ignore its EXIF rotation, which YOLO and "
                    "labelme apply. Omit --dataset, and correct the COCO file."
                )
            name = Path(split or "", os.path.relpath(record["file_name"], root))
            records_by_name[name.as_posix()] = record
    return records_by_name


def write_dataset_directory(
    writer: DatasetDirectoryWriter, labels: AnnotationSet, records: dict[str, DatasetDict]
) -> None:
    """Write the objects of `records`, from `build_copy_names`. The formats have no crowds."""
    class_indices = {key: index for index, key in enumerate(labels.categories)}
    has_splits = any(record["split"] for record in records.values())
    writer.register_classes(list(labels.categories.values()), has_splits)
    for name, record in records.items():
        objects = [
            (class_indices[item["category_id"]], _list_polygons(item), _describe_origin(item))
            for item in record["annotations"]
            if not item["iscrowd"]
        ]
        writer.write_polygons(record | {"file_name": name}, objects)


def _describe_origin(item: DatasetDict) -> str:
    if "predicted_iou" not in item:
        return ""
    return f"Model-labelled by SAM, with a predicted IoU of {item['predicted_iou']:.2f}"


def _list_polygons(item: DatasetDict) -> list[np.ndarray]:
    if isinstance(rle := item["segmentation"], dict):
        return convert_mask_to_polygons(MaskCrop.from_rle(rle, [0, 0, *rle["size"][::-1]]))
    return [polygon.reshape(-1, 2) for polygon in item["segmentation"]]
