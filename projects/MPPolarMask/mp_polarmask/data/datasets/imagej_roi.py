"""Parses ImageJ's .roi files, and the zip files of its ROI Manager."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from math import comb
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from ...errors import UserError
from .geometry import bridge_rings, build_ellipse, build_polygon, build_rectangle, convert_points
from .parsed import (
    ParsedImage,
    ParsedLabels,
    ParsedObject,
    Polygons,
    SkippedRecord,
    SkipReason,
    report_malformed,
)

if TYPE_CHECKING:
    from roifile import ImagejRoi

MAX_ROI_BYTES = 256 << 20  # of one file, uncompressed

_POLYGON_TYPES = ("POLYGON", "FREEHAND", "TRACED")
_CURVE_STEPS = 16
_MAX_SPLINE_KNOTS = 1000  # A polygon with more is as smooth as its spline.
_PATH_POINT_COUNTS = {0: 1, 1: 1, 2: 2, 3: 3, 4: 0}  # Java's move, line, quad, cubic and close


def is_imagej_roi(path: Path) -> bool:
    """Whether `path` is a .roi file, or a zip that holds only such files."""
    if path.suffix.lower() != ".zip":
        return path.suffix.lower() == ".roi"
    try:
        with zipfile.ZipFile(path) as archive:
            names = [member.filename for member in _list_members(archive)]
    except zipfile.BadZipFile:
        return False
    return bool(names) and all(name.lower().endswith(".roi") for name in names)


def parse_imagej_roi(path: Path) -> ParsedLabels:
    """Return one image with an object for each area ROI. Its class is its group's number."""
    from roifile import ImagejRoi

    labels = ParsedLabels([image := ParsedImage()])
    planes = set()
    try:
        for location, data in _read_members(path):
            with report_malformed(location):
                roi = ImagejRoi.frombytes(data)
                polygons = _build_polygons(roi)
            if polygons is None:
                labels.skipped.append(SkippedRecord(SkipReason.NO_AREA, location))
                continue
            planes.add((roi.position, roi.z_position, roi.t_position))
            is_box = roi.subtype.name == "ROTATED_RECT" or (
                roi.roitype.name == "RECT" and not roi.composite and not roi.rounded_rect_arc_size
            )
            class_name = f"group {roi.group}" if roi.group else None
            image.objects.append(ParsedObject(location, class_name, polygons, is_box))
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError) as error:
        raise UserError(f"Cannot read the ImageJ ROIs in {path}: {error}") from error
    if len(planes) > 1:
        labels.notes.append(
            f"The ROIs in {path} were drawn at {len(planes)} stack positions. "
            "All are used for one image."
        )
    return labels


def _list_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Leave out directories, and the hidden files that macOS adds."""
    return [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.startswith(".")
    ]


def _read_members(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the location and the bytes of each ROI."""
    if path.suffix.lower() != ".zip":
        _check_byte_count(path, path.stat().st_size)
        yield path.name, path.read_bytes()
        return
    with zipfile.ZipFile(path) as archive:
        members = _list_members(archive)
        _check_byte_count(path, sum(member.file_size for member in members))
        for member in members:
            yield f"{path.name}, {member.filename}", archive.read(member)


def _check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_ROI_BYTES:
        raise UserError(f"{path} has {byte_count:,} bytes of ROIs; the limit is {MAX_ROI_BYTES:,}.")


def _build_polygons(roi: "ImagejRoi") -> Polygons | None:
    """Return None for points, lines, angles, text and image overlays."""
    if roi.multi_coordinates is not None:
        return [bridge_rings(_flatten_path(roi.multi_coordinates.tolist()))]
    if roi.roitype.name in _POLYGON_TYPES:
        points = convert_points(roi.coordinates())
        is_spline = roi.options & type(roi.options).SPLINE_FIT
        if is_spline and 3 <= len(points) <= _MAX_SPLINE_KNOTS:
            points = _interpolate_spline(points)
        return build_polygon(points)
    if roi.roitype.name not in ("RECT", "OVAL") or roi.subtype.name in ("TEXT", "IMAGE"):
        return None
    if roi.subpixelrect:
        corner, size = np.array([[roi.xd, roi.yd], [roi.widthd, roi.heightd]])
    else:
        corner = np.array([roi.left, roi.top])
        size = np.array([roi.right, roi.bottom]) - corner
    if roi.roitype.name == "OVAL":
        return build_ellipse(corner + size / 2, size / 2)
    if not roi.rounded_rect_arc_size:
        return build_rectangle(corner, size)
    radii = np.minimum(roi.rounded_rect_arc_size, size) / 2
    angles = (np.arange(4 * _CURVE_STEPS) + 0.5) * np.pi / (2 * _CURVE_STEPS)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    return build_polygon(corner + size / 2 + np.sign(circle) * (size / 2 - radii) + circle * radii)


def _flatten_path(path: list[float]) -> list[np.ndarray]:
    """Return the rings of a composite ROI. Unlike roifile's `path2coords`, this reads curves."""
    rings: list[list[list[float]]] = []
    index = 0
    while index < len(path):
        operation = int(path[index])
        if operation not in _PATH_POINT_COUNTS:
            raise ValueError(f"its path has the unknown operation {operation}")
        end = index + 1 + 2 * _PATH_POINT_COUNTS[operation]
        points = [[path[i], path[i + 1]] for i in range(index + 1, end, 2)]
        if operation == 0:
            rings.append([])
        elif (degree := len(points)) > 1:
            t = np.linspace(0, 1, _CURVE_STEPS + 1)[1:, None]
            weights = [comb(degree, k) * t**k * (1 - t) ** (degree - k) for k in range(degree + 1)]
            points = (np.hstack(weights) @ np.array([rings[-1][-1], *points])).tolist()
        rings[-1] += points
        index = end
    return [convert_points(ring) for ring in rings]


def _interpolate_spline(knots: np.ndarray) -> np.ndarray:
    """Sample the closed cubic spline through `knots`, with ImageJ's centripetal parameter."""
    following = np.roll(knots, -1, 0)
    steps = np.sqrt(np.linalg.norm(following - knots, axis=1)).clip(min=1e-3)[:, None]
    slopes = (following - knots) / steps
    upper = np.roll(np.diag(steps[:, 0]), 1, 1)
    system = upper + upper.T + np.diag(2 * (steps + np.roll(steps, 1))[:, 0])
    curvatures = np.linalg.solve(system, 6 * (slopes - np.roll(slopes, 1, 0)))
    t = np.linspace(0, 1, _CURVE_STEPS, endpoint=False)[:, None, None]
    bends = ((1 - t) ** 3 - (1 - t)) * curvatures + (t**3 - t) * np.roll(curvatures, -1, 0)
    samples = (1 - t) * knots + t * following + bends * steps**2 / 6
    return samples.swapaxes(0, 1).reshape(-1, 2)
