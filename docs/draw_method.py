"""Draws docs/method.png: each preset's mask for generated shapes, from ground-truth rays."""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.evaluation.iou_upper_bound import (
    PRESETS,
    compute_oracle_mask,
    compute_oracle_polygons,
)
from mp_polarmask.modeling.ground_truth import GroundTruth
from mp_polarmask.modeling.high_resolution_branch import HIGH_RESOLUTION_STRIDE
from mp_polarmask.modeling.polar_contours import compute_ray_ends
from mp_polarmask.ops import get_ray_directions, rasterize_polygons

DOCS_DIRECTORY = Path(__file__).parent
IMAGE_SIZE = 256
RAY_COUNT = 36
TITLES = [
    "PolarMask",
    "The paper's assembly (mp)",
    "Union of contours (plus)",
    "Embedding mask head",
]
# True negative, false negative, false positive and true positive.
COLORS = np.array([(255, 255, 255), (240, 150, 140), (150, 190, 250), (205, 205, 205)])


def generate_masks() -> list[np.ndarray]:
    """Return the masks of a horseshoe, a ring and a sine wave, all slightly rotated."""
    sys.path.append(str(DOCS_DIRECTORY.parent / "datasets"))
    from make_shapes import SHAPES

    coordinates = np.linspace(-1.5, 1.5, IMAGE_SIZE)
    x, y = np.meshgrid(coordinates, coordinates)
    x, y = 0.96 * x + 0.28 * y, 0.96 * y - 0.28 * x
    half_heights = 0.06 * np.hypot(1, 2.1 * np.cos(3.5 * x))
    wave = (abs(y - 0.6 * np.sin(3.5 * x)) < half_heights) & (abs(x) < 1)
    return [SHAPES["concave"]["horseshoe"](x, y), SHAPES["gaps"]["ring"](x, y), wave]


def compute_hull_contours(targets: GroundTruth, masks: list[np.ndarray]) -> torch.Tensor:
    """Return the support-function contour from one pixel of each mask, as (N, 1, RAY_COUNT, 2)."""
    points = [np.argwhere(mask)[mask.sum() // 2, ::-1] + 0.5 for mask in masks]
    centers = torch.tensor(np.array(points)).float()
    rays = targets.compute_support_values(RAY_COUNT) - centers @ get_ray_directions(RAY_COUNT).T
    return compute_ray_ends(centers, rays)[:, None]


def main() -> None:
    gt_masks = generate_masks()
    annotations = [{"segmentation": mask, "category_id": 0} for mask in gt_masks]
    targets = GroundTruth.from_inputs(
        [EdgeAnnotations.from_annotations(annotations).to_model_input(IMAGE_SIZE, IMAGE_SIZE)]
    )
    polygons_by_preset = compute_oracle_polygons(targets, RAY_COUNT)
    polygons_by_preset["carving"] = compute_hull_contours(targets, gt_masks)
    figure = Figure((10, 7.5), layout="constrained")
    axes_grid = figure.subplots(len(gt_masks), len(PRESETS), squeeze=False)
    for index, (gt_mask, axes_row) in enumerate(zip(gt_masks, axes_grid)):
        for axes, preset, title in zip(axes_row, PRESETS, TITLES):
            polygons = polygons_by_preset[preset][index]
            if preset == "carving":
                mask = compute_oracle_mask(gt_mask, HIGH_RESOLUTION_STRIDE).numpy()
            else:
                mask = rasterize_polygons(polygons[None], IMAGE_SIZE, IMAGE_SIZE)[0].numpy()
            axes.imshow(COLORS[gt_mask + 2 * mask])
            for polygon in polygons.numpy():
                axes.plot(*np.r_[polygon, polygon[:1]].T - 0.5, ".-", linewidth=0.8, markersize=3)
            iou_label = f"IoU {(gt_mask & mask).sum() / (gt_mask | mask).sum():.2f}"
            axes.set_title(f"{title}\n{iou_label}" if index == 0 else iou_label, fontsize=11)
            axes.set_axis_off()
    figure.savefig(DOCS_DIRECTORY / "method.png", dpi=90)


if __name__ == "__main__":
    main()
