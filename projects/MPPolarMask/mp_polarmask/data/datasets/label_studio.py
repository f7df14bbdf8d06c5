"""Parses Label Studio's JSON and JSON-MIN exports of image tasks."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from ..image_io import IMAGE_SUFFIXES
from ..image_types import check_pixel_count
from .geometry import build_ellipse, build_polygon, build_rectangle, convert_points
from .mask_runs import MaskSummary, count_parts
from .parsed import (
    ParsedImage,
    ParsedLabels,
    ParsedObject,
    Polygons,
    SkippedRecord,
    SkipReason,
    report_malformed,
)

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_GEOMETRY_FIELDS = {"points", "rle", "x", "vertices", "imageDataURL"}


def is_label_studio(document: Any) -> bool:
    task = document[0] if isinstance(document, list) and document else document
    if not isinstance(task, dict):
        return False
    has_annotations = "annotations" in task or "completions" in task
    return (has_annotations and isinstance(task.get("data"), dict)) or _is_minimal(task)


def parse_label_studio(document: Any, path: Path, shapes: str = "auto") -> ParsedLabels:
    """Return the regions of one annotation of each task: the ground truth, or else the latest.

    With `shapes` "connected", each connected component of a brush region is an object.
    """
    labels = ParsedLabels()
    multipart_locations: list[str] = []
    with report_malformed(str(path)):
        tasks = _expand_minimal_tasks(document if isinstance(document, list) else [document])
    for number, task in enumerate(tasks, 1):
        with report_malformed(f"{path.name}, task {number}"):
            names = _list_image_names(task["data"])
            location = f"{path.name}, {PurePosixPath(names[0]).name}"
            annotation = _select_annotation(task, location, labels.skipped)
            if annotation is None:
                labels.skipped.append(SkippedRecord(SkipReason.UNANNOTATED_IMAGE, location, names))
                continue
            regions = _group_regions(annotation["result"])
        labels.images.append(image := ParsedImage(names))
        for region_number, results in enumerate(regions, 1):
            region_location = f"{location}, region {region_number}"
            with report_malformed(region_location):
                value = results[0]["value"]
                if "x" in value and "height" not in value and "radiusX" not in value:
                    labels.skipped.append(SkippedRecord(SkipReason.NO_AREA, region_location))
                    continue
                size = int(results[0]["original_width"]), int(results[0]["original_height"])
                image.size = size
                class_name = _get_class_name(results)
                if "rle" not in value:
                    polygons = _build_polygons(value, size)
                    is_box = "height" in value
                    image.objects.append(
                        ParsedObject(region_location, class_name, polygons, is_box)
                    )
                    continue
                summary = MaskSummary.from_array(decode_brush(value["rle"], *size).view(np.uint8))
            is_painted = summary.values > 0
            if shapes == "auto" and sum(count_parts(summary, is_painted)) > 1:
                multipart_locations.append(region_location)
            image.objects += [
                ParsedObject(region_location, class_name, summary.encode_region(region))
                for region in summary.build_regions(is_painted, connected=shapes == "connected")
            ]
    if multipart_locations:
        labels.notes.append(
            f"Brush regions with several separate parts: {len(multipart_locations)} (such as "
            f"{multipart_locations[0]}). Each is one object; --shapes connected splits them."
        )
    return labels


def decode_brush(rle: Sequence[int], width: int, height: int) -> np.ndarray:
    """Return the (H, W) pixels of a brush region that have at least half its largest alpha.

    `rle` is the bytes of a bit stream that encodes RGBA samples. The header has the sample count
    (32 bits), the sample size (5) and four sizes of length fields (4 each). Each run has a repeat
    flag (1), the index of its length field (2), its length, and one sample or all of its samples.
    Sizes and lengths are stored less one.
    """
    check_pixel_count(width, height)
    data = bytes(rle)
    position = 0

    def read_bits(bit_count: int) -> int:
        nonlocal position
        start, position = position, position + bit_count
        if position > 8 * len(data):
            raise ValueError("its rle is truncated")
        chunk = int.from_bytes(data[start // 8 : (position + 7) // 8])
        return chunk >> (-position % 8) & ((1 << bit_count) - 1)

    sample_count, sample_bits = read_bits(32), read_bits(5) + 1
    if (sample_count, sample_bits) != (4 * width * height, 8):
        raise ValueError(f"its rle has {sample_count} samples, not {width} x {height} x 4 bytes")
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    alpha = bytearray(width * height)
    start = 0
    while start < sample_count:
        is_repeated, length_index = divmod(read_bits(3), 4)
        length = read_bits(length_bits[length_index]) + 1
        if (end := start + length) > sample_count:
            raise ValueError("its rle has a run past the last pixel")
        if not is_repeated:
            samples = read_bits(8 * length).to_bytes(length)
            alpha[start // 4 : end // 4] = samples[(3 - start) % 4 :: 4]
        elif sample := read_bits(8):
            alpha[start // 4 : end // 4] = bytes([sample]) * (end // 4 - start // 4)
        start = end
    pixels = np.frombuffer(alpha, np.uint8).reshape(height, width)
    return pixels > pixels.max() // 2


def _is_minimal(task: Mapping[str, Any]) -> bool:
    return "annotation_id" in task and "annotator" in task


def _expand_minimal_tasks(rows: Sequence[Any]) -> list[Any]:
    """JSON-MIN has a row for each annotation, with the task's data and a list for each control."""
    if not any(map(_is_minimal, rows)):
        return list(rows)
    tasks: dict[Any, Any] = {}
    for row in rows:
        lists = [value for value in row.values() if isinstance(value, list)]
        values = [value for values in lists for value in values if isinstance(value, dict)]
        results = [{**value, "value": value} for value in values]
        task = tasks.setdefault(row["id"], {"data": row, "annotations": []})
        # The format does not distinguish a cancelled annotation from an empty one.
        if results:
            task["annotations"].append({"result": results, "updated_at": row.get("updated_at")})
    return list(tasks.values())


