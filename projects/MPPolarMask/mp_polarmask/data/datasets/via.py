"""Parses the JSON projects and annotation exports of the VGG Image Annotator, versions 1 to 3."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UserError
from .geometry import build_ellipse, build_polygon, build_rectangle, convert_points
from .parsed import (
    ParsedImage,
    ParsedLabels,
    ParsedObject,
    Polygons,
    SkippedRecord,
    SkipReason,
    report_malformed,
)

_CLASS_ATTRIBUTES = ("class", "classes", "class_name", "label", "labels", "category")
_SHAPES_WITHOUT_AREA = ("point", "line")
_MAX_GAP_FRACTION = 0.1  # of a closed polyline's length
# Version 3 stores a shape as its id and its numbers.
_VERSION_3_SHAPES = {
    1: ("point", ()),
    2: ("rect", ("x", "y", "width", "height")),
    3: ("circle", ("cx", "cy", "r")),
    4: ("ellipse", ("cx", "cy", "rx", "ry")),
    5: ("line", ()),
    6: ("polyline", ()),
    7: ("polygon", ()),
}


@dataclass(frozen=True)
class _Region:
    shape: Mapping[str, Any]  # `shape_attributes` of versions 1 and 2
    attributes: Mapping[str, list[str]]  # the values that are set; a checkbox may have several


def is_via(document: Any) -> bool:
    if isinstance(document, dict) and ("_via_img_metadata" in document or _is_version_3(document)):
        return True
    first = next(iter(_list_items(document)), None) if isinstance(document, dict | list) else None
    return isinstance(first, dict) and "filename" in first and "regions" in first


def parse_via(document: Any, path: Path, class_attribute: str = "") -> ParsedLabels:
    """Return the regions of each image.

    Args:
        document: The parsed JSON.
        path: The file's path, for messages.
        class_attribute: The region attribute that holds the class, "none" for a single class, or
            empty to select it automatically.
    """
    with report_malformed(str(path)):
        is_version_3 = isinstance(document, dict) and _is_version_3(document)
        files = list(_read_version_3(document) if is_version_3 else _read_version_2(document, path))
        attribute_names = {
            name
            for _, regions in files
            for region in regions
            if region.shape.get("name") not in _SHAPES_WITHOUT_AREA
            for name in region.attributes
        }
    attribute = _select_class_attribute(attribute_names, class_attribute, path)
    labels = ParsedLabels()
    if attribute:
        labels.notes.append(
            f"In {path}, the class is the region attribute {attribute!r}. "
            "--class-attribute selects another, or none."
        )
    for file_name, regions in files:
        labels.images.append(image := ParsedImage((file_name,)))
        for number, region in enumerate(regions, 1):
            location = f"{path.name}, {file_name}, region {number}"
            with report_malformed(location):
                if (polygons := _build_polygons(region.shape)) is None:
                    labels.skipped.append(SkippedRecord(SkipReason.NO_AREA, location))
                    continue
                class_names = region.attributes.get(attribute, [])
                if len(class_names) > 1:
                    raise ValueError(f"it has several classes, {class_names}. Keep one.")
                class_name = class_names[0] if class_names else None
                is_box = region.shape["name"] == "rect"
                image.objects.append(ParsedObject(location, class_name, polygons, is_box))
    return labels


def _is_version_3(document: dict[str, Any]) -> bool:
    return {"project", "file", "view", "metadata"} <= document.keys()


def _list_items(collection: Any) -> list[Any]:
    """VIA stores some lists as objects, depending on its version."""
    return list(collection.values() if isinstance(collection, dict) else collection or ())


def _read_version_2(document: Any, path: Path) -> Iterator[tuple[str, list[_Region]]]:
    definitions: dict[str, Any] = {}
    if isinstance(document, dict) and "_via_img_metadata" in document:
        definitions = (document.get("_via_attributes") or {}).get("region") or {}
        document = document["_via_img_metadata"]
    for entry in _list_items(document):
        regions = []
        with report_malformed(f"{path}, {entry['filename']}"):
            for region in filter(None, _list_items(entry["regions"])):
                attributes = {}
                for name, value in (region.get("region_attributes") or {}).items():
                    is_checkbox = isinstance(value, dict)
                    keys = [key for key in value if value[key]] if is_checkbox else [value]
                    if values := _describe_options(keys, definitions.get(name, {})):
                        attributes[name] = values
                regions.append(_Region(dict(region["shape_attributes"]), attributes))
        yield str(entry["filename"]), regions


def _read_version_3(document: dict[str, Any]) -> Iterator[tuple[str, list[_Region]]]:
    regions: dict[str, list[_Region]] = {file_id: [] for file_id in document["file"]}
    for entry in document["metadata"].values():
        if not entry["xy"]:  # an attribute of the whole file
            continue
        if entry.get("z"):
            raise ValueError("it annotates a video. Annotate the frames as images.")
        shape_id, *numbers = entry["xy"]
        name, fields = _VERSION_3_SHAPES.get(shape_id, (f"with the id {shape_id}", ()))
        shape = {"name": name, "all_points_x": numbers[::2], "all_points_y": numbers[1::2]}
        attributes = {}
        for attribute_id, value in entry["av"].items():
            definition = document["attribute"][attribute_id]
            keys = str(value).split(",") if definition.get("options") else [value]
            if values := _describe_options(keys, definition):
                attributes[definition["aname"]] = values
        file_id = str(document["view"][str(entry["vid"])]["fid_list"][0])
        regions[file_id].append(_Region(shape | dict(zip(fields, numbers)), attributes))
    return ((str(document["file"][file_id]["fname"]), regions[file_id]) for file_id in regions)


def _describe_options(keys: list[Any], definition: Mapping[str, Any]) -> list[str]:
    """Drop empty values, and replace an option's numeric id by its description."""
    options = definition.get("options") or {}
    texts = filter(None, (str(key).strip() for key in keys if key is not None))
    return [str(options.get(text) or text) if text.isdigit() else text for text in texts]


