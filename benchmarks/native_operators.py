#!/usr/bin/env python
"""Times the native kernels against OpenCV and pycocotools. Times include freeing the result."""

import argparse
from functools import partial
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import torch
from tabulate import tabulate
from timing import describe_machine, format_speedup, format_target_status, time_jobs

from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.datasets import ReaderOptions, read_labels
from mp_polarmask.modeling.ground_truth import GroundTruth
from mp_polarmask.modeling.polar_contours import compute_ray_ends
from mp_polarmask.ops import convert_polygons_to_rle, rasterize_polygons

# Polygon count, image height and image width. Only the first case has target speedups.
CASES = [(100, 800, 1216), (5, 800, 1216), (1000, 800, 1216), (100, 2160, 3840)]
TARGET_SPEEDUPS = {"OpenCV": 2, "pycocotools": 20}
TARGET_MICROSECONDS_PER_ORIGIN = 11
RAY_COUNT = 36
ORIGINS_PER_OBJECT = 9
CUDA_CALLS_PER_ROUND = 20


def generate_polygons(count: int, height: int, width: int) -> torch.Tensor:
    """Return polar contours of shape (count, RAY_COUNT, 2), with radii of 2% to 25% of `height`."""
    torch.manual_seed(0)
    max_radii = height * (0.02 + 0.23 * torch.rand(count, 1))
    radii = max_radii * (0.7 + 0.3 * torch.rand(count, RAY_COUNT))
    return compute_ray_ends(torch.rand(count, 2) * torch.tensor([width, height]), radii)


def fill_with_opencv(polygons: np.ndarray, height: int, width: int) -> np.ndarray:
    masks = np.zeros((len(polygons), height, width), np.uint8)
    for mask, polygon in zip(masks, polygons.round().astype(np.int32)):
        cv2.fillPoly(mask, [polygon], (1,))
    return masks


def encode_with_pycocotools(polygons: np.ndarray, height: int, width: int) -> Any:
    return mask_utils.frPyObjects(polygons.reshape(len(polygons), -1).tolist(), height, width)


def time_rasterization(count: int, height: int, width: int) -> dict[str, Any]:
    """Return a row of the results table, by column header."""
    polygons = generate_polygons(count, height, width)
    polygon_array = polygons.numpy()
    encode_rles = partial(encode_with_pycocotools, polygon_array, height, width)
    times = time_jobs(
        {
            "masks ms": partial(rasterize_polygons, polygons, height, width),
            "OpenCV": partial(fill_with_opencv, polygon_array, height, width),
            "pycocotools": lambda: mask_utils.decode(encode_rles()),
            "RLE ms": partial(convert_polygons_to_rle, polygons, height, width),
            "pycocotools RLE": encode_rles,
        },
        round_count=21 if count * height <= 80_000 else 5,
    )
    has_targets = (count, height, width) == CASES[0]
    speedups = {
        f"vs {baseline}": format_speedup(
            times[baseline] / times["masks ms"], target if has_targets else None
        )
        for baseline, target in TARGET_SPEEDUPS.items()
    }
    return {"polygons": f"{count} at {height}x{width}", **times, **speedups}


def time_ray_casting(annotation_path: str | None) -> str:
    if annotation_path:
        annotation_set = read_labels(
            annotation_path, ReaderOptions(require_images=False)
        ).annotation_sets[0]
        annotations = [
            annotation for record in annotation_set.records for annotation in record["annotations"]
        ]
    else:
        annotations = [
            {"segmentation": [polygon.ravel()], "category_id": 0}
            for polygon in generate_polygons(2000, 800, 1216).numpy()
        ]
    targets = GroundTruth.from_inputs(
        [EdgeAnnotations.from_annotations(annotations).to_model_input(800, 1216)]
    )
    object_count = len(targets)
    origins = targets.centers[:, None] + torch.randn(object_count, ORIGINS_PER_OBJECT, 2) * 4
    cast_rays = partial(targets.masks.cast_rays, torch.arange(object_count), origins, RAY_COUNT)
    time_ms = time_jobs({"rays": cast_rays}, round_count=9)["rays"]
    microseconds = 1000 * time_ms / (ORIGINS_PER_OBJECT * object_count)
    status = format_target_status(microseconds <= TARGET_MICROSECONDS_PER_ORIGIN)
    return (
        f"Ray casting, {len(targets.masks.edges) / object_count:.0f} edges per object: "
        f"{microseconds:.2f} us per origin (target {TARGET_MICROSECONDS_PER_ORIGIN}: {status})"
    )


def time_cuda_rasterization() -> str:
    """Compare the CUDA kernel's masks with the CPU's, and its time with that of zeroing them."""
    count, height, width = CASES[0]
    polygons = generate_polygons(count, height, width)
    rasterize = partial(rasterize_polygons, polygons.cuda(), height, width)
    allocate_zeros = partial(torch.zeros, count, height, width, dtype=torch.bool, device="cuda")
    is_equal = torch.equal(rasterize().cpu(), rasterize_polygons(polygons, height, width))
    times = time_jobs(
        {
            "rasterize": lambda: [rasterize() for _ in range(CUDA_CALLS_PER_ROUND)],
            "zeros": lambda: [allocate_zeros() for _ in range(CUDA_CALLS_PER_ROUND)],
        },
        round_count=20,
    )
    speedup = format_speedup(times["zeros"] / times["rasterize"], 0.6)
    return f"CUDA masks equal the CPU's: {is_equal}. Speed against torch.zeros: {speedup}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--annotations", help="a COCO file to cast rays on (default: generated polygons)"
    )
    arguments = parser.parse_args()
    print(describe_machine())
    print(tabulate([time_rasterization(*case) for case in CASES], "keys", floatfmt=".2f"))
    print(time_ray_casting(arguments.annotations))
    if torch.cuda.is_available():
        print(time_cuda_rasterization())


if __name__ == "__main__":
    main()
