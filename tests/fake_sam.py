"""A stand-in for SAM whose masks are known exactly, and a data set of boxes for it."""

import cv2
import numpy as np
import pycocotools.mask as mask_utils
from helpers import save_json
from PIL import Image


class FakeSam:
    """Segments the pixels whose red value is over 127. The green value is the predicted IoU."""

    input_size = 256
    keeps_aspect_ratio = False
    is_on_gpu = False
    device = "cpu"
    image_batch_size = 1
    prompt_batch_size = 4

    def __init__(self):
        self.encoded_count = 0
        self.max_encoded_count = np.inf  # One more input raises `KeyboardInterrupt`.

    def predict_logits(self, pixels, boxes, batch_indices):
        if self.encoded_count >= self.max_encoded_count:
            raise KeyboardInterrupt
        self.encoded_count += len(pixels)
        for box, index in zip(boxes, batch_indices):
            x, y = ((box[:2] + box[2:]) / 2).astype(int)
            red = pixels[index, ..., 0].astype(np.float32)
            logits = cv2.resize(red - 127.5, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
            yield logits, pixels[index, y, x, 1] / 255


def draw_ellipses(width, height, boxes, predicted_ious=()):
    """Return an RGB image with an ellipse in each XYWH box, and the ellipses' masks."""
    pixels = np.zeros((height, width, 3), np.uint8)
    rows, columns = np.ogrid[0.5:height, 0.5:width]
    masks = []
    for (x, y, box_width, box_height), iou in zip(boxes, [*predicted_ious, *[1] * len(boxes)]):
        distances = ((columns - x) / box_width - 0.5) ** 2 + ((rows - y) / box_height - 0.5) ** 2
        masks.append(distances < 0.25)
        pixels[masks[-1]] = 255, round(255 * iou), 0
    return pixels, masks


def compute_polygon_iou(polygons, mask):
    polygons = [list(polygon) for polygon in polygons]
    actual = mask_utils.decode(mask_utils.merge(mask_utils.frPyObjects(polygons, *mask.shape))) > 0
    return (actual & mask).sum() / (actual | mask).sum()


def write_box_dataset(directory, name="boxes", count=3, first_index=0):
    """Write a COCO file whose images each have a box of predicted IoU 1, and one of 0.2.

    Returns:
        Its path, its content, and the true mask of each annotation.
    """
    (directory / "images").mkdir(parents=True, exist_ok=True)
    content = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "cell"}]}
    masks = []
    for index in range(first_index, first_index + count):
        boxes = [[4 + index, 6, 36, 50], [56, 20 + index, 30, 24]]
        pixels, image_masks = draw_ellipses(96, 64, boxes, [1, 0.2])
        Image.fromarray(pixels).save(directory / f"images/{index}.png")
        content["images"].append({"id": 10 + index, "file_name": f"images/{index}.png"})
        content["annotations"] += [
            {"id": 100 + 2 * index + offset, "image_id": 10 + index, "category_id": 7, "bbox": box}
            for offset, box in enumerate(boxes)
        ]
        masks += image_masks
    save_json(directory / f"{name}.json", content)
    return directory / f"{name}.json", content, masks
