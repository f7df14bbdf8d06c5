import json
import shutil
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from PIL import Image

from mp_polarmask.cli import main
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.modeling.ground_truth import GroundTruth

needs_gpu = pytest.mark.gpu
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
ROOT = Path(__file__).parents[1]
MODEL = "MODEL.MP_POLARMASK"
# Stored runs predict without the mask NMS that the shipped configs enable.
MASK_NMS_OVERRIDES = [f"{MODEL}.MASK_NMS_THRESH", 0.68]

# A model that learns the generated shapes from scratch in seconds.
TINY_CONFIG = """
_BASE_: finetune_mobile.yaml
MODEL:
  BACKBONE: {PRETRAINED: "", FREEZE_AT: 0}
  TIMM: {NAME: test_resnet, FREEZE_NORM: False}
  FPN: {OUT_CHANNELS: 32}
  MP_POLARMASK:
    HEAD: {WIDTH: 32, NUM_CONVS: 1, NORM: ""}
    NUM_RAYS: 16
    POSITIVES_PER_IMAGE: 8
    LOSS: {MASK_GRID: 16}
INPUT: {MIN_SIZE_TRAIN: [96], MAX_SIZE_TRAIN: 96, MIN_SIZE_TEST: 96, MAX_SIZE_TEST: 160,
  RANDOM_FLIP: horizontal}
DATALOADER: {NUM_WORKERS: 0}
SOLVER: {IMS_PER_BATCH: 4, MAX_ITER: 4, BASE_LR: 0.004, BACKBONE_LR_FACTOR: 1.0,
  AMP: {ENABLED: False}}
SEED: 1
"""
TINY_MASK_HEAD_CONFIG = (
    TINY_CONFIG.replace("finetune_mobile", "finetune_R_18_semiconv")
    .replace("FREEZE_AT: 0", "FREEZE_AT: 0, NAME: build_timm_fpn_backbone")
    .replace("POSITIVES_PER_IMAGE: 8", "POSITIVES_PER_IMAGE: 16\n    FINE_MAP: {WIDTH: 16}")
)


def make_box_polygon(left, top, right, bottom):
    """Return a rectangle as a COCO polygon, [x0, y0, x1, y1, ...]."""
    return [left, top, right, top, right, bottom, left, bottom]


def build_targets(*segmentations, crowds=(), size=(1000, 1000)):
    """Return the `instances` and `crowds` of a model input of `size` (H, W), all of class 0."""
    annotations = [{"segmentation": s, "category_id": 0} for s in segmentations]
    annotations += [{"segmentation": s, "category_id": 0, "iscrowd": 1} for s in crowds]
    return EdgeAnnotations.from_annotations(annotations).to_model_input(*size)


def build_ground_truth(*segmentations):
    return GroundTruth.from_inputs([build_targets(*segmentations)])


def get_gt_masks(targets):
    """Return the ground-truth masks of a model input, of shape (N, H, W)."""
    return targets["instances"].gt_masks.to_bitmasks().tensor


def run_cli(*arguments):
    """Run `mp-polarmask` in this process, and return its exit status."""
    return main([str(argument) for argument in arguments])


def generate_random_polygon(rng, center, radius, vertex_count=12):
    """Return a simple and usually concave polygon, of shape (vertex_count, 2)."""
    angles = (
        (np.arange(vertex_count) + rng.uniform(0, 0.9, vertex_count)) * 2 * np.pi / vertex_count
    )
    radii = rng.uniform(0.25, 1, vertex_count) * radius
    return (center + radii[:, None] * np.c_[np.cos(angles), np.sin(angles)]).astype(np.float32)


def create_coco_dataset(directory, count=3):
    """Write `count` images of 40 x 30 pixels into `directory`, and return their valid COCO dict."""
    images, annotations = [], []
    for i in range(1, count + 1):
        Image.new("RGB", (40, 30), (20 * i, 0, 0)).save(directory / f"{i}.png")
        images.append({"id": i, "file_name": f"{i}.png", "width": 40, "height": 30})
        annotations.append(
            {
                "id": i,
                "image_id": i,
                "category_id": 1 + i % 2,
                "segmentation": [make_box_polygon(5, 5, 20 + i, 20)],
                "bbox": [5, 5, 15 + i, 15],
                "area": 15 * (15 + i),
                "iscrowd": 0,
            }
        )
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def save_json(path, content):
    path.write_text(json.dumps(content))
    return str(path)


def copy_stored_run(version, name, directory):
    """Copy a run that the release with format `version` wrote into `directory`."""
    return shutil.copytree(ROOT / f"tests/runs/version_{version}" / name, directory / name)


def copy_version_1_run(name, directory):
    return copy_stored_run(1, name, directory)


def assert_expected_instances(predictor, run, expected_name="expected.json"):
    """Compare a predictor that gives RLE masks with what a stored run's release predicted."""
    expected = read_json(run / expected_name)
    actual = predictor(run / "photo.png")["instances"]
    class_names = [predictor.class_names[index] for index in actual.pred_classes]
    assert expected and class_names == [entry["class"] for entry in expected]
    expected_scores = [entry["score"] for entry in expected]
    assert actual.scores.tolist() == pytest.approx(expected_scores, abs=1e-3)
    expected_masks = [entry["mask"] for entry in expected]
    ious = mask_utils.iou(list(actual.pred_rles), expected_masks, [0] * len(expected))
    assert ious.diagonal().min() > 0.99


def read_json(path):
    return json.loads(path.read_text())


def make_box_rle(left, top, right, bottom, size=(30, 40)):
    """Return the RLE of a rectangle in an image of `size` (H, W)."""
    mask = np.zeros(size, np.uint8, order="F")
    mask[top:bottom, left:right] = 1
    return {"size": list(size), "counts": mask_utils.encode(mask)["counts"].decode()}
