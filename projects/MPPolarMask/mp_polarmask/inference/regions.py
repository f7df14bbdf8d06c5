"""Counts line crossings and zone occupancy by class, with supervision's zones."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from ..config import get_option
from ..errors import UserError
from ..outputs.result_writers import RegionCount
from ..outputs.supervision_bridge import import_supervision

if TYPE_CHECKING:
    import supervision as sv

type Points = Sequence[int] | Sequence[Sequence[int]] | np.ndarray  # flat, or (x, y) pairs
type Regions = Sequence[Points] | Mapping[str, Points]

ANCHORS = {"center": "CENTER", "bottom": "BOTTOM_CENTER"}  # supervision's positions on a box
_MIN_CROSSING_FRAMES = 2  # on the other side, so that one inaccurate box is no crossing


@dataclass(frozen=True)
class RegionLayout:
    """The `(V, 2)` points of each line and zone by name, and the box position that is counted."""

    lines: dict[str, np.ndarray]
    zones: dict[str, np.ndarray]
    anchor: str

    @classmethod
    def from_arguments(cls, lines: Regions, zones: Regions, anchor: str) -> "RegionLayout | None":
        """Validate the arguments of `Predictor.predict_video`. Return None without any region."""
        get_option("anchor", anchor, ANCHORS)
        layout = cls(_parse_regions("line", lines), _parse_regions("zone", zones), anchor)
        if shared_names := layout.lines.keys() & layout.zones.keys():
            raise UserError(f"A line and a zone are both named {min(shared_names)!r}.")
        if not (layout.lines or layout.zones):
            return None
        import_supervision()
        return layout


class RegionCounter:
    """Counts the tracked objects of one video.

    Args:
        image_size: the frames' height and width.
        max_absent_frames: for how many frames the side of an undetected track is kept.
    """

    def __init__(
        self, layout: RegionLayout, image_size: tuple[int, int], max_absent_frames: int
    ) -> None:
        height, width = self._image_size = image_size
        for name, points in (layout.lines | layout.zones).items():
            if (points < 0).any() or (points > (width, height)).any():
                raise UserError(
                    f"{name} {points.tolist()} leaves the frame of {width} x {height} pixels."
                )
        sv = import_supervision()
        options = {
            "triggering_anchors": [sv.Position[ANCHORS[layout.anchor]]],
            "minimum_crossing_threshold": _MIN_CROSSING_FRAMES,
            "max_absent_frames": max_absent_frames,
        }
        self._lines = {
            name: sv.LineZone(*(sv.Point(*point) for point in points.tolist()), **options)
            for name, points in layout.lines.items()
        }
        self._zones = {
            name: sv.PolygonZone(points, **options) for name, points in layout.zones.items()
        }
        self._frame_count = 0
        # By zone name, then by class index.
        self._max_occupancy: dict[str, Counter[int]] = {name: Counter() for name in self._zones}
        self._occupancy_sums: dict[str, Counter[int]] = {name: Counter() for name in self._zones}

    def update_counts(self, detections: "sv.Detections", image_size: tuple[int, int]) -> None:
        """Add the next frame."""
        if image_size != self._image_size:
            raise UserError("The frame size changes, so the lines and zones no longer apply.")
        self._frame_count += 1
        for region in (self._lines | self._zones).values():
            region.trigger(detections)
        for name, zone in self._zones.items():
            occupancy = Counter(zone.current_count_per_class)
            self._max_occupancy[name] |= occupancy
            self._occupancy_sums[name] += occupancy

    def list_counts(self, file_name: str, class_names: Mapping[int, str]) -> list[RegionCount]:
        """Return the counts of each region, for each of `class_names`, which is by class index."""
        return [
            RegionCount(
                file_name,
                name,
                class_name,
                region.in_count_per_class.get(index, 0),
                region.out_count_per_class.get(index, 0),
                **self._get_occupancy(name, index) if name in self._zones else {},
            )
            for name, region in (self._lines | self._zones).items()
            for index, class_name in class_names.items()
        ]

    def draw_regions(self, rgb: np.ndarray) -> np.ndarray:
        """Draw each region and its current counts over all classes on `rgb`, and return it."""
        sv = import_supervision()
        size = rgb.shape[1::-1]
        thickness = sv.calculate_optimal_line_thickness(size)
        style = {
            "thickness": thickness,
            "text_thickness": max(thickness // 2, 1),
            "text_scale": max(sv.calculate_optimal_text_scale(size), 0.4),
            "text_padding": 2 * thickness,
        }
        for name, line in self._lines.items():
            texts = {"custom_in_text": f"{name} in", "custom_out_text": f"{name} out"}
            rgb = sv.LineZoneAnnotator(**style, **texts).annotate(rgb, line)
        for name, zone in self._zones.items():
            label = f"{name}: {zone.current_count}"
            rgb = sv.PolygonZoneAnnotator(zone, **style).annotate(rgb, label)
        return rgb

    def _get_occupancy(self, name: str, class_index: int) -> dict[str, Any]:
        return {
            "occupancy": self._zones[name].current_count_per_class.get(class_index, 0),
            "max_occupancy": self._max_occupancy[name][class_index],
            "mean_occupancy": round(self._occupancy_sums[name][class_index] / self._frame_count, 3),
        }


def _parse_regions(kind: str, regions: Regions) -> dict[str, np.ndarray]:
    if not isinstance(regions, Mapping):
        regions = {f"{kind}_{number}": points for number, points in enumerate(regions, 1)}
    return {str(name): _parse_points(kind, points) for name, points in regions.items()}


def _parse_points(kind: str, coordinates: Points) -> np.ndarray:
    """A zone of two points is the rectangle with these opposite corners."""
    values = np.array(coordinates, object).ravel()
    is_count_valid = (
        len(values) == 4 if kind == "line" else len(values) >= 4 and not len(values) % 2
    )
    if not is_count_valid or not all(isinstance(value, Integral) for value in values):
        expected = "two points" if kind == "line" else "two corners, or three or more vertices"
        raise UserError(
            f"Each {kind} takes the x and y of {expected}, in integer pixels, not {coordinates}."
        )
    points = np.array(values.tolist()).reshape(-1, 2)
    if kind == "zone" and len(points) == 2:
        (left, top), (right, bottom) = points
        points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    if not (shapely.LineString(points) if kind == "line" else shapely.Polygon(points)).is_valid:
        raise UserError(f"The {kind} {coordinates} is empty, or intersects itself.")
    return points
