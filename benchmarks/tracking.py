#!/usr/bin/env python
"""Compares track counts and line crossings with the ground truth of MOTChallenge sequences.

A sequence is a directory with gt/gt.txt. Its detections are read from DETECTIONS/NAME.txt, in
MOTChallenge's format. If that file is missing, the model writes it from the images in img1/.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from tabulate import tabulate

from mp_polarmask import Prediction, Predictor
from mp_polarmask.inference.box_tracker import BoxTracker
from mp_polarmask.inference.prediction import ImageOrigin
from mp_polarmask.inference.regions import RegionCounter, RegionLayout
from mp_polarmask.inference.tracking import DEFAULT_MIN_DURATION, InstanceTracker
from mp_polarmask.outputs.result_writers import ResultFormatter

CACHED_THRESHOLD = 0.3
MIN_IOU = 0.4  # of a detection and its person's box, which includes the occluded parts
PERSON_CLASSES = (1, 2, 7)  # of MOT16: walking, on a vehicle, and static
MAX_IMAGE_SIZE = 2000
HEADERS = ["sequence", "people", "no minimum", "tracks", "false", "split", "missed"]
HEADERS += ["true boxes", "crossings", "counted"]


def write_detections(model: str | None, directory: Path, frames: range, path: Path) -> None:
    predict_frame = Predictor(model, masks="polygon").sequence(
        directory.name, threshold=CACHED_THRESHOLD, classes="person"
    )
    rows = []
    for frame in frames:
        instances = predict_frame(directory / f"img1/{frame:06}.jpg")["instances"]
        for box, score in zip(instances.pred_boxes.tensor.tolist(), instances.scores.tolist()):
            size = box[2] - box[0], box[3] - box[1]
            rows.append([frame, -1, *box[:2], *size, score])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%g", ",")


def iterate_predictions(rows: np.ndarray, frames: range, duration: float) -> Iterator[Prediction]:
    """Convert MOTChallenge's rows: frame, id, left, top, width, height, score."""
    rows = rows[np.argsort(-rows[:, 6], kind="stable")]
    for frame in frames:
        values = torch.from_numpy(rows[rows[:, 0] == frame])
        instances = Instances(
            (MAX_IMAGE_SIZE, MAX_IMAGE_SIZE),
            pred_boxes=Boxes(torch.cat([values[:, 2:4], values[:, 2:4] + values[:, 4:6]], 1)),
            scores=values[:, 6],
            pred_classes=torch.zeros(len(values), dtype=torch.long),
            track_ids=values[:, 1].long(),
        )
        origin = ImageOrigin(duration=duration)
        yield Prediction(instances, None, ResultFormatter(["person"], [1]), origin)  # type: ignore[arg-type]


def find_people(tracked: Iterable[Prediction], targets: Iterable[Prediction]) -> list[int]:
    """Return the id of the person whom each track shows in most frames, or 0 for none."""
    votes: dict[int, Counter[int]] = defaultdict(Counter)
    for prediction, target in zip(tracked, targets):
        instances, gt_instances = prediction["instances"], target["instances"]
        ious = pairwise_iou(instances.pred_boxes, gt_instances.pred_boxes)
        best_indices = torch.cat([torch.full((len(ious), 1), MIN_IOU), ious], 1).argmax(1)
        person_ids = [0, *gt_instances.track_ids.tolist()]
        for track_id, index in zip(instances.track_ids.tolist(), best_indices.tolist()):
            votes[track_id][person_ids[index]] += 1
    return [counts.most_common(1)[0][0] for counts in votes.values()]


def count_crossings(predictions: list[Prediction], x: int) -> str:
    layout = RegionLayout({"line": np.array([[x, 0], [x, MAX_IMAGE_SIZE]])}, {}, "center")
    image_size = MAX_IMAGE_SIZE, MAX_IMAGE_SIZE
    counter = RegionCounter(layout, image_size, len(predictions))
    for prediction in predictions:
        counter.update_counts(prediction.to_supervision(masks=False), image_size)
    (count,) = counter.list_counts("", {0: "person"})
    return f"{count.in_count} / {count.out_count}"


def evaluate_sequence(
    directory: Path, detections: np.ndarray, frames: range, frame_rate: int
) -> list[object]:
    """Return the cells of `HEADERS`."""
    gt_rows = np.loadtxt(directory / "gt/gt.txt", delimiter=",")
    duration = frames.step / frame_rate
    if directory.name.startswith("MOT16"):
        gt_rows = gt_rows[np.isin(gt_rows[:, 7], PERSON_CLASSES)]
    gt_rows = gt_rows[np.isin(gt_rows[:, 0], frames)]

    def track_rows(rows: np.ndarray, min_duration: float) -> tuple[list[Prediction], int]:
        tracker = InstanceTracker(min_duration)
        tracked = list(tracker.track_video(iterate_predictions(rows, frames, duration)))
        return tracked, tracker.count_tracks_by_class().total()

    targets = list(iterate_predictions(gt_rows, frames, duration))
    tracked, track_count = track_rows(detections, DEFAULT_MIN_DURATION)
    people = find_people(tracked, targets)
    person_count = len(set(gt_rows[:, 1]))
    false_count = people.count(0)
    matched_count = len(set(people) - {0})
    line_x = int(np.median(gt_rows[:, 2] + gt_rows[:, 4] / 2))
    return [
        directory.name,
        person_count,
        track_rows(detections, 0)[1],
        track_count,
        false_count,
        track_count - false_count - matched_count,
        person_count - matched_count,
        track_rows(gt_rows, DEFAULT_MIN_DURATION)[1],
        count_crossings(targets, line_x),
        count_crossings(tracked, line_x),
    ]


def time_tracker(object_count: int, frame_count: int = 5) -> float:
    """Return the microseconds of CPU time per object and frame, for a moving grid of boxes."""
    corners = 30.0 * np.stack(np.divmod(np.arange(object_count), round(object_count**0.5)), 1)
    tracker = BoxTracker(DEFAULT_MIN_DURATION)
    start_time = time.process_time()
    for frame in range(frame_count):
        tracker.update_tracks(np.hstack([corners, corners + 20]) + frame, [0] * object_count, 0.1)
    return 1e6 * (time.process_time() - start_time) / (frame_count * object_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequences", nargs="+", metavar="DIRECTORY:FRAME_RATE:FRAME_COUNT:STRIDE")
    parser.add_argument("--detections", type=Path, required=True)
    parser.add_argument("--model", help="default: the bundled model")
    parser.add_argument("--thresholds", nargs="+", type=float, required=True)
    arguments = parser.parse_args()
    for threshold in arguments.thresholds:
        table = []
        for sequence in arguments.sequences:
            name, *numbers = sequence.split(":")
            frame_rate, frame_count, stride = map(int, numbers)
            frames = range(1, frame_count + 1, stride)
            path = arguments.detections / f"{Path(name).name}.txt"
            if not path.exists():
                write_detections(arguments.model, Path(name), frames, path)
            detections = np.loadtxt(path, delimiter=",")
            detections = detections[detections[:, 6] > threshold]
            table.append(evaluate_sequence(Path(name), detections, frames, frame_rate))
        print(f"\nThreshold {threshold}\n\n{tabulate(table, HEADERS, 'github')}", flush=True)
    for object_count in (100, 1000, 10_000):
        print(f"{object_count} objects: {time_tracker(object_count):.0f} µs per object and frame")


if __name__ == "__main__":
    main()
