import cv2
import numpy as np
import pycocotools.mask as mask_utils
import pytest
import torch
from detectron2.engine import DefaultPredictor
from helpers import (
    DEVICES,
    MASK_NMS_OVERRIDES,
    MODEL,
    ROOT,
    generate_random_polygon,
    make_box_polygon,
)

from mp_polarmask import Predictor, get_config
from mp_polarmask.checkpoint.model_loading import BUNDLED_MODEL_DIRECTORY, load_model_artifact
from mp_polarmask.config import list_builtin_configs
from mp_polarmask.modeling.polygon_nms import PolygonNms
from mp_polarmask.ops import rasterize_polygons, sample_polygons

STORED_RUN = ROOT / "tests/runs/version_2/plain"
SQUARE = make_box_polygon(10, 10, 50, 50)


def compute_keep_flags(
    polygons, classes, score_threshold=0.3, device="cpu", scores=None, image_size=1000
):
    """Apply the NMS to one image's flat polygons. By default the scores descend."""
    polygons = torch.as_tensor(polygons).float().view(1, len(classes), 1, -1, 2)
    scores = torch.linspace(0.9, 0.5, len(classes)) if scores is None else scores
    inputs = polygons, scores[None], torch.as_tensor(classes)[None], torch.full((1, 2), image_size)
    inputs = [tensor.to(device) for tensor in inputs]
    return (PolygonNms(0.7).suppress_scores(*inputs, score_threshold)[0] > 0).tolist()


def make_bar(shift):
    """Return a diagonal bar, 6 pixels wide along x."""
    return [shift, 0, shift + 6, 0, shift + 206, 200, shift + 200, 200]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("polygons", "classes", "expected"),
    [
        ([SQUARE, make_box_polygon(10, 10, 50, 41)], [0, 0], [True, False]),
        ([SQUARE, make_box_polygon(10, 10, 50, 35)], [0, 0], [True, True]),
        ([SQUARE, make_box_polygon(10, 10, 50, 48)], [0, 1], [True, True]),
        ([make_bar(0), make_bar(0.5), make_bar(3)], [0, 0, 0], [True, False, True]),
        (
            [make_box_polygon(-90, 10, 30, 50), make_box_polygon(0, 10, 30, 50)],
            [0, 0],
            [True, False],
        ),
        ([SQUARE] * 9, [0] * 9, [True] + [False] * 8),
        ([SQUARE], [0], [True]),
    ],
    ids=["duplicate", "overlap", "two_classes", "thin", "clipped", "many", "single"],
)
def test_polygon_nms_keeps_expected_masks(polygons, classes, expected, device):
    assert compute_keep_flags(polygons, classes, device=device) == expected


@pytest.mark.parametrize("last_class", range(6))
def test_other_classes_do_not_displace_same_class_pair(last_class):
    keep = compute_keep_flags(
        [SQUARE] * 6 + [make_box_polygon(10, 10, 50, 40)], [*range(6), last_class]
    )
    assert keep == [True] * 6 + [False]


def test_equal_scores_keep_one_mask():
    assert sum(compute_keep_flags([SQUARE] * 3, [0] * 3, scores=torch.full((3,), 0.5))) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_images_of_one_batch_do_not_interact(device):
    polygons = torch.tensor(SQUARE, device=device).float().view(4, 2).expand(3, 2, 1, 4, 2)
    scores = torch.tensor([[0.5, 0.9], [0.6, 0.0], [0.8, 0.7]], device=device)
    sizes = torch.full((3, 2), 100, device=device)
    actual = PolygonNms(0.7).suppress_scores(polygons, scores, (0 * scores).long(), sizes, 0.3)
    assert (actual > 0).tolist() == [[False, True], [True, False], [True, False]]


def test_polygon_nms_removes_duplicates_among_100_000_detections():
    corners = torch.cartesian_prod(torch.arange(250.0), torch.arange(200.0))[:, None] * 12
    squares = corners + torch.tensor(make_box_polygon(0, 0, 10, 10)).view(4, 2)
    polygons = torch.cat([squares, squares + 0.5])
    keep = compute_keep_flags(polygons, torch.zeros(100_000, dtype=torch.long), image_size=3000)
    assert keep == [True] * 50_000 + [False] * 50_000


@pytest.mark.parametrize("is_exporting", [False, True])
def test_sample_polygons_matches_rasterization(monkeypatch, is_exporting):
    rng = np.random.default_rng(0)
    parts = [generate_random_polygon(rng, rng.uniform(5, 40, 2), 20) for _ in range(12)]
    polygons = torch.from_numpy(np.array(parts)).unflatten(0, (4, 3))
    expected = rasterize_polygons(polygons, 40, 50)[:, 3:, 7:]
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: is_exporting)
    actual = sample_polygons(polygons, torch.tensor([[7.0, 3, 50, 40]] * 4), 37, 43)
    assert expected.any() and torch.equal(actual, expected)


def compute_max_iou(instances):
    """Return the largest mask IoU of two instances of one class."""
    is_same_class = (instances.pred_classes[:, None] == instances.pred_classes).numpy()
    masks = mask_utils.encode(np.asfortranarray(instances.pred_masks.permute(1, 2, 0).byte()))
    return np.tril(mask_utils.iou(masks, masks, [0] * len(masks)) * is_same_class, -1).max()


@pytest.mark.parametrize("predictor_class", [Predictor, DefaultPredictor])
def test_predictor_returns_each_object_once(predictor_class):
    def predict_instances(overrides):
        cfg = load_model_artifact(STORED_RUN, 0.4, [*overrides, "MODEL.DEVICE", "cpu"]).cfg
        return predictor_class(cfg)(cv2.imread(str(STORED_RUN / "photo.png")))["instances"]

    unfiltered = predict_instances([])
    actual = predict_instances(MASK_NMS_OVERRIDES)
    assert compute_max_iou(actual) < 0.7 < compute_max_iou(unfiltered)
    assert torch.equal(actual.pred_masks[0], unfiltered.pred_masks[0])
    assert actual.pred_masks.any(0).sum() > 0.8 * unfiltered.pred_masks.any(0).sum()


@pytest.mark.parametrize("name", [BUNDLED_MODEL_DIRECTORY / "config.yaml", *list_builtin_configs()])
def test_shipped_configs_enable_mask_nms(name):
    model_cfg = get_config(name).MODEL.MP_POLARMASK
    actual = [model_cfg[key.removeprefix(f"{MODEL}.")] for key in MASK_NMS_OVERRIDES[::2]]
    assert actual == MASK_NMS_OVERRIDES[1::2]
