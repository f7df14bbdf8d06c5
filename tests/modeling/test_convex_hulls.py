"""Models with ASSEMBLY "envelope", which predict masks within convex hulls."""

import cv2
import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from helpers import (
    DEVICES,
    MODEL,
    build_ground_truth,
    build_targets,
    create_coco_dataset,
    make_box_polygon,
    read_json,
    run_cli,
    save_json,
)
from make_shapes import write_split
from PIL import Image
from shapely import MultiPoint, Point

from mp_polarmask import Predictor, UserError, fit_config, get_config, outlines
from mp_polarmask.inference.tiling import ScaledImage
from mp_polarmask.modeling.polar_contours import compute_hull_depth
from mp_polarmask.ops import get_ray_directions


def test_hull_depth_matches_distance_to_convex_hull():
    rng = np.random.default_rng(0)
    vertices = rng.uniform(10, 90, (7, 2))
    points = rng.uniform(0, 100, (300, 2))
    center = torch.tensor(vertices[:1]).float()
    rays = (
        build_ground_truth([vertices.ravel().tolist()]).compute_support_values(360)
        - center @ get_ray_directions(360).T
    )
    depth = compute_hull_depth(center, rays, torch.tensor(points).float()[None])[0]
    hull = MultiPoint(vertices).convex_hull
    expected = [
        hull.exterior.distance(point) * (1 if hull.contains(point) else -1)
        for point in map(Point, points)
    ]
    assert depth.tolist() == pytest.approx(expected, abs=0.4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("segmentations", [[], [[make_box_polygon(5, 5, 60, 9)]]])
def test_every_parameter_has_gradient_with_or_without_instances(
    worms_directory, device, segmentations
):
    model = build_model(get_config(worms_directory / "tiny.yaml", ["MODEL.DEVICE", device]))
    inputs = {"image": torch.randint(256, (3, 64, 64))} | build_targets(
        *segmentations, size=(64, 64)
    )
    loss = sum(model([inputs, inputs]).values())
    loss.backward()
    unused_names = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.grad is None
    ]
    assert loss.isfinite()
    assert not unused_names


def test_trained_model_separates_crossing_instances(worms_directory):
    run_directory = worms_directory / "run"
    assert read_json(run_directory / "report/report.json")["summary"]["AP50"] > 20
    image = cv2.imread(str(worms_directory / "images/val_0001.png"))
    predictor = Predictor(run_directory, masks="polygon", device="cpu", threshold=0.2)
    instances = predictor(image)["instances"]
    overrides = ["MODEL.WEIGHTS", run_directory / "model_final.pth", "MODEL.DEVICE", "cpu"]
    cfg = get_config(run_directory / "config.yaml", overrides)
    masks = (
        DefaultPredictor(cfg)(image)["instances"].pred_masks[: len(instances)].flatten(1).float()
    )
    polygon_areas = [
        sum(cv2.contourArea(ring.astype(np.float32), True) for ring in rings)
        for rings in outlines(instances)
    ]
    assert len(instances) > 1
    assert polygon_areas == pytest.approx(masks.sum(1).tolist(), rel=0.1, abs=3)
    intersections_with_higher_scores = (masks @ masks.T).tril(-1)
    assert (intersections_with_higher_scores.amax(1) < 0.7 * masks.sum(1)).all()


def test_batched_masks_match_single_image_masks(worms_directory):
    predictor = Predictor(worms_directory / "run")
    images = [cv2.imread(str(path)) for path in sorted(worms_directory.glob("images/val_*"))]
    items = [predictor._build_input(ScaledImage(image, True)) for image in images]
    with torch.no_grad():
        outputs = predictor.network.predict(items, predictor._limits, "bitmask")
    for actual, expected in zip(outputs, predictor(images)):
        assert (actual["instances"].pred_masks != expected["instances"].pred_masks).sum() < 10


@pytest.mark.parametrize(
    ("kind", "config_name", "overrides", "expects_mask_head"),
    [
        ("worms", "finetune", [], True),
        ("gaps", "finetune", [], True),
        ("concave", "finetune", [], False),
        ("concave", "finetune", [f"{MODEL}.CARVING.ENABLED", True], True),
        ("worms", "finetune", [f"{MODEL}.CARVING.ENABLED", False], False),
        ("worms", "finetune_R_18", [], False),
    ],
)
def test_fit_config_selects_mask_head_by_shapes_unless_user_set(
    tmp_path, caplog, kind, config_name, overrides, expects_mask_head
):
    write_split(tmp_path, "train", kind, count=12, size=160, seed=0)
    data = ["DATASETS.TRAIN_JSON", tmp_path / "train.json", "MODEL.BACKBONE.PRETRAINED", ""]
    caplog.set_level("INFO", "mp_polarmask")
    model_cfg = fit_config(get_config(config_name, [*data, *overrides])).MODEL.MP_POLARMASK
    assert expects_mask_head == model_cfg.CARVING.ENABLED
    assert expects_mask_head == (model_cfg.ASSEMBLY == "envelope")
    assert ("Polar contours fit these shapes poorly" in caplog.text) == (
        kind != "concave" and not overrides
    )


def test_fit_config_increases_input_size_for_thin_instances(tmp_path):
    content = create_coco_dataset(tmp_path)
    for image, annotation in zip(content["images"], content["annotations"]):
        Image.new("RGB", (900, 600)).save(tmp_path / image["file_name"])
        image |= {"width": 900, "height": 600}
        annotation["segmentation"] = [[50, 50, 58, 50, 558, 550, 550, 550]]  # 5.7 pixels thick
    data = ["DATASETS.TRAIN_JSON", save_json(tmp_path / "bars.json", content)]
    contour_size, mask_head_size = (
        fit_config(get_config(name, data)).INPUT.MAX_SIZE_TRAIN
        for name in ("finetune_R_18", "finetune_R_18_semiconv")
    )
    assert contour_size == 512
    assert mask_head_size == pytest.approx(900 * 5 / 5.7, rel=0.15)


def test_inspect_command_names_mask_head_config(worms_directory, capsys):
    assert run_cli("inspect", worms_directory / "train.json") == 0
    assert "embedding mask head, with finetune_R_18_semiconv" in capsys.readouterr().out


def test_envelope_assembly_without_mask_head_raises():
    cfg = get_config("finetune_R_18", [f"{MODEL}.ASSEMBLY", "envelope", "MODEL.WEIGHTS", "x"])
    with pytest.raises(UserError, match="needs CARVING"):
        build_model(cfg)
