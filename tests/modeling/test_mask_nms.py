import numpy as np
import pycocotools.mask as mask_utils
import pytest
import torch
from helpers import ROOT
from make_shapes import write_split

from mp_polarmask import Predictor
from mp_polarmask.modeling.mask_nms import apply_mask_nms
from mp_polarmask.modeling.packed_rois import RoILocations


@pytest.mark.parametrize(
    ("intervals", "classes", "expected"),
    [
        ([(0, 10), (2, 12)], [0, 0], [True, False]),
        ([(0, 10), (4, 14)], [0, 0], [True, True]),
        ([(0, 10), (0, 10)], [0, 1], [True, True]),
        ([(0, 10), (10, 20), (5, 15)], [0, 0, 0], [True, True, False]),
        ([(0, 10), (2, 12), (5, 14)], [0, 0, 0], [True, False, True]),
        ([(0, 10), (15, 15)], [0, 0], [True, False]),
    ],
    ids=["duplicate", "below_limit", "other_class", "joint_cover", "chain", "empty"],
)
def test_apply_mask_nms(intervals, classes, expected):
    """Each mask is an interval of one row of 20 locations. Scores descend."""
    instance_indices, columns = torch.ones(len(intervals), 20).nonzero().unbind(1)
    starts, ends = torch.tensor(intervals)[instance_indices].unbind(1)
    coordinates = torch.stack([columns, torch.zeros_like(columns)], 1)
    locations = RoILocations(torch.arange(len(columns)), columns, instance_indices, coordinates)
    is_in_mask = (starts <= columns) & (columns < ends)
    scores = torch.linspace(0.9, 0.5, len(intervals))
    keep = apply_mask_nms(locations, is_in_mask, scores, torch.tensor(classes), 20, 0.7)
    assert keep.tolist() == expected


def test_final_mask_head_masks_have_no_duplicates(tmp_path):
    """In the last image, two masks differ at stride 8 but overlap by 91% at full resolution."""
    write_split(tmp_path, "val", "gaps", count=6, size=96, seed=1)
    run = ROOT / "tests/runs/version_2/carving"
    predictor = Predictor(run, threshold=0.4, masks="rle", device="cpu", precision="float32")
    for output in predictor(sorted(tmp_path.glob("images/*.png"))):
        masks, classes = list(output["instances"].pred_rles), output["instances"].pred_classes
        covered_fractions = mask_utils.iou(masks, masks, [1] * len(masks))
        is_same_class = (classes[:, None] == classes).numpy()
        assert np.tril(covered_fractions * is_same_class, -1).max() < 0.7