def _select_class_attribute(names: set[str], requested: str, path: Path) -> str:
    if requested in names:
        return requested
    if requested == "none" or not names:
        return ""
    conventional = {name for name in names if name.lower() in _CLASS_ATTRIBUTES}
    if not requested and len(conventional or names) == 1:
        return min(conventional or names)
    raise UserError(
        f"The regions in {path} have the attributes {', '.join(map(repr, sorted(names)))}. Use "
        "--class-attribute NAME for the one that is the class, or --class-attribute none."
    )


def _is_closed(points: np.ndarray) -> bool:
    """Whether a polyline ends near its start, as when it is used to draw an outline."""
    length = float(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())
    return len(points) > 3 and math.dist(points[0], points[-1]) <= _MAX_GAP_FRACTION * length


def _build_polygons(shape: Mapping[str, Any]) -> Polygons | None:
    """Return None for a shape without area."""
    match shape["name"]:
        case "polygon" | "polyline":
            x_values, y_values = shape["all_points_x"], shape["all_points_y"]
            if len(x_values) != len(y_values):
                raise ValueError(f"it has {len(x_values)} x and {len(y_values)} y coordinates")
            points = convert_points(list(zip(x_values, y_values)))
            is_outline = shape["name"] == "polygon" or _is_closed(points)
            return build_polygon(points) if is_outline else None
        case "rect":
            return build_rectangle((shape["x"], shape["y"]), (shape["width"], shape["height"]))
        case "circle":
            return build_ellipse((shape["cx"], shape["cy"]), (shape["r"], shape["r"]))
        case "ellipse":
            degrees = math.degrees(float(shape.get("theta") or 0))
            return build_ellipse((shape["cx"], shape["cy"]), (shape["rx"], shape["ry"]), degrees)
        case "point" | "line":
            return None
    raise ValueError(f"the shape {shape['name']!r} is not supported")
