#!/usr/bin/env python
"""Generates a COCO-format dataset of shapes that a single polar contour cannot represent.

`concave`: crescents, horseshoes and bent bars. `gaps`: rings, frames and discs, occluded by bars.
`worms`: curved worms of one color, which touch and cross on a textured background.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_utils
from PIL import Image

# Maps x and y to a boolean mask, in local coordinates in which the shape has radius 1.
Shape = Callable[[np.ndarray, np.ndarray], np.ndarray]
Instance = tuple[int, np.ndarray]  # class index and visible mask

SHAPES: dict[str, dict[str, Shape]] = {
    "concave": {
        "crescent": lambda x, y: (np.hypot(x, y) < 1) & (np.hypot(x - 0.55, y) > 0.8),
        "horseshoe": lambda x, y: (
            (np.maximum(abs(x), abs(y)) < 0.8) & ((abs(y) > 0.3) | (x < -0.25))
        ),
        "elbow": lambda x, y: (np.maximum(abs(x), abs(y)) < 0.8) & (np.minimum(x, y) < -0.2),
    },
    "gaps": {
        "ring": lambda x, y: (np.hypot(x, y) < 1) & (np.hypot(x, y) > 0.75),
        "frame": lambda x, y: abs(np.maximum(abs(x), abs(y)) - 0.68) < 0.12,
        "disc": lambda x, y: np.hypot(x, 1.2 * y) < 1,
    },
}
CLASS_NAMES = {kind: list(shapes) for kind, shapes in SHAPES.items()} | {"worms": ["worm"]}
_PLACEMENT_ATTEMPTS = 12
_MAX_SHAPE_COUNT = 4
_BAR_COUNT = 3


def draw_shapes(
    kind: str, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[Instance]]:
    """Return a float RGB image of shape (size, size, 3), and its instances of `SHAPES[kind]`."""
    image = cv2.resize(rng.uniform(20, 110, (4, 4, 3)), (size, size))
    coordinates = np.arange(size) + 0.5
    pixel_centers = np.stack(np.meshgrid(coordinates, coordinates), -1)
    shapes = list(SHAPES[kind].values())
    circles: list[tuple[np.ndarray, float]] = []  # each instance's center and radius
    instances: list[Instance] = []
    for _ in range(_PLACEMENT_ATTEMPTS):
        radius = rng.uniform(0.16, 0.3) * size
        center = rng.uniform(radius, size - radius, 2)
        is_separate = all(
            np.hypot(*(center - other_center)) > 0.95 * (radius + other_radius)
            for other_center, other_radius in circles
        )
        if len(circles) < _MAX_SHAPE_COUNT and is_separate:
            class_index = int(rng.integers(len(shapes)))
            mask = shapes[class_index](*_rotate_randomly((pixel_centers - center) / radius, rng))
            image[mask] = rng.permutation([rng.uniform(190, 255), *rng.uniform(30, 255, 2)])
            instances = [*_apply_occlusion(instances, mask), (class_index, mask)]
            circles.append((center, radius))
    if kind == "gaps":
        for bar_index in range(_BAR_COUNT):
            center, radius = circles[bar_index % len(circles)]
            distances, _ = _rotate_randomly(pixel_centers - center, rng)
            bar = abs(distances - rng.uniform(-0.3, 0.3) * radius) < rng.uniform(0.02, 0.03) * size
            image[bar] = rng.uniform(90, 170)
            instances = _apply_occlusion(instances, bar)
    return image, instances


def draw_worms(size: int, rng: np.random.Generator) -> tuple[np.ndarray, list[Instance]]:
    """Return a float RGB image of shape (size, size, 3), and its worms.

    A worm is darker at its boundary, as under a microscope. Points are complex numbers x + iy.
    """
    octaves = (cv2.resize(rng.normal(0, 14, (n, n, 3)), (size, size)) for n in (4, 16, 64))
    image = sum(octaves, rng.uniform(70, 130, 3))
    color = rng.uniform(150, 230, 3)
    pixel_centers = np.add.outer(1j * np.arange(size), np.arange(size)) + 0.5 + 0.5j
    arc_positions = np.linspace(0, 1, 200)
    instances: list[Instance] = []
    for _ in range(rng.integers(4, 9)):
        amplitude = rng.uniform(0.4, 1.2)
        phases = 2 * np.pi * (rng.uniform(0.5, 1.3) * arc_positions + rng.random())
        angles = 2 * np.pi * rng.random() + amplitude * np.sin(phases)
        angles += rng.uniform(-2, 2) * arc_positions
        centerline: Any = np.exp(1j * angles).cumsum()
        centerline = centerline * rng.uniform(0.35, 0.65) * size / len(arc_positions)
        centerline += complex(*rng.uniform(0.15, 0.85, 2)) * size - centerline.mean()
        radii = rng.uniform(0.014, 0.02) * size * (1 - 0.6 * (2 * arc_positions - 1) ** 4)
        distances = np.full((size, size), np.inf)  # to the centerline, in units of the radius
        for point, radius in zip(centerline, radii):
            region = tuple(
                slice(max(int(coordinate - radius), 0), max(int(coordinate + radius) + 1, 0))
                for coordinate in (point.imag, point.real)
            )
            point_distances = abs(pixel_centers[region] - point) / radius
            distances[region] = np.minimum(distances[region], point_distances)
        mask = distances < 1
        image[mask] = (color + rng.normal(0, 4, 3)) * (1 - 0.35 * distances[mask, None] ** 2)
        instances = [*_apply_occlusion(instances, mask), (0, mask)]
    return image, instances


def _apply_occlusion(instances: list[Instance], occluder: np.ndarray) -> list[Instance]:
    return [(class_index, mask & ~occluder) for class_index, mask in instances]


def _rotate_randomly(points: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return x and y of `points`, of shape (..., 2), after one rotation about the origin."""
    rotated = (points[..., 0] + 1j * points[..., 1]) * np.exp(2j * np.pi * rng.random())
    return rotated.real, rotated.imag