def _list_image_names(data: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the stored path, then the names that the file may have had before its upload."""
    paths = {key: _extract_path(value) for key, value in data.items() if isinstance(value, str)}
    images = {k: p for k, p in paths.items() if PurePosixPath(p).suffix.lower() in IMAGE_SUFFIXES}
    if "image" in paths:
        images = {"image": paths["image"]}
    if len({PurePosixPath(p).name for p in images.values()}) != 1:
        raise ValueError(f"expected one image file name among its data fields {list(data)}")
    path = PurePosixPath(max(images.values(), key=len))
    if "upload" not in path.parts[:-1]:
        return (str(path),)
    original = _UPLOAD_PREFIX.sub("", path.name)
    return tuple(dict.fromkeys([path.name, original, original.replace("_", " ")]))


def _extract_path(url: str) -> str:
    url = url.replace("\\", "/")
    if "/local-files/" in url:
        return (
            parse_qs(urlsplit(url).query.replace("+", "%2B")).get("d", [""])[0].replace("\\", "/")
        )
    if url.startswith(("http://", "https://", "/data/")):
        return unquote(url.partition("?")[0].partition("://")[2] or url)
    return url.rpartition("://")[2]


def _select_annotation(task: Any, location: str, skipped: list[SkippedRecord]) -> Any:
    annotations = [
        annotation
        for annotation in task.get("annotations") or task.get("completions") or ()
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    annotations.sort(
        key=lambda annotation: (
            bool(annotation.get("ground_truth")),
            str(annotation.get("updated_at") or annotation.get("created_at") or ""),
        )
    )
    skipped += [SkippedRecord(SkipReason.SUPERSEDED_ANNOTATION, location)] * (len(annotations) - 1)
    return annotations[-1] if annotations else None


def _group_regions(results: Sequence[Any]) -> list[list[Any]]:
    """A region has a result for each control, such as Polygon and Labels, with one geometry."""
    regions: dict[str, list[Any]] = {}
    targets = set()
    for index, result in enumerate(results):
        value = result.get("value") or {}
        if geometry := [value[key] for key in sorted(_GEOMETRY_FIELDS & value.keys())]:
            targets.add((result.get("to_name"), result.get("item_index") or 0))
            key = repr((result.get("id") or index, geometry, value.get("y")))
            regions.setdefault(key, []).append(result)
    if len(targets) > 1:
        raise ValueError("it annotates several images. Use one image for each task.")
    return list(regions.values())


def _get_class_name(results: Sequence[Any]) -> str | None:
    names = {
        str(name)
        for result in results
        for key, values in result["value"].items()
        if key.endswith("labels")
        for name in ([values] if isinstance(values, str) else values or ())
    }
    if len(names) > 1:
        raise ValueError(f"it has several classes, {sorted(names)}. Keep one.")
    return names.pop() if names else None


def _build_polygons(value: Mapping[str, Any], size: tuple[int, int]) -> Polygons:
    """Coordinates are percentages of `size`. Rotation is about (x, y), an ellipse's centre."""
    scale = np.array(size) / 100
    if "points" in value:
        return build_polygon(convert_points(value["points"]) * scale)
    if "x" not in value:
        raise ValueError("only polygon, brush, ellipse and rectangle regions are supported")
    is_ellipse = "radiusX" in value
    extent = [value[key] for key in (("radiusX", "radiusY") if is_ellipse else ("width", "height"))]
    origin, extent_pixels = convert_points([[value["x"], value["y"]], extent]) * scale
    build_shape = build_ellipse if is_ellipse else build_rectangle
    return build_shape(origin, extent_pixels, float(value.get("rotation") or 0))
