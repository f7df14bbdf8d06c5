"""Assigns track ids to the instances of videos, and counts the distinct objects."""

import math
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator

import torch

from ..errors import UserError
from .box_tracker import MAX_MISSED_SECONDS, BoxTracker, Track
from .prediction import Prediction

DEFAULT_MIN_DURATION = 0.3  # seconds
_PAGE_DURATION = 0.1  # seconds, assumed for the pages of a file, which have no timestamps


class InstanceTracker:
    """Tracks the objects of any number of videos. Track ids start at 1, and are never reused.

    Args:
        min_duration: the seconds for which an object must be detected to get a track id.

    Attributes:
        short_track_count: the tracks that were dropped for being shorter.
    """

    def __init__(self, min_duration: float = DEFAULT_MIN_DURATION) -> None:
        if not 0 <= min_duration < math.inf:
            raise UserError(f"The minimum track duration must be 0 s or more, not {min_duration}.")
        self._min_duration = min_duration
        self._classes: list[int] = []  # each track's most frequent class index, by track id - 1
        self.short_track_count = 0

    def track_video(self, predictions: Iterable[Prediction]) -> Generator[Prediction]:
        """Yield each prediction with only the instances of confirmed tracks, and their `track_ids`.

        A prediction is held back until each of its tracks is confirmed or has ended, so that a
        track has its id from its first frame. That takes at most twice `min_duration`.
        """
        tracker = BoxTracker(self._min_duration)
        pending: deque[tuple[Prediction, list[Track | None]]] = deque()
        frame_count = 0
        error = None

        def release_predictions() -> Iterator[Prediction]:
            while pending and all(
                track.is_confirmed or track.has_ended for track in pending[0][1] if track
            ):
                yield self._assign_track_ids(*pending.popleft())

        try:
            for prediction in predictions:
                frame_count += 1
                instances = prediction["instances"]
                boxes = instances.pred_boxes.tensor.cpu().double().numpy()
                duration = prediction.origin.duration or _PAGE_DURATION
                tracks = tracker.update_tracks(boxes, instances.pred_classes.tolist(), duration)
                pending.append((prediction, tracks))
                yield from release_predictions()
        except (UserError, KeyboardInterrupt) as caught_error:  # The earlier frames still count.
            error = caught_error
        for track in tracker.tracks:
            track.has_ended = True
            track.is_confirmed |= track.class_counts.total() == frame_count  # in a very short video
        yield from release_predictions()
        if error:
            raise error

    def get_class(self, track_id: int) -> int:
        """Return the most frequent class index of a track so far."""
        return self._classes[track_id - 1]

    def count_tracks_by_class(self) -> Counter[int]:
        """Count the confirmed tracks, by each track's most frequent class index."""
        return Counter(self._classes)

    def _assign_track_ids(self, prediction: Prediction, tracks: list[Track | None]) -> Prediction:
        track_ids = []
        for track in tracks:
            if track and track.is_confirmed:
                if not track.track_id:
                    self._classes.append(0)
                    track.track_id = len(self._classes)
                self._classes[track.track_id - 1] = track.class_index
            elif track and track.class_counts:
                self.short_track_count += 1
                track.class_counts.clear()  # It is counted once.
            track_ids.append(track.track_id if track else 0)
        instances = prediction["instances"]
        instances.track_ids = torch.tensor(track_ids, dtype=torch.long).to(instances.scores.device)
        prediction["instances"] = instances[instances.track_ids > 0]
        return prediction


def compute_max_missed_frames(frame_duration: float | None) -> int:
    """Return for how many frames a confirmed track continues without a detection."""
    return math.ceil(MAX_MISSED_SECONDS / (frame_duration or _PAGE_DURATION))
