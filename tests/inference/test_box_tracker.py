import time

import numpy as np
import pytest

from mp_polarmask.inference.box_tracker import BoxTracker


def make_boxes(left_edges):
    return np.array([[x, 0, x + 20, 20] for x in left_edges], float).reshape(-1, 4)


def track_boxes(left_edges_by_frame, duration=0.1):
    """Return each frame's track numbers for boxes of 20 x 20 pixels in one row."""
    tracker = BoxTracker(0.3)
    numbers = {}
    return [
        [
            numbers.setdefault(track, len(numbers) + 1)
            for track in tracker.update_tracks(make_boxes(edges), [0] * len(edges), duration)
        ]
        for edges in left_edges_by_frame
    ]


@pytest.mark.parametrize(
    ("duration", "missed_frames", "expected_id"),
    [(0.1, 30, 1), (0.1, 31, 2), (0.04, 75, 1), (0.04, 76, 2)],
)
def test_occluded_track_continues_for_three_seconds(duration, missed_frames, expected_id):
    frames = [[5 * index] for index in range(20)] + [[]] * missed_frames
    assert track_boxes([*frames, [5 * len(frames)]], duration)[-1] == [expected_id]


@pytest.mark.parametrize(("displacement", "expected_id"), [(20, 1), (30, 2)])
def test_box_matches_after_moving_by_its_size(displacement, expected_id):
    assert track_boxes([[0], [displacement]])[-1] == [expected_id]


def test_crossing_boxes_keep_their_ids():
    assert track_boxes([[7 * index, 150 - 7 * index] for index in range(22)]) == [[1, 2]] * 22


@pytest.mark.parametrize(("missed_frames", "expected_id"), [(3, 1), (4, 2)])
def test_tentative_track_ends_after_the_minimum_duration(missed_frames, expected_id):
    assert track_boxes([[0], *[[]] * missed_frames, [0]])[-1] == [expected_id]


def test_new_track_does_not_take_over_a_confirmed_object():
    assert track_boxes([[0]] * 4 + [[0, 8], [7]])[-2:] == [[1, 2], [1]]


def test_nested_box_continues_a_track_but_starts_none():
    tracker = BoxTracker(0.3)
    nested_boxes = np.array([[0, 0, 40, 40], [20, 0, 40, 20]], float)
    assert tracker.update_tracks(nested_boxes, [0, 0], 0.1)[1] is None
    for _ in range(3):  # The small box is beside the large one.
        tracks = tracker.update_tracks(nested_boxes + np.outer([0, 1], [15, 0, 15, 0]), [0, 0], 0.1)
    assert tracker.update_tracks(nested_boxes, [0, 0], 0.1) == tracks


def test_object_with_two_classes_has_one_track():
    tracks = BoxTracker(0.3).update_tracks(make_boxes([0, 1, 10]), [0, 1, 1], 0.1)
    assert [track and track.class_index for track in tracks] == [0, None, 1]


@pytest.mark.parametrize(("gap_length", "is_same_track"), [(0, True), (1, False)])
def test_class_may_change_except_after_a_gap(gap_length, is_same_track):
    tracker = BoxTracker(0)
    first_tracks = tracker.update_tracks(make_boxes([0]), [0], 0.1)
    for _ in range(gap_length):
        tracker.update_tracks(make_boxes([]), [], 0.1)
    assert (tracker.update_tracks(make_boxes([0]), [1], 0.1) == first_tracks) == is_same_track


def test_time_is_linear_in_the_objects():
    def measure_seconds(box_count):
        tracker = BoxTracker(0.3)
        arguments = make_boxes(30 * np.arange(box_count)), [0] * box_count, 0.1
        tracker.update_tracks(*arguments)
        start_time = time.process_time()
        tracker.update_tracks(*arguments)
        return time.process_time() - start_time

    # A quadratic time would give a ratio of 256.
    assert min(measure_seconds(3200) / measure_seconds(200) for _ in range(2)) < 48