def _trace_outer_contours(mask: np.ndarray) -> list[list[float]]:
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1)
    return [(contour + 0.5).ravel().tolist() for contour in contours if len(contour) >= 3]


def write_split(
    directory: Path, split: str, kind: str, count: int, size: int, seed: int, polygons: bool = False
) -> None:
    """Write `<split>.json` and `images/<split>_<id>.png` into `directory`.

    Args:
        kind: a key of `CLASS_NAMES`.
        count: the number of images.
        size: their width and height in pixels.
        polygons: write polygons, which have no holes, instead of RLE.
    """
    rng = np.random.default_rng(seed)
    (directory / "images").mkdir(parents=True, exist_ok=True)
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        image, instances = (
            draw_worms(size, rng) if kind == "worms" else draw_shapes(kind, size, rng)
        )
        image = (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8)
        file_name = f"{split}_{image_id:04}.png"
        Image.fromarray(image).save(directory / "images" / file_name, compress_level=1)
        images.append({"id": image_id, "file_name": file_name, "width": size, "height": size})
        for class_index, mask in instances:
            rle = mask_utils.encode(np.asfortranarray(mask))
            rle["counts"] = rle["counts"].decode()
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": class_index + 1,
                    "iscrowd": 0,
                    "area": int(mask.sum()),
                    "bbox": mask_utils.toBbox(rle).tolist(),
                    "segmentation": _trace_outer_contours(mask) if polygons else rle,
                }
            )
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(CLASS_NAMES[kind])]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / f"{split}.json").write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--kind", choices=CLASS_NAMES, default="concave")
    parser.add_argument("--train", type=int, default=400, help="images (default: %(default)s)")
    parser.add_argument("--val", type=int, default=60, help="images (default: %(default)s)")
    parser.add_argument("--size", type=int, default=160, help="pixels (default: %(default)s)")
    parser.add_argument("--polygons", action="store_true", help="instead of RLE; fills holes")
    arguments = parser.parse_args()
    for seed, (split, count) in enumerate([("train", arguments.train), ("val", arguments.val)]):
        write_split(
            arguments.output_directory,
            split,
            arguments.kind,
            count,
            arguments.size,
            seed,
            arguments.polygons,
        )


if __name__ == "__main__":
    main()
