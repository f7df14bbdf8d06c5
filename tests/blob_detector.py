"""A mock of the network, whose detections are known exactly."""

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import torch
from detectron2.structures import Boxes, Instances

from mp_polarmask import get_config
from mp_polarmask.config.auto_values import set_fallback_values
from mp_polarmask.inference.tiling import Tiler
from mp_polarmask.inference.training_scale import TrainingScale
from mp_polarmask.modeling.postprocessing import Placement
from mp_polarmask.structures import RleList
from mp_polarmask.structures.mask_crop import MaskCrop

MIN_BLOB_SIZE = 8  # the longest edge of a blob's box, in the network's pixels


def build_blob_tiler(object_sizes=(30, 60)):
    """Return the tiler of a model that was trained on images of 256 x 256 pixels."""
    settings = {
        "INPUT.MIN_SIZE_TEST": 256,
        "INPUT.MAX_SIZE_TEST": 256,
        "INPUT.TRAINED_SIDES": [256, 256],
        "INPUT.TRAINED_ZOOM": 1.0,
        "INPUT.TRAINED_OBJECT_SIDES": list(object_sizes),
        "INPUT.TRAINED_OBJECT_COUNT": 5,
    }
    cfg = get_config("finetune_mobile", [item for pair in settings.items() for item in pair])
    set_fallback_values(cfg)
    return Tiler(TrainingScale.from_config(cfg), detect_blobs, torch.device("cpu"))


def detect_blobs(batch, *_):
    """Segment the white connected components of each tile, as `InferenceBackend.predict` would."""
    return [{"instances": segment_tile(tile["image"], tile["placement"])} for tile in batch]


def segment_tile(image, placement: Placement):
    pixel_size = placement.size[1] / placement.resized_size[1]
    _, labels, stats, _ = cv2.connectedComponentsWithStats((image[0] > 127).byte().numpy())
    rles = []
    for label, (left, top, width, height, _) in enumerate(stats[1:], 1):
        if max(width, height) < MIN_BLOB_SIZE:
            continue
        mask = (labels[top : top + height, left : left + width] == label).astype(np.uint8)
        mask = cv2.resize(mask, None, None, pixel_size, pixel_size, cv2.INTER_NEAREST)
        image_left = round((left + placement.left) * pixel_size)
        image_top = round((top + placement.top) * pixel_size)
        crop = MaskCrop(image_left, image_top, mask > 0).clip_to_box([0, 0, *placement.size[::-1]])
        rles.append(crop.to_rle(*placement.size))
    boxes = torch.tensor(np.reshape([mask_utils.toBbox(rle) for rle in rles], (-1, 4)))  # XYWH
    return Instances(
        placement.size,
        pred_rles=RleList(rles),
        pred_boxes=Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)),
        scores=torch.full([len(rles)], 0.9),
        pred_classes=torch.zeros(len(rles), dtype=torch.long),
        pred_polygons=torch.zeros(len(rles), 1, 4, 2),
    )
