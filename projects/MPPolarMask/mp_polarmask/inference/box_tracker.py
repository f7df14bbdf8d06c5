"""Associates boxes across frames: a Kalman filter for each track, and matching by buffered IoU."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import shapely

MAX_MISSED_SECONDS = 3.0
_BUFFER_RATIO = 0.4  # the padding on every edge of a box, as a fraction of its width or height
_MIN_IOU = 0.2
_MIN_NESTED_FRACTION = 0.7  # of the smaller of two boxes of one class that may be one object
_MIN_DUPLICATE_IOU = 0.8  # of two boxes of different classes that may be one object
_SIZE_SMOOTHING = 0.5  # the weight of a new detection in a track's width and height
_TIME_TOLERANCE = 1e-6  # seconds, for sums of frame durations
# The filter's state is a position and a velocity per frame. Variances are in units of the variance
# of a detection's centre, so one covariance matrix serves both axes and any object size.
_TRANSITION = np.array([[1.0, 1.0], [0.0, 1.0]])
_PROCESS_COVARIANCE = np.diag([0.5, 0.05])
_INITIAL_COVARIANCE = np.diag([1.0, 10.0])


class Track:
    """One object. It is tentative until it is confirmed, or ends without confirmation.

    Attributes:
        class_counts: its detections, by class index.
        detected_seconds: the total duration of the frames in which it was detected.
        missed_seconds: that of the other frames. Once confirmed, only since its last detection.
    """

    def __init__(self, box: np.ndarray) -> None:
        self.track_id = 0  # until `InstanceTracker` assigns one
        self.is_confirmed = False
        self.has_ended = False
        self.class_counts: Counter[int] = Counter()
        self.detected_seconds = 0.0
        self.missed_seconds = 0.0
        self._state = np.stack([(box[:2] + box[2:]) / 2, np.zeros(2)])  # rows: centre, velocity
        self._size = box[2:] - box[:2]
        self._covariance = _INITIAL_COVARIANCE

    @property
    def class_index(self) -> int:
        """The most frequent class so far."""
        return self.class_counts.most_common(1)[0][0]

    def accepts_class(self, class_index: int) -> bool:
        """A detection's class may vary, but after a gap, a new class is another object."""
        return not self.missed_seconds or class_index in self.class_counts

    def predict_box(self) -> np.ndarray:
        """Advance the filter by one frame, and return the expected XYXY box."""
        self._state = _TRANSITION @ self._state
        self._covariance = _TRANSITION @ self._covariance @ _TRANSITION.T + _PROCESS_COVARIANCE
        return np.concatenate([self._state[0] - self._size / 2, self._state[0] + self._size / 2])

    def correct_box(self, box: np.ndarray) -> None:
        gain = self._covariance[:, :1] / (self._covariance[0, 0] + 1)
        self._state = self._state + gain * ((box[:2] + box[2:]) / 2 - self._state[0])
        self._covariance = self._covariance - gain * self._covariance[0]
        self._size = self._size + _SIZE_SMOOTHING * (box[2:] - box[:2] - self._size)


