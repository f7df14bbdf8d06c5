#!/usr/bin/env python
"""Measures tiled inference on mosaics of validation images: AP, time, memory and scale selection.

The part `sahi` needs `pip install sahi`.
"""

import argparse
import csv
import io
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import torch
from mosaics import (
    AnnotatedImage,
    Layout,
    build_mosaic,
    enlarge_image,
    read_annotated_images,
    sample_grid_layout,
)
from tabulate import tabulate
from timing import describe_machine, format_speedup, format_target_status, run_command, time_jobs

from mp_polarmask import Predictor
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.evaluation.evaluator import compute_average_precisions
from mp_polarmask.evaluation.partitioning import partition_dense_images
from mp_polarmask.inference.training_scale import TrainingScale
from mp_polarmask.modeling.candidate_selection import MAX_DETECTIONS
from mp_polarmask.structures.mask_crop import MaskCrop, iterate_mask_crops

Detection = tuple[float, int, Any]  # score, class index and RLE

_GRID_OFFSET = 101  # pixels, so that the tiles are not aligned with the source images
_MEMORY_IMAGE_SIZE = 8000
_SIZE_RATIOS = (2, 4, 8)
_MOSAIC_IMAGE_COUNT = 64  # source images in all mosaics of one size ratio
_ENLARGED_IMAGE_COUNT = 10
_PADDING_VALUE = 115


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.run_directory = arguments.model
        self.annotation_path = arguments.labels
        self.row_count = arguments.count
        artifact = load_model_artifact(self.run_directory)
        self.category_ids = artifact.category_ids
        self.predictor = Predictor(artifact, masks="rle")
        self.training_scale = TrainingScale.from_config(self.predictor.cfg)
        # A tile's size in image pixels, to which the source images are cropped.
        self.source_size = round(self.training_scale.tile_size / self.training_scale.scale_factor)
        self.rng = np.random.default_rng(0)

    def measure_seams(self) -> None:
        """Compare tiled inference on a mosaic with separate inference on its source images."""
        rows = []
        for offset in (0, _GRID_OFFSET):
            mosaic, layout = self._sample_mosaic(self.row_count, offset)
            separate = self._predict_separately(layout, len(mosaic.bgr))
            tiled = self._predict_tiled(mosaic.bgr)
            separate_ap = self._compute_ap(mosaic, separate)
            tiled_ap = self._compute_ap(mosaic, tiled)
            is_met = separate_ap - tiled_ap <= 1.5 and abs(len(tiled) / len(separate) - 1) <= 0.03
            rows.append(
                {
                    "size": len(mosaic.bgr),
                    "offset": offset,
                    "separate AP": separate_ap,
                    "tiled AP": tiled_ap,
                    "objects": len(mosaic.objects),
                    "separate count": len(separate),
                    "tiled count": len(tiled),
                    "within 1.5 AP and 3%": format_target_status(is_met),
                }
            )
        print(tabulate(rows, "keys", floatfmt=".1f"))

    @torch.no_grad()
    def measure_time(self) -> None:
        """Compare tiled inference with the dense network alone, on tiles without overlap."""
        model = self.predictor.model
        assert model, "An exported file has no dense network to time."
        input_size = 32 * round(self.training_scale.tile_size / 32)
        area_correction = (self.training_scale.tile_size / input_size) ** 2
        tile = torch.zeros(1, 3, input_size, input_size)
        tile = tile.to(model.device, memory_format=torch.channels_last)

        def run_network(tile_count: int) -> None:
            for _ in range(tile_count):
                model.extract_features(tile)

        for row_count in (self.row_count // 2, self.row_count, 2 * self.row_count):
            mosaic, _ = self._sample_mosaic(row_count)
            run_network(1)
            jobs: dict[str, Callable[[], object]] = {
                "network": partial(run_network, row_count**2),
                "tiled": partial(self._predict_tiled, mosaic.bgr),
            }
            times = time_jobs(jobs, round_count=3, warmup_count=0)
            network_ms = times["network"] * area_correction
            ratio = times["tiled"] / network_ms
            status = format_target_status(ratio <= 1.5)
            print(
                f"{len(mosaic.bgr)} pixels: tiled {times['tiled']:.0f} ms, network only "
                f"{network_ms:.0f} ms: {ratio:.2f} (target 1.5: {status})"
            )

    def compare_with_sahi(self) -> None:
        from sahi_baseline import build_sliced_predictor

        mosaic, _ = self._sample_mosaic(self.row_count // 2, _GRID_OFFSET)
        predictors: dict[str, Callable[[np.ndarray], Iterable[Detection]]] = {
            "Predictor": self._predict_tiled
        }
        for postprocess_type in ("GREEDYNMM", "NMS"):  # SAHI's default, and its fastest
            predictors[f"SAHI, {postprocess_type}"] = build_sliced_predictor(
                self.run_directory, self.source_size, postprocess_type
            )
        seconds = {}
        for name, predict in predictors.items():
            start_time = time.perf_counter()
            detections = predict(mosaic.bgr)
            seconds[name] = time.perf_counter() - start_time
            ap = self._compute_ap(mosaic, detections)  # Encodes SAHI's polygons, untimed.
            print(f"{name}, {len(mosaic.bgr)} pixels: {seconds[name]:.1f} s, {ap:.1f} AP")
        predictor_seconds = seconds.pop("Predictor")
        print("Speedup:", format_speedup(min(seconds.values()) / predictor_seconds, 2))

    def measure_memory(self) -> None:
        row_count = math.ceil(_MEMORY_IMAGE_SIZE / self.source_size)
        layout = sample_grid_layout(self._read_images(self.source_size), row_count, self.rng)
        with tempfile.TemporaryDirectory() as directory:
            image_path = Path(directory, "mosaic.png")
            csv_path = Path(directory, "objects.csv")
            cv2.imwrite(str(image_path), build_mosaic(layout, _MEMORY_IMAGE_SIZE).bgr)
            inputs = ["--model", self.run_directory, "--input", image_path]
            outputs = ["--labels", Path(directory, "labels"), "--results", csv_path]
            seconds, peak_gb = run_command("predict", *inputs, *outputs)
            with csv_path.open() as csv_file:
                object_count = len(list(csv.DictReader(csv_file)))
        print(
            f"{_MEMORY_IMAGE_SIZE} pixels, {object_count} objects: {seconds:.0f} s, "
            f"{peak_gb:.2f} GB (target 2.5: {format_target_status(peak_gb < 2.5)})"
        )

    def measure_scale_selection(self) -> None:
        """Count the objects in larger fields of view, and in images of a higher resolution."""
        image_size = self.predictor.cfg.INPUT.TRAINED_SIDES[0]
        images = [
            build_mosaic({(0, 0): image}, image_size, _PADDING_VALUE)
            for image in self._read_images(image_size)
        ]
        object_counts = {id(image): self._count_objects(image.bgr) for image in images}
        subset = images[:: max(len(images) // _ENLARGED_IMAGE_COUNT, 1)]
        results = []
        for ratio in _SIZE_RATIOS:
            layouts = [
                sample_grid_layout(images, ratio, self.rng)
                for _ in range(_MOSAIC_IMAGE_COUNT // ratio**2)
            ]
            mosaics = (build_mosaic(layout, ratio * image_size).bgr for layout in layouts)
            expected = sum(
                object_counts[id(image)] for layout in layouts for image in layout.values()
            )
            results.append(
                ("larger field", ratio, expected, sum(map(self._count_objects, mosaics)))
            )
            enlarged = (enlarge_image(image.bgr, ratio, self.rng) for image in subset)
            expected = sum(object_counts[id(image)] for image in subset)
            actual = sum(map(self._count_objects, enlarged))
            results.append(("higher resolution", ratio, expected, actual))
        rows = [
            {
                "input": name,
                "size ratio": ratio,
                "count in the originals": expected,
                "count": actual,
                "ratio": actual / expected,
                "within 5%": format_target_status(abs(actual / expected - 1) <= 0.05),
            }
            for name, ratio, expected, actual in sorted(results)
        ]
        print(tabulate(rows, "keys", floatfmt=".2f"))

    def _read_images(self, max_size: int) -> list[AnnotatedImage]:
        with redirect_stdout(io.StringIO()):
            return read_annotated_images(self.annotation_path, max_size)

    def _sample_mosaic(self, row_count: int, offset: int = 0) -> tuple[AnnotatedImage, Layout]:
        images = self._read_images(self.source_size)
        layout = sample_grid_layout(images, row_count, self.rng, offset)
        return build_mosaic(layout, row_count * self.source_size + offset), layout

    def _predict_tiled(self, bgr: np.ndarray) -> list[Detection]:
        instances = self.predictor(bgr)["instances"]
        scores = instances.scores.tolist()
        return list(zip(scores, instances.pred_classes.tolist(), instances.pred_rles))

    def _predict_separately(self, layout: Layout, mosaic_size: int) -> list[Detection]:
        """Predict each source image, and shift its detections to mosaic coordinates."""
        detections = []
        for (left, top), image in layout.items():
            instances = self.predictor(image.bgr)["instances"]
            crops = iterate_mask_crops(instances)
            for score, class_index, crop in zip(instances.scores, instances.pred_classes, crops):
                shifted = MaskCrop(crop.left + left, crop.top + top, crop.pixels)
                rle = shifted.to_rle(mosaic_size, mosaic_size)
                detections.append((float(score), int(class_index), rle))
        return detections

    def _compute_ap(self, mosaic: AnnotatedImage, detections: Iterable[Detection]) -> float:
        results: list[Any] = [
            {
                "image_id": 1,
                "category_id": self.category_ids[class_index],
                "score": score,
                "segmentation": rle,
                "bbox": mask_utils.toBbox(rle).tolist(),
            }
            for score, class_index, rle in detections
        ]
        with redirect_stdout(io.StringIO()):
            coco_gt, results = partition_dense_images(mosaic.to_coco(self.category_ids), results)
            return compute_average_precisions(coco_gt, results, "segm", MAX_DETECTIONS)["AP"]

    def _count_objects(self, bgr: np.ndarray) -> int:
        return len(self.predictor(bgr)["instances"])


PARTS = {
    "seams": Benchmark.measure_seams,
    "time": Benchmark.measure_time,
    "sahi": Benchmark.compare_with_sahi,
    "memory": Benchmark.measure_memory,
    "scales": Benchmark.measure_scale_selection,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run directory")
    parser.add_argument("labels", type=Path, help="a COCO file next to an `images` directory")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--count", type=int, default=8, help="rows and columns of a mosaic")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(describe_machine())
    benchmark = Benchmark(arguments)
    for part in arguments.parts:
        print(f"\n{part}", flush=True)
        PARTS[part](benchmark)


if __name__ == "__main__":
    main()
