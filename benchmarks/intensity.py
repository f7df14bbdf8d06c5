"""Measures mask AP on 16-bit copies of an 8-bit microscopy set, for each normalization.

Usage: python benchmarks/intensity.py --model RUN --data val.json --images DIRECTORY
"""

import argparse
import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tabulate import tabulate

from mp_polarmask import Predictor
from mp_polarmask.data.bit_depth import IntensityNormalizer

GAIN = 16  # 8 bits become a 12-bit camera's counts
BLACK_LEVEL = 100
SPARSE_COVERAGE = 0.005
Normalize = Callable[[np.ndarray], np.ndarray]


@dataclass
class Field:
    pixels: np.ndarray  # [H, W, 3] RGB
    masks: list[np.ndarray]


def read_fields(annotation_path: Path, image_directory: Path) -> Iterator[Field]:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(annotation_path)
    for image_id, image in coco.imgs.items():
        pixels = cv2.imread(str(image_directory / image["file_name"]), cv2.IMREAD_COLOR_RGB)
        assert pixels is not None, image["file_name"]
        yield Field(pixels, [coco.annToMask(item) > 0 for item in coco.imgToAnns[image_id]])


def convert_to_counts(field: Field, rng: np.random.Generator) -> Field:
    """Add the low bits that the 8-bit file lacks, as uniform noise."""
    low_bits = rng.integers(0, GAIN, (*field.pixels.shape[:2], 1), np.uint16)
    return Field(BLACK_LEVEL + GAIN * field.pixels.astype(np.uint16) + low_bits, field.masks)


def add_bright_spot(field: Field, peak: int, rng: np.random.Generator) -> Field:
    """Draw a disc of 7 pixels in diameter, ten times as bright as `peak`."""
    pixels = field.pixels.copy()
    center = [int(rng.integers(8, size - 8)) for size in pixels.shape[1::-1]]
    return Field(cv2.circle(pixels, center, 3, [10 * peak] * 3, cv2.FILLED), field.masks)


def remove_objects(field: Field, max_coverage: float, rng: np.random.Generator) -> Field:
    """Keep objects up to `max_coverage` of the pixels, on resampled background pixels."""
    kernel = np.ones((3, 3), np.uint8)
    is_object = np.any(field.masks, axis=0)
    background = field.pixels[cv2.dilate(is_object.view(np.uint8), kernel, iterations=5) == 0]
    brightness = background.sum(1)
    background = background[brightness <= np.median(brightness)]
    pixels = rng.choice(background, is_object.shape)
    is_kept = np.zeros_like(is_object)
    masks = []
    for index in rng.permutation(len(field.masks)):
        if (is_kept | field.masks[index]).mean() <= max_coverage:
            is_kept |= field.masks[index]
            masks.append(field.masks[index])
    # The halo around a kept object is kept too, but not its neighbors.
    is_copied = cv2.dilate(is_kept.view(np.uint8), kernel, iterations=2) > (is_object & ~is_kept)
    return Field(np.where(is_copied[..., None], field.pixels, pixels), masks)


def build_cases(fields: list[Field]) -> dict[str, list[Field]]:
    rng = np.random.default_rng(0)
    cases: dict[str, list[Field]] = {}
    for field in fields:
        clean = convert_to_counts(field, rng)
        sparse = remove_objects(clean, SPARSE_COVERAGE, rng)
        peak = int(clean.pixels.max())
        variants = {
            "clean": clean,
            "bright spot": add_bright_spot(clean, peak, rng),
            "offset 500": Field(clean.pixels + 500, clean.masks),
            "sparse": sparse,
            "sparse, bright spot": add_bright_spot(sparse, peak, rng),
            "empty": remove_objects(clean, 0, rng),
        }
        for name, variant in variants.items():
            cases.setdefault(name, []).append(variant)
    return cases


def measure_case(predictor: Predictor, fields: list[Field], normalize: Normalize) -> str:
    """Return mask AP, or for fields without objects the number of detections."""
    images = []
    annotations: list[dict[str, Any]] = []
    results = []
    for image_id, field in enumerate(fields):
        height, width = field.pixels.shape[:2]
        images.append({"id": image_id, "height": height, "width": width})
        for mask in field.masks:
            rle = mask_utils.encode(np.asfortranarray(mask, np.uint8))
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image_id, "category_id": 0}
                | {"segmentation": rle, "area": mask.sum(), "iscrowd": 0}
            )
        instances = predictor(normalize(field.pixels)[..., ::-1])["instances"]
        results += [
            {"image_id": image_id, "category_id": 0, "segmentation": rle, "score": score}
            for rle, score in zip(instances.pred_rles, instances.scores.tolist())
        ]
    if not annotations:
        threshold = predictor.cfg.MODEL.MP_POLARMASK.SCORE_THRESH_PREDICT
        return f"{sum(result['score'] >= threshold for result in results)} objects"
    if not results:
        return "0.0"
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {"images": images, "annotations": annotations, "categories": [{"id": 0}]}
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "segm")
        evaluation.params.maxDets = [1000]
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    return f"{100 * evaluation.eval['precision'].mean():.1f}"


def normalize_plain_percentiles(pixels: np.ndarray, high_percentile: float) -> np.ndarray:
    low, high = np.percentile(pixels, [1, high_percentile])
    return np.rint(255 * ((pixels - low) / max(high - low, 1)).clip(0, 1)).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--images"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--step", type=int, default=1, help="use one image in this many")
    arguments = parser.parse_args()
    predictor = Predictor(arguments.model, threshold=0.05, masks="rle", tile="off")
    fields = list(read_fields(arguments.data, arguments.images))[:: arguments.step]
    print("8-bit originals:", measure_case(predictor, fields, np.asarray))
    normalizations: dict[str, Normalize] = {
        "percentile": IntensityNormalizer().convert_to_uint8,
        "legacy": IntensityNormalizer(is_legacy=True).convert_to_uint8,
        "1 to 99 (Cellpose)": lambda pixels: normalize_plain_percentiles(pixels, 99),
        "1 to 99.8 (StarDist)": lambda pixels: normalize_plain_percentiles(pixels, 99.8),
    }
    cases = build_cases(fields)
    rows = [
        [name, *(measure_case(predictor, case, normalize) for case in cases.values())]
        for name, normalize in normalizations.items()
    ]
    print(tabulate(rows, ["normalization", *cases], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
