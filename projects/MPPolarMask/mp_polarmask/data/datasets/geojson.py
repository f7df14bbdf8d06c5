"""Parses QuPath's GeoJSON, whose coordinates are pixels of the full-resolution image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ...errors import UserError
from .geometry import bridge_rings, convert_points
from .parsed import (
    ParsedImage,
    ParsedLabels,
    ParsedObject,
    Polygons,
    SkippedRecord,
    SkipReason,
    report_malformed,
)

_TYPES_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
# QuPath 0.2 stores the second spelling in `id`.
_DETECTION_TYPES = ("detection", "cell", "PathDetectionObject", "PathCellObject")
_CONTAINER_TYPES = ("tile", "tmaCore", "tma_core", "PathTileObject", "TMACoreObject")

type _Parts = list[list[np.ndarray]]  # each part's exterior ring, then its holes


@dataclass(frozen=True)
class _Feature:
    location: str
    class_name: str | None
    object_type: str
    parts: _Parts

    def build_geometry(self) -> shapely.Geometry:
        polygons = [shapely.Polygon(rings[0], rings[1:]) for rings in self.parts]
        return shapely.union_all(shapely.make_valid(polygons))


def is_geojson(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, dict) and first.get("type") in ("Feature", "FeatureCollection")


def parse_geojson(
    document: Any, path: Path, image_size: tuple[int, int] | None = None
) -> ParsedLabels:
    """Return one image with the file's objects. A cell is its outline, without the nucleus.

    With `image_size`, (width, height), the area outside the annotations that enclose the objects
    is an ignore region.
    """
    if isinstance(document, dict) and document.get("crs"):
        raise UserError(f"{path} has geographic coordinates (`crs`). Convert them to pixels.")
    labels = ParsedLabels([image := ParsedImage()])
    features = []
    with report_malformed(str(path)):
        entries = list(_iterate_features(document))
    for number, entry in enumerate(entries, 1):
        location = f"{path.name}, feature {number}"
        with report_malformed(location):
            feature = _parse_feature(entry, location)
        if feature.parts:
            features.append(feature)
        elif entry.get("geometry"):
            labels.skipped.append(SkippedRecord(SkipReason.NO_AREA, location))
    parents = _find_parents(features)
    for index, feature in enumerate(features):
        if index in parents:
            labels.skipped.append(SkippedRecord(SkipReason.PARENT_REGION, feature.location))
            continue
        # QuPath leaves classes that end in * out of its measurements.
        is_ignored = (feature.class_name or "").endswith("*")
        class_name = None if is_ignored else feature.class_name
        polygons = [bridge_rings(rings) for rings in feature.parts]
        image.objects.append(
            ParsedObject(feature.location, class_name, polygons, is_ignored=is_ignored)
        )
    if parents and image_size:
        annotated = shapely.union_all([features[index].build_geometry() for index in parents])
        if polygons := _convert_geometry(shapely.box(0, 0, *image_size).difference(annotated)):
            location = f"{path.name}, outside its parent annotations"
            image.objects.append(ParsedObject(location, None, polygons, is_ignored=True))
    return labels


def _iterate_features(node: Any) -> Iterator[Any]:
    if isinstance(node, list):
        for child in node:
            yield from _iterate_features(child)
    elif node["type"] == "FeatureCollection":
        yield from _iterate_features(node["features"])
    else:
        yield node
        yield from _iterate_features((node.get("properties") or {}).get("childObjects") or [])


def _parse_feature(entry: Mapping[str, Any], location: str) -> _Feature:
    properties = entry.get("properties") or {}
    class_name = properties.get("classification")
    if isinstance(class_name, dict):
        class_name = class_name.get("name") or class_name.get("names")
    if isinstance(class_name, list):
        class_name = ": ".join(class_name)
    object_type = properties.get("objectType") or properties.get("object_type") or entry.get("id")
    parts = _collect_parts(entry["geometry"]) if entry["geometry"] else []
    return _Feature(location, str(class_name) if class_name else None, str(object_type), parts)


def _collect_parts(geometry: Mapping[str, Any]) -> _Parts:
    if geometry["type"] == "GeometryCollection":
        return [part for member in geometry["geometries"] for part in _collect_parts(member)]
    if geometry["type"] in _TYPES_WITHOUT_AREA:
        return []
    if geometry["type"] not in ("Polygon", "MultiPolygon"):
        raise ValueError(f"the geometry type {geometry['type']!r} is not supported")
    coordinates = geometry["coordinates"]
    parts = []
    for polygon in [coordinates] if geometry["type"] == "Polygon" else coordinates:
        rings = [convert_points([position[:2] for position in ring]) for ring in polygon]
        rings = [ring[:-1] if len(ring) and (ring[0] == ring[-1]).all() else ring for ring in rings]
        if rings and len(rings[0]) >= 3:
            parts.append([ring for ring in rings if len(ring) >= 3])
    return parts


def _find_parents(features: list[_Feature]) -> set[int]:
    """Return the indices of the features that delimit an area for annotation or detection.

    Those are tiles, TMA cores, the class Region*, annotations around detections, and unclassified
    annotations around a classified one or several others.
    """
    parents = {
        index
        for index, feature in enumerate(features)
        if feature.object_type in _CONTAINER_TYPES or feature.class_name == "Region*"
    }
    is_detection = np.array([f.object_type in _DETECTION_TYPES for f in features], bool)
    has_detections = is_detection.any()
    candidates = [
        index
        for index, feature in enumerate(features)
        if not is_detection[index]
        and (not feature.class_name or (has_detections and not feature.class_name.endswith("*")))
    ]
    if not candidates:
        return parents
    geometries = np.array([feature.build_geometry() for feature in features])
    areas = shapely.area(geometries)
    tree = shapely.STRtree(shapely.point_on_surface(geometries))
    for index in candidates:
        inside = tree.query(geometries[index], "contains")
        inside = inside[2 * areas[inside] < areas[index]]
        # An object that another overlaps is not its child.
        is_enclosed = shapely.covers(geometries[index], geometries[inside])
        children = [] if features[index].class_name else inside[is_enclosed].tolist()
        has_children = len(children) > 1 or any(features[i].class_name for i in children)
        if has_children or is_detection[inside].any():
            parents.add(index)
    return parents


def _convert_geometry(geometry: shapely.Geometry) -> Polygons:
    return [
        bridge_rings(shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(part))
        for part in shapely.get_parts(geometry)
        if part.area >= 1
    ]
