"""Identifies label files by their content."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ...errors import UserError
from .class_lists import CLASS_LIST_NAMES
from .cvat import is_cvat
from .geojson import is_geojson
from .imagej_roi import is_imagej_roi
from .inventory import Inventory, Status, is_image_file
from .label_studio import is_label_studio
from .naming import parse_split_name
from .via import is_via

OTHER_COCO_TASK = "COCO annotations for another task"
UNKNOWN_SUFFIX = "neither an image nor labels"
UNKNOWN_FORMAT = "not in a known label format"
YAML_SUFFIXES = (".yaml", ".yml")
_OTHER_COCO_TASK_NAME = re.compile(
    r"(captions|person_keypoints|panoptic|stuff|image_info)_(train|val|test|unlabeled)[-\w]*\d{4}"
)
# It matches a decimal comma too, for the YOLO reader to report.
_NUMBER = r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?"
_YOLO_ROW = re.compile(rf"{_NUMBER}(\s+{_NUMBER})+\s*(#.*)?")


class Format(Enum):
    """Of two copies of the same labels, the earlier format is taken for the original."""

    LABELME = "labelme"
    VIA = "VIA"
    CVAT = "CVAT"
    LABEL_STUDIO = "Label Studio"
    GEOJSON = "GeoJSON"
    IMAGEJ = "ImageJ"
    COCO = "COCO"
    YOLO = "YOLO"
    MASKS = "masks"
    VOC_XML = "VOC XML"
    CELLPOSE_PICKLE = "Cellpose _seg.npy"
    YOLO_YAML = "YOLO YAML"
    CLASS_LIST = "class list"
    SPLIT_LIST = "split list"


@dataclass
class LabelFiles:
    images: list[Path] = field(default_factory=list)  # including masks
    # By format and path: the parsed JSON or YAML document, whether a YOLO file has rows, or None.
    documents: dict[Format, dict[Path, Any]] = field(default_factory=lambda: defaultdict(dict))
    yaml_errors: dict[Path, str] = field(default_factory=dict)

    def add_files(self, paths: list[Path], inventory: Inventory) -> None:
        """Classify `paths`. Those that are neither images nor label files get their status."""
        for path in paths:
            if any(map(_OTHER_COCO_TASK_NAME.match, (path.parent.name, path.name))):
                inventory.ignore([path], OTHER_COCO_TASK)
            elif is_image_file(path):
                self.images.append(path)
            else:
                self._add_file(path, inventory)

    def _add_file(self, path: Path, inventory: Inventory) -> None:
        try:
            result = classify_file(path)
        except UserError as error:
            if path.suffix.lower() in YAML_SUFFIXES:  # It matters only beside YOLO labels.
                self.yaml_errors[path] = str(error)
                inventory.ignore([path], UNKNOWN_FORMAT)
            else:
                inventory.set_status([path], Status.UNREAD, str(error))
            return
        if isinstance(result, str):
            inventory.ignore([path], result)
        else:
            self.documents[result[0]][path] = result[1]


def classify_file(path: Path) -> tuple[Format, Any] | str:
    """Return the file's format and document, or the reason to ignore it.

    Raises:
        UserError: The file is malformed. The message has the cause, without the path.
    """
    suffix = path.suffix.lower()
    if not path.is_file():
        return "not a regular file"
    try:
        if suffix in (".json", ".geojson"):
            return _classify_json(path)
        if suffix in YAML_SUFFIXES:
            # BaseLoader keeps text as text: YAML takes a class `no` for False, and `010` for 8.
            document = next(yaml.load_all(path.read_bytes(), yaml.BaseLoader), None)
            keys = set(map(str.lower, document)) if isinstance(document, dict) else set()
            is_yolo = "names" in keys or {"nc", "train"} <= keys  # A model's file has `nc` too.
            return (Format.YOLO_YAML, document) if is_yolo else UNKNOWN_FORMAT
        if suffix == ".xml":
            return _classify_xml(path)
        if suffix == ".names" or path.name.lower() in (*CLASS_LIST_NAMES, "_darknet.labels"):
            return Format.CLASS_LIST, None
        if suffix == ".txt":
            return _classify_text(path)
        if path.name.lower().endswith("_seg.npy"):
            return Format.CELLPOSE_PICKLE, None
        if suffix in (".roi", ".zip") and is_imagej_roi(path):
            return Format.IMAGEJ, None
    except (OSError, ValueError, RecursionError, yaml.YAMLError, ElementTree.ParseError) as error:
        message = " ".join(str(error).split())
        raise UserError(f"it is not valid {suffix[1:].upper()}: {message}") from error
    return "archive inside the data set" if suffix == ".zip" else UNKNOWN_SUFFIX


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").splitlines()
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _classify_json(path: Path) -> tuple[Format, Any] | str:
    try:
        return _classify_document(json.loads(path.read_bytes()))
    except json.JSONDecodeError as error:
        is_json_lines = error.msg == "Extra data"
        if (
            is_json_lines
            and _classify_document(json.loads(error.doc[: error.pos])) == UNKNOWN_FORMAT
        ):
            return UNKNOWN_FORMAT
        raise


def _classify_document(document: Any) -> tuple[Format, Any] | str:
    if isinstance(document, dict):
        if isinstance(document.get("shapes"), list):
            # The embedded image would fill the memory. It is read again if its file is missing.
            document["imageData"] = bool(document.get("imageData"))
            return Format.LABELME, document
        if {"images", "annotations"} <= document.keys():
            annotations = document["annotations"]
            first = annotations[0] if isinstance(annotations, list) and annotations else {}
            is_other_task = isinstance(first, dict) and first.keys() & {"caption", "segments_info"}
            return OTHER_COCO_TASK if is_other_task else (Format.COCO, document)
    predicates = {
        Format.VIA: is_via,
        Format.LABEL_STUDIO: is_label_studio,
        Format.GEOJSON: is_geojson,
    }
    for label_format, predicate in predicates.items():
        if predicate(document):
            return label_format, document
    is_partial_coco = (
        isinstance(document, dict) and {"annotations", "categories"} <= document.keys()
    )
    return (Format.COCO, document) if is_partial_coco else UNKNOWN_FORMAT


def _classify_xml(path: Path) -> tuple[Format, Any] | str:
    if is_cvat(path):
        return Format.CVAT, None
    with path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, ["start"]))
    return (Format.VOC_XML, None) if root.tag == "annotation" else UNKNOWN_FORMAT


def _classify_text(path: Path) -> tuple[Format, Any] | str:
    # UTF-16 digits are classified too, for `read_lines` to name the encoding.
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        lines = (line.replace("\0", "").strip() for line in file)
        rows = (line for line in lines if line and not line.startswith("#"))
        first_row = next(rows, "")
    if first_row.startswith(("{", "[")):  # A browser or Notepad saves JSON as .txt.
        with suppress(ValueError):
            return _classify_json(path)
    if not first_row or _YOLO_ROW.fullmatch(first_row):
        return Format.YOLO, bool(first_row)
    return (Format.SPLIT_LIST, None) if parse_split_name(path.stem) else UNKNOWN_FORMAT
