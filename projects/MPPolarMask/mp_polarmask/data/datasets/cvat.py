"""Parses the XML of CVAT's export format "CVAT for images 1.1"."""

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from ...errors import UserError
from ..image_types import check_pixel_count
from .geometry import (
    build_ellipse,
    build_polygon,
    build_rectangle,
    encode_crop,
    merge_segmentations,
)
from .parsed import (
    ParsedImage,
    ParsedLabels,
    ParsedObject,
    Polygons,
    Rle,
    SkippedRecord,
    SkipReason,
    report_malformed,
)

_SHAPES_WITHOUT_AREA = ("polyline", "points", "skeleton", "cuboid")
_CROWD_ATTRIBUTES = ("iscrowd", "is_crowd")


def is_cvat(path: Path) -> bool:
    """Whether the XML file begins as CVAT's does. Only its first elements are parsed."""
    with path.open("rb") as file:
        tags = (element.tag for _, element in ElementTree.iterparse(file, ["start"]))
        try:
            return next(tags) == "annotations" and next(tags, "") in ("version", "meta", "image")
        except (ElementTree.ParseError, ValueError, LookupError):
            return False


def parse_cvat(path: Path) -> ParsedLabels:
    """Return the shapes of each image. Shapes with one label and `group_id` are one object."""
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"Cannot read {path}: it is not valid XML: {error}") from error
    if root.find("track") is not None:
        raise UserError(
            f"{path} holds video tracks. Export the task as 'CVAT for images 1.1', with "
            "'Save images', which writes the shapes of each frame."
        )
    labels = ParsedLabels()
    for number, element in enumerate(root.iterfind("image"), 1):
        location = f"{path.name}, {element.get('name') or f'image {number}'}"
        with report_malformed(location):
            labels.images.append(_parse_image(element, location, labels.skipped))
    return labels


def _parse_image(element: Element, location: str, skipped: list[SkippedRecord]) -> ParsedImage:
    width, height = int(element.attrib["width"]), int(element.attrib["height"])
    groups: dict[tuple[str, str], list[tuple[str, Element]]] = {}
    for number, shape in enumerate(element, 1):
        shape_location = f"{location}, shape {number}"
        if shape.tag in _SHAPES_WITHOUT_AREA:
            skipped.append(SkippedRecord(SkipReason.NO_AREA, shape_location))
        elif shape.tag != "tag":
            group_id = shape.get("group_id", "0")
            key = shape.get("label", ""), shape_location if group_id in ("0", "") else group_id
            groups.setdefault(key, []).append((shape_location, shape))
    image = ParsedImage((element.attrib["name"],), (width, height), subset=element.get("subset"))
    for (label, _), members in groups.items():
        # A box that is grouped with an outline is its bounding box.
        outlines = [member for member in members if member[1].tag != "box"]
        parts = []
        for shape_location, shape in outlines or members:
            with report_malformed(shape_location):
                parts.append(_build_segmentation(shape, height, width))
        image.objects.append(
            ParsedObject(
                members[0][0],
                label or None,
                merge_segmentations(parts, height, width),
                is_box=not outlines,
                is_ignored=any(_is_crowd(shape) for _, shape in members),
            )
        )
    return image


def _build_segmentation(shape: Element, height: int, width: int) -> Polygons | Rle:
    fields = shape.attrib
    degrees = float(fields.get("rotation") or 0)
    match shape.tag:
        case "polygon":
            points = filter(str.strip, fields["points"].split(";"))
            return build_polygon([point.split(",") for point in points])
        case "box":
            left, top, right, bottom = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
            return build_rectangle((left, top), (right - left, bottom - top), degrees, (0.5, 0.5))
        case "ellipse":
            center = fields["cx"], fields["cy"]
            return build_ellipse(center, (fields["rx"], fields["ry"]), degrees)
        case "mask":
            return _decode_mask(fields, height, width)
    raise ValueError(f"the shape <{shape.tag}> is not supported")


def _decode_mask(fields: dict[str, str], height: int, width: int) -> Rle:
    """`rle` has the row-major run lengths in the mask's box, starting with background."""
    left, top, crop_width, crop_height = (
        int(float(fields[key])) for key in ("left", "top", "width", "height")
    )
    check_pixel_count(width, height)
    check_pixel_count(crop_width + 1, crop_height + 1)
    counts = [int(float(count)) for count in fields["rle"].split(",")]
    # Early versions wrote the width and height without the last column and row.
    if sum(counts) == (crop_width + 1) * (crop_height + 1):
        crop_width, crop_height = crop_width + 1, crop_height + 1
    if sum(counts) != crop_width * crop_height or min(counts) < 0:
        raise ValueError(f"its rle has {sum(counts)} pixels, not {crop_width} x {crop_height}")
    crop = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(crop_height, crop_width)
    return encode_crop(crop, left, top, height, width)


def _is_crowd(shape: Element) -> bool:
    return any(
        attribute.get("name") in _CROWD_ATTRIBUTES
        and (attribute.text or "").strip().lower() in ("true", "1")
        for attribute in shape.iterfind("attribute")
    )
