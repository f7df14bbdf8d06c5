import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from helpers import make_box_rle

from mp_polarmask.inference.tile_merging import TileDetections, merge_scales, merge_tiles
from mp_polarmask.structures import RleList

IMAGE_SIZE = (100, 200)
SQUARE = (80, 30, 120, 70)


def make_instances(*detections):
    """Each detection is a rectangle's corners, a class index and a score."""
    boxes, classes, scores = zip(*detections)
    return Instances(
        IMAGE_SIZE,
        pred_boxes=Boxes(torch.tensor(boxes)),
        pred_classes=torch.tensor(classes),
        scores=torch.tensor(scores),
        pred_rles=RleList([make_box_rle(*corners, size=IMAGE_SIZE) for corners in boxes]),
        pred_polygons=torch.zeros(len(boxes), 1, 4, 2),
    )


@pytest.mark.parametrize(
    ("left", "right", "expected_classes"),
    [
        ([(SQUARE, 0, 0.6)], [(SQUARE, 1, 0.7)], [1]),
        ([(SQUARE, 0, 0.8), (SQUARE, 1, 0.1)], [(SQUARE, 0, 0.7), (SQUARE, 1, 0.2)], [0, 1]),
        ([(SQUARE, 0, 0.6)], [((90, 40, 110, 60), 1, 0.7)], [1, 0]),
        ([(SQUARE, 0, 0.9)], [((80, 30, 120, 54), 0, 0.8), ((80, 36, 120, 70), 0, 0.7)], [0]),
    ],
    ids=["class_disagreement", "both_classes_in_both", "nested", "second_match"],
)
def test_merge_tiles_returns_no_duplicates(left, right, expected_classes):
    tiles = [
        TileDetections(make_instances(*left), np.array([0.0, 0, 140, 100]), 1),
        TileDetections(make_instances(*right), np.array([60.0, 0, 200, 100]), 1),
    ]
    assert merge_tiles(tiles).pred_classes.tolist() == expected_classes


@pytest.mark.parametrize(("coarse_score", "expected_classes"), [(0.5, [0]), (0.9, [1])])
def test_merge_scales_resolves_class_disagreement(coarse_score, expected_classes):
    fine = make_instances((SQUARE, 0, 0.6))
    coarse = make_instances((SQUARE, 1, coarse_score))
    assert merge_scales(fine, coarse, 30).pred_classes.tolist() == expected_classes
