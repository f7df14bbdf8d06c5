#!/usr/bin/env python
"""Measures the time and peak memory of each `mp-polarmask` command, on a run and its dataset."""

import argparse
import json
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import pycocotools.mask as mask_utils
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from timing import describe_machine, run_command

from mp_polarmask import get_config
from mp_polarmask.evaluation.report.writer import REPORT_HTML_FILE, ReportWriter

_FRAME_COUNT = 300
_FRAME_WIDTH = 640
_FRAME_HEIGHT = 480
_REPORT_IMAGE_COUNT = 5000
_REPORT_CLASS_COUNT = 1000
_OBJECTS_PER_IMAGE = 8
_DETECTIONS_PER_IMAGE = 40
_WRONG_CLASS_PROBABILITY = 0.1


def time_command(name: str, *arguments: Any) -> float:
    """Print the command's time and peak memory, and return its time in seconds."""
    seconds, peak_gb = run_command(*arguments)
    print(f"{name}: {seconds:.1f} s, {peak_gb:.2f} GB", flush=True)
    return seconds


def write_panning_video(image: np.ndarray, path: Path) -> None:
    """Write a video that pans across the BGR `image`, by one pixel every two frames."""
    panorama = cv2.resize(image, (_FRAME_WIDTH + _FRAME_COUNT // 2, _FRAME_HEIGHT))
    with closing(av.open(str(path), "w")) as container:
        stream: Any = container.add_stream("libx264", 30)
        stream.codec_context.width = _FRAME_WIDTH
        stream.codec_context.height = _FRAME_HEIGHT
        for frame_index in range(_FRAME_COUNT):
            left = frame_index // 2
            pixels: Any = panorama[:, left : left + _FRAME_WIDTH].copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        container.mux(stream.encode(None))


def generate_report_inputs(image_path: Path) -> tuple[list[Any], list[Any]]:
    """Return the dataset dicts and COCO results of a large dataset that repeats one image.

    The detections are the ground-truth boxes with small offsets, and low-scoring false positives.
    """
    rng = np.random.default_rng(0)
    height, width = np.asarray(cv2.imread(str(image_path))).shape[:2]
    dataset_dicts = []
    results = []
    for image_id in range(_REPORT_IMAGE_COUNT):
        corners = rng.uniform(0, min(height, width) - 90, (_DETECTIONS_PER_IMAGE, 2))
        boxes = np.c_[corners, rng.uniform(20, 80, (_DETECTIONS_PER_IMAGE, 2))]
        class_ids = rng.integers(_REPORT_CLASS_COUNT, size=_DETECTIONS_PER_IMAGE).tolist()
        pred_boxes = boxes + rng.normal(0, 4, boxes.shape).clip(0)
        gt_rles = mask_utils.frPyObjects(boxes[:_OBJECTS_PER_IMAGE], height, width)
        pred_rles = mask_utils.frPyObjects(pred_boxes, height, width)
        annotations = [
            {
                "segmentation": rle | {"counts": rle["counts"].decode()},
                "category_id": class_id,
                "bbox": box.tolist(),
                "bbox_mode": BoxMode.XYWH_ABS,
            }
            for rle, class_id, box in zip(gt_rles, class_ids, boxes)
        ]
        dataset_dicts.append(
            {
                "image_id": image_id,
                "file_name": str(image_path),
                "annotations": annotations,
                "height": height,
                "width": width,
            }
        )
        for index, (rle, class_id) in enumerate(zip(pred_rles, class_ids)):
            if rng.random() < _WRONG_CLASS_PROBABILITY:
                class_id = int(rng.integers(_REPORT_CLASS_COUNT))
            score = rng.uniform(0.4, 1) if index < _OBJECTS_PER_IMAGE else rng.uniform(0.05, 0.52)
            results.append(
                {"image_id": image_id, "category_id": class_id, "score": score, "segmentation": rle}
            )
    return dataset_dicts, results


def time_large_report(image_path: Path, output_directory: Path) -> None:
    """Time the report of `evaluate` without the inference."""
    dataset_dicts, results = generate_report_inputs(image_path)
    DatasetCatalog.register("large", lambda: dataset_dicts)
    class_names = [f"class {index}" for index in range(_REPORT_CLASS_COUNT)]
    MetadataCatalog.get("large").thing_classes = class_names
    start_time = time.perf_counter()
    cfg = get_config("finetune", ["DATASETS.TEST", ("large",)])
    ReportWriter(output_directory).write(cfg, results, 0.5)
    seconds = time.perf_counter() - start_time
    page_mb = (output_directory / REPORT_HTML_FILE).stat().st_size / 1e6
    print(
        f"report, {_REPORT_IMAGE_COUNT} images, {_REPORT_CLASS_COUNT} classes, "
        f"{len(results)} detections: {seconds:.0f} s, {page_mb:.1f} MB"
    )


def time_predict_commands(model: str, image_paths: list[Path], directory: Path) -> None:
    first_image = np.asarray(cv2.imread(str(image_paths[0])))
    large_image_path = directory / "large.jpg"
    cv2.imwrite(str(large_image_path), cv2.resize(first_image, (6000, 4000)))
    video_path = directory / "video.mp4"
    write_panning_video(first_image, video_path)

    predict = ["predict", "--model", model, "--input"]
    to_csv = ["--results", directory / "results.csv"]
    to_images = ["--output", directory / "visualizations"]
    time_command(
        "predict, 1 image, bundled model", "predict", "--input", image_paths[0], *to_images
    )
    time_command("predict, 1 image", *predict, image_paths[0], *to_images)
    time_command("predict, 6000 x 4000 pixels", *predict, large_image_path, *to_images)
    name = f"predict, {len(image_paths)} images, to CSV"
    time_command(name, *predict, *image_paths, *to_csv)
    time_command(f"{name} and visualizations", *predict, *image_paths, *to_csv, *to_images)
    name = f"predict, {_FRAME_COUNT} frames"
    predict_video = [*predict, video_path, *to_csv, *to_images]
    untracked_seconds = time_command(name, *predict_video)
    tracked_seconds = time_command(f"{name}, with --track", *predict_video, "--track")
    print(f"tracking adds {tracked_seconds / untracked_seconds - 1:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run directory")
    parser.add_argument("labels", type=Path, help="a COCO file next to an `images` directory")
    arguments = parser.parse_args()
    image_directory = arguments.labels.parent / "images"
    images = json.loads(arguments.labels.read_bytes())["images"]
    image_paths = [image_directory / image["file_name"] for image in images]
    print(describe_machine())
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        inspect = ["inspect", arguments.labels, "--images", image_directory]
        time_command(f"inspect, {len(image_paths)} images", *inspect)
        time_predict_commands(arguments.model, image_paths, directory)
        evaluate = ["evaluate", "--model", arguments.model, "--data", arguments.labels]
        time_command("evaluate", *evaluate, "--output", directory / "report")
        export = ["export", "--model", arguments.model]
        time_command("export", *export, "--output", directory / "model.onnx")
        time_large_report(image_paths[0], directory / "large")


if __name__ == "__main__":
    main()