class BoxTracker:
    """Tracks the boxes of one video. It uses the order of their scores, but not the values.

    Args:
        min_duration: a track is confirmed when it was detected for this many seconds and in two
            frames, and ends if it is missed for longer before that. With 0, every box has a
            confirmed track.
    """

    def __init__(self, min_duration: float) -> None:
        self._min_duration = min_duration
        self.tracks: list[Track] = []  # those that have not ended

    def update_tracks(
        self, boxes: np.ndarray, class_indices: Sequence[int], duration: float
    ) -> list[Track | None]:
        """Return the track of each of the next frame's boxes, or None for a duplicate.

        Args:
            boxes: `(N, 4)` XYXY, by descending score.
            duration: the frame's duration in seconds.
        """
        predicted_boxes = np.array([track.predict_box() for track in self.tracks]).reshape(-1, 4)
        duplicates = _find_duplicates(boxes, class_indices) if self._min_duration else set()
        pairs, ious, _ = _find_overlaps(_pad_boxes(boxes), _pad_boxes(predicted_boxes))
        candidates = []
        for (index, track_index), iou in zip(pairs.T.tolist(), ious.tolist()):
            track = self.tracks[track_index]
            # A possible duplicate may be an occluded object, so it continues a confirmed track.
            is_allowed = track.is_confirmed or index not in duplicates
            if is_allowed and iou >= _MIN_IOU and track.accepts_class(class_indices[index]):
                # Confirmed tracks go first, so that a new track cannot take over their object.
                priority = track.is_confirmed, index not in duplicates, iou
                candidates.append((priority, index, track_index))
        matches = _match_greedily(pair for _, *pair in sorted(candidates, reverse=True))
        box_tracks: list[Track | None] = [None] * len(boxes)
        for index, box in enumerate(boxes):
            if index in matches:
                track = self.tracks[matches[index]]
                track.correct_box(box)
            elif index in duplicates:
                continue
            else:
                self.tracks.append(track := Track(box))
            track.class_counts[class_indices[index]] += 1
            box_tracks[index] = track
        detected_tracks = set(box_tracks)
        for track in self.tracks:
            self._update_status(track, track in detected_tracks, duration)
        self.tracks = [track for track in self.tracks if not track.has_ended]
        return box_tracks

    def _update_status(self, track: Track, is_detected: bool, duration: float) -> None:
        if not is_detected:
            track.missed_seconds += duration
            limit = MAX_MISSED_SECONDS if track.is_confirmed else self._min_duration
            track.has_ended = track.missed_seconds > limit + _TIME_TOLERANCE
            return
        track.detected_seconds += duration
        is_repeated = track.class_counts.total() > 1 or not self._min_duration
        if is_repeated and track.detected_seconds > self._min_duration - _TIME_TOLERANCE:
            track.is_confirmed = True
            track.missed_seconds = 0


def _find_overlaps(
    boxes1: np.ndarray, boxes2: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the intersecting boxes with an R-tree, in time that depends on their number K.

    Returns:
        Their `(2, K)` indices, their IoUs, and their intersections over the smaller area.
    """
    pairs = shapely.STRtree(shapely.box(*boxes2.T)).query(shapely.box(*boxes1.T))
    corners = np.stack([boxes1[pairs[0]], boxes2[pairs[1]]])
    intersections = (corners[..., 2:].min(0) - corners[..., :2].max(0)).prod(1)
    areas = (corners[..., 2:] - corners[..., :2]).prod(2)
    return pairs, intersections / (areas.sum(0) - intersections), intersections / areas.min(0)


def _find_duplicates(boxes: np.ndarray, class_indices: Sequence[int]) -> set[int]:
    """Return the indices of the boxes that may show the object of an earlier box, or a part."""
    (indices, other_indices), ious, fractions = _find_overlaps(boxes, boxes)
    is_same_class = np.take(class_indices, indices) == np.take(class_indices, other_indices)
    overlaps = np.where(is_same_class, fractions > _MIN_NESTED_FRACTION, ious > _MIN_DUPLICATE_IOU)
    return set(indices[overlaps & (other_indices < indices)].tolist())


def _match_greedily(pairs: Iterable[list[int]]) -> dict[int, int]:
    """Return a one-to-one subset of index pairs, in which earlier pairs have priority."""
    matches: dict[int, int] = {}
    matched_tracks = set()
    for box_index, track_index in pairs:
        if box_index not in matches and track_index not in matched_tracks:
            matches[box_index] = track_index
            matched_tracks.add(track_index)
    return matches


def _pad_boxes(boxes: np.ndarray) -> np.ndarray:
    """Padding lets a small object match after it has moved by its size."""
    padding = _BUFFER_RATIO * (boxes[:, 2:] - boxes[:, :2])
    return boxes + np.hstack([-padding, padding])
