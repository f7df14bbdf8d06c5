"""Parses YOLO label rows: a class id, a box or a polygon, and then a confidence or a track id.

Ultralytics's `save_txt` appends the last two without marking them, and pose rows have the length
of polygons. The rows of one directory therefore decide together what their columns are.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import UserError
from .diagnostics import Diagnostics, Problem
from .label_files import read_lines

_MAX_OVERSHOOT = 0.5  # of the image size; values further outside are not fractions of it
_EDGE_TOLERANCE = 0.02  # of the image size
_MAX_POSE_SAMPLE_COUNT = 200


@dataclass(slots=True)
class Row:
    line_number: int
    class_id: int
    values: np.ndarray
    ends_in_integer: bool  # The last value is written as a positive integer, as a track id is.


def parse_label_directory(
    paths: Sequence[Path], diagnostics: Diagnostics, detect_poses: bool
) -> dict[Path, list[Row]]:
    """Return each file's distinct rows, with only a box's 4 or a polygon's 2N values."""
    rows_by_path = {path: list(_parse_rows(path, diagnostics)) for path in paths}
    all_rows = [row for rows in rows_by_path.values() for row in rows]
    has_poses = _is_pose_data(all_rows)  # A last visibility flag looks like a track id.
    for path in _find_tracked_files(rows_by_path):
        for row in rows_by_path[path]:
            row.values = row.values[:-1]
            diagnostics.add(Problem.EXTRA_COLUMNS, f"{path.name}, line {row.line_number}: track id")
    if detect_poses and (has_poses or _is_pose_data(all_rows)):
        raise UserError(
            f"The rows in {paths[0].parent} are boxes with keypoints, not polygons. Export the "
            "labels as YOLO segmentation. If they are polygons, add --shapes as-drawn."
        )
    return {path: _select_rows(path, rows, diagnostics) for path, rows in rows_by_path.items()}


def _parse_rows(path: Path, diagnostics: Diagnostics) -> Iterator[Row]:
    for line_number, line in enumerate(read_lines(path), 1):
        if fields := line.partition("#")[0].split():
            try:
                class_id, *values = map(float, fields)
                if not class_id.is_integer() or class_id < 0 or len(values) < 4:
                    raise ValueError("expected a class id, and then x y x y ...")
            except ValueError as error:
                diagnostics.add(Problem.BAD_RECORD, f"{path.name}, line {line_number}: {error}")
                continue
            ends_in_integer = len(values) > 4 and fields[-1].isdecimal() and values[-1] >= 1
            yield Row(line_number, int(class_id), np.array(values), ends_in_integer)


def _find_tracked_files(rows_by_path: Mapping[Path, list[Row]]) -> list[Path]:
    """Return the files whose rows end in a track id. A last `1` may also be the bottom edge."""
    files = {path: rows for path, rows in rows_by_path.items() if rows}
    candidates = [path for path, rows in files.items() if all(row.ends_in_integer for row in rows)]
    rows = [row for path in candidates for row in files[path]]
    if any(row.values[-1] > 1 for row in rows):
        return candidates
    # A polygon that the bottom edge cuts has another vertex there.
    has_track_row = any(row.values[1:-1:2].max() < 1 - _EDGE_TOLERANCE for row in rows)
    return candidates if has_track_row and 2 * len(candidates) > len(files) else []


def _is_pose_data(rows: Sequence[Row]) -> bool:
    """Whether the rows are `x y width height`, and then keypoints of 2 or 3 values each."""
    lengths = {len(row.values) for row in rows}
    if len(lengths) != 1 or (length := lengths.pop()) < 6:
        return False
    values = np.array([row.values for row in rows[:: len(rows) // _MAX_POSE_SAMPLE_COUNT + 1]])
    centers = values[:, None, :2]
    sizes = values[:, None, 2:4]
    # In a polygon, `width height` is the second vertex, and lies where the other vertices do.
    is_size_outside = (abs(sizes - centers) > sizes / 2 + _EDGE_TOLERANCE).any(2)
    for stride in (3, 2):
        for end in (length, length - 1):  # A confidence may follow.
            if end < 4 + stride or (end - 4) % stride:
                continue
            keypoints = values[:, 4:end].reshape(len(values), -1, stride)
            if (
                stride == 3
                and np.isin(keypoints[..., 2], (0, 1, 2)).all()
                and keypoints[..., 2].any()
            ):
                return bool(keypoints.shape[1] > 1 or length % 2)
            points = keypoints[..., :2]
            is_inside = (abs(points - centers) <= sizes / 2 + _EDGE_TOLERANCE).all(2)
            fits_box = (is_inside | ~points.any(2)).all(1)
            if end > 6 and fits_box.mean() >= 0.9 and is_size_outside.mean() >= 0.25:
                return True
    return False


def _select_rows(path: Path, rows: Sequence[Row], diagnostics: Diagnostics) -> list[Row]:
    distinct_rows = {}
    for row in rows:
        location = f"{path.name}, line {row.line_number}"
        if not (abs(row.values - 0.5) <= 0.5 + _MAX_OVERSHOOT).all():
            message = "coordinates must be fractions of the image size, from 0 to 1"
            diagnostics.add(Problem.BAD_RECORD, f"{location}: {message}")
            continue
        if len(row.values) % 2:
            row.values = row.values[:-1]
            diagnostics.add(Problem.EXTRA_COLUMNS, f"{location}: confidence")
        key = row.class_id, row.values.tobytes()
        if key in distinct_rows:
            diagnostics.add(Problem.DUPLICATE_ROW, location)
        else:
            distinct_rows[key] = row
    return list(distinct_rows.values())
