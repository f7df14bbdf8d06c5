"""Runs an exported model with only ONNX Runtime, NumPy and OpenCV.

Usage: python run_onnx.py model.onnx photo.jpg picture.png
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


def fill(parts: np.ndarray, height: int, width: int) -> np.ndarray:
    """The pixels whose centre some part winds around. OpenCV would paint the outline too."""
    mask = np.zeros((height, width), bool)
    for x0, y0, x1, y1 in np.dstack([parts, np.roll(parts, -1, 1)]).transpose(0, 2, 1) - 0.5:
        rows = np.arange(max(int(y0.min()), 0), min(int(y0.max()) + 1, height))
        row, edge = np.nonzero((y0 <= rows[:, None]) != (y1 <= rows[:, None]))
        x = x0[edge] + (rows[row] - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
        turns = np.zeros((len(rows), width + 1), np.int8)
        np.add.at(
            turns, (row, np.ceil(x).clip(0, width).astype(int)), np.where(y1 > y0, 1, -1)[edge]
        )
        mask[rows] |= turns.cumsum(1, np.int8)[:, :-1] != 0
    return mask


def carve(mask: np.ndarray, logits: np.ndarray, window: np.ndarray, cell_size: np.ndarray) -> None:
    """Clears the pixels where a carving model's logits, interpolated, are not positive."""
    first, left, top, columns, rows = window
    to_cells = np.c_[np.diag(1 / cell_size), 0.5 / cell_size - 0.5 - (left, top)]
    cells = logits[first : first + rows * columns].reshape(rows, columns)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    mask &= cv2.warpAffine(cells, to_cells, mask.shape[::-1], None, flags, cv2.BORDER_REPLICATE) > 0


model_path, photo_path, picture_path = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path)
metadata = session.get_modelmeta().custom_metadata_map
class_names, pixel_range = (
    json.loads(metadata.get(key, "[]")) for key in ("class_names", "pixel_range")
)
bgr = cv2.imread(photo_path, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
if bgr is None:
    sys.exit(f"Cannot read {photo_path}")
if bgr.dtype != np.uint8:  # The model takes bytes.
    low, median, high = np.percentile(bgr, [1, 50, 99])  # as in docs/files.md, for a dense field
    levels = pixel_range or (low, high + 0.5 * (high - median))
    bgr = np.interp(bgr, levels, (0, 255)).round().astype(np.uint8)
rgb = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)

names = [output.name for output in session.get_outputs()]
found = dict(zip(names, session.run(None, {"image": rgb})))
for index, (score, class_index) in enumerate(zip(found["scores"], found["classes"])):
    print(f"{class_names[class_index]} {score:.2f} at {found['boxes'][index].round().tolist()}")
    mask = fill(found["polygons"][index], *bgr.shape[:2])
    if "logits" in found:
        carve(mask, found["logits"], found["windows"][index], found["cell_size"])
    bgr[mask] = bgr[mask] // 2 + (127, 96, 0)
cv2.imwrite(picture_path, bgr)
