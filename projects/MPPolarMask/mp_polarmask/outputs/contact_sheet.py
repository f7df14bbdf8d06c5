"""Draws the model-labelled masks with the lowest predicted IoU, for review."""

import heapq
import math
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Polygon, Rectangle

from ..data.bit_depth import IntensityNormalizer
from ..data.datasets.validation import AnnotationSet
from ..data.input_images import read_image
from .fonts import select_font

_MAX_MASK_COUNT = 24
_COLUMN_COUNT = 6
_WINDOW_SCALE = 1.4  # a tile's edge, relative to the longer edge of its box
_MAX_TILE_SIZE = 512  # pixels, to which a larger window is subsampled


def draw_contact_sheet(
    labels: AnnotationSet, normalizer: IntensityNormalizer, path: Path, image_format: str
) -> None:
    """Write a tile for each mask, the least certain first, with its box and its image's name."""
    candidates = (
        (record, item)
        for record in labels.records
        for item in record["annotations"]
        if "predicted_iou" in item
    )
    selected = heapq.nsmallest(_MAX_MASK_COUNT, candidates, lambda pair: pair[1]["predicted_iou"])
    row_count = math.ceil(len(selected) / _COLUMN_COUNT) or 1
    figure = Figure((2.6 * _COLUMN_COUNT, 3 * row_count), layout="constrained")
    for number, (record, item) in enumerate(selected, 1):
        pixels = read_image(record["file_name"], normalizer, not record.get("ignore_exif"))
        x, y, width, height = item["bbox"]
        offsets = np.array([[-0.5], [0.5]]) * _WINDOW_SCALE * max(width, height, 16)
        corners = offsets + np.array([x + width / 2, y + height / 2])
        left, top, right, bottom = corners.clip(0, pixels.shape[1::-1]).astype(int).ravel().tolist()
        step = max(right - left, bottom - top) // _MAX_TILE_SIZE + 1
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, number)
        axes.imshow(pixels[top:bottom:step, left:right:step], extent=(left, right, bottom, top))
        axes.add_patch(Rectangle((x, y), width, height, fill=False, color="yellow"))
        for polygon in item["segmentation"] if isinstance(item["segmentation"], list) else ():
            axes.add_patch(Polygon(polygon.reshape(-1, 2), fc=(0, 1, 1, 0.25), ec="cyan"))
        class_name = labels.categories[item["category_id"]][:20]
        name = Path(record["file_name"]).name[-30:]
        title, font = select_font(f"{class_name}: {item['predicted_iou']:.2f}, in {name}")
        axes.set_title(textwrap.fill(title, 32), font=font, fontsize=9, parse_math=False)
        axes.set_axis_off()
    figure.savefig(path, format=image_format)
