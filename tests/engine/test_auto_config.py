"""`fit_config` resolves automatic values from the data, the weights and the machine."""

import logging
import os
import pickle
import runpy

import numpy as np
import pytest
import timm
import torch
from detectron2.data import DatasetCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.modeling import build_model
from detectron2.structures import Boxes, BoxMode, Instances
from detectron2.utils import comm
from helpers import ROOT, create_coco_dataset, make_box_polygon, run_cli, save_json
from PIL import Image, ImageDraw

from mp_polarmask import UserError, fit_config, get_config
from mp_polarmask.config import AUTO
from mp_polarmask.config.auto_values import (
    AUTO_TYPES,
    COARSE_LEVELS,
    DETECTIONS_PER_IMAGE,
    FLIP,
    SCORE_THRESH_PREDICT,
    get_config_value,
)
from mp_polarmask.data import PolarDatasetMapper
from mp_polarmask.engine.auto_config import resolve_config
from mp_polarmask.engine.initial_weights import adapt_to_initial_weights
from mp_polarmask.logger import log_to_file
from mp_polarmask.modeling import meta_arch
from mp_polarmask.solver.build import compute_base_learning_rate


@pytest.fixture
def box_labels(tmp_path):
    return save_json(tmp_path / "boxes.json", create_coco_dataset(tmp_path))


def test_fit_config_resolves_auto_and_its_aliases_alike(box_labels):
    data = ["DATASETS.TRAIN_JSON", box_labels]
    cfg = fit_config(get_config("finetune", [*data, FLIP, AUTO]))
    unresolved_keys = {key for key in AUTO_TYPES if get_config_value(cfg, key) == AUTO}
    assert unresolved_keys == {
        SCORE_THRESH_PREDICT,
        COARSE_LEVELS,
    }  # Validation and the model resolve these.
    aliases = ["SOLVER.MAX_ITER", 0, "INPUT.MIN_SIZE_TRAIN", (), "INPUT.MAX_SIZE_TRAIN", 0]
    aliases += [DETECTIONS_PER_IMAGE, -1, "INPUT.CROP_ZOOM", -1, "MODEL.BACKBONE.NAME", ""]
    aliases += ["SOLVER.BASE_LR", -1, "INPUT.MIN_SIZE_TEST", -1, "INPUT.QUARTER_TURNS", -1]
    assert fit_config(get_config("finetune", [*data, *aliases])) == cfg


@pytest.mark.parametrize(
    ("backbone", "expected_rates"),
    [("build_polar_resnet_fpn_backbone", (0.002, 0.1)), ("build_vit_fpn_backbone", (0.004, 0.03))],
)
def test_named_backbone_gets_its_learning_rates(box_labels, backbone, expected_rates):
    settings = ["DATASETS.TRAIN_JSON", box_labels, "MODEL.BACKBONE.NAME", backbone]
    cfg = fit_config(get_config("finetune", settings))
    assert expected_rates == (cfg.SOLVER.BASE_LR, cfg.SOLVER.BACKBONE_LR_FACTOR)
    assert backbone == cfg.MODEL.BACKBONE.NAME


@pytest.mark.parametrize(
    ("image_count", "image_size", "object_size", "batch_size", "expected_values", "expected_lr"),
    [
        (200, 3000, 600, 8, (512, 512, 1000), 2e-3),
        (20, 100, 30, 2, (256, 256, 500), 1e-3),
        (4000, 320, 90, 32, (320, 320, 5000), 4e-3),
    ],
)
def test_resolve_config_derives_input_size_and_schedule_from_data(
    shapes_directory, image_count, image_size, object_size, batch_size, expected_values, expected_lr
):
    cfg = get_config("finetune_R_18", ["SOLVER.IMS_PER_BATCH", batch_size])
    annotation = {
        "bbox": [0, 0, object_size, object_size],
        "bbox_mode": BoxMode.XYWH_ABS,
        "category_id": 0,
        "segmentation": [],
    }
    record = {
        "file_name": shapes_directory / "images/val_0001.png",
        "width": image_size,
        "height": image_size // 2,
        "annotations": [annotation],
    }
    for _ in range(2):  # A stored config is resolved again when its run is resumed.
        resolve_config(cfg, [record] * image_count)
        actual_values = (cfg.INPUT.MAX_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TEST, cfg.SOLVER.MAX_ITER)
        assert actual_values == expected_values
        assert compute_base_learning_rate(cfg) == pytest.approx(expected_lr)


def test_build_model_rejects_unresolved_architecture():
    with pytest.raises(UserError, match=r"ASSEMBLY.*fit_config"):
        build_model(get_config("finetune", ["MODEL.BACKBONE.NAME", "build_timm_fpn_backbone"]))


def test_user_set_pixel_statistics_are_kept():
    timm_model = ["MODEL.BACKBONE.PRETRAINED", "timm/inception_v3.tf_in1k"]
    default_mean = get_config("finetune_mobile").MODEL.PIXEL_MEAN
    cfg = get_config("finetune_mobile", [*timm_model, "MODEL.PIXEL_MEAN", default_mean])
    adapt_to_initial_weights(cfg, None)
    assert (default_mean, [127.5] * 3) == (cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD)


def test_hub_failure_is_an_error_and_keeps_the_architecture(
    shapes_directory, tmp_path, monkeypatch, capsys
):
    create_model = timm.create_model

    def create_model_offline(name, pretrained=False, **arguments):
        if pretrained:
            raise OSError("no connection")
        return create_model("test_vit", **arguments)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    assert run_cli("train", "--data", shapes_directory / "val.json", "OUTPUT_DIR", tmp_path) == 1
    output = capsys.readouterr().err
    for text in ("config finetune_dino", "no connection", "HF_HOME", "--config-file finetune_R_18"):
        assert text in output


def test_every_rank_gets_the_main_process_config(box_labels, monkeypatch):
    cfg = get_config("finetune_R_18", ["DATASETS.TRAIN_JSON", box_labels, "MODEL.DEVICE", "cpu"])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    main_cfg = fit_config(cfg)
    assert 4 // max(torch.cuda.device_count(), 1) == main_cfg.DATALOADER.NUM_WORKERS
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1))
    assert fit_config(cfg).DATALOADER.NUM_WORKERS == 0
    message = pickle.dumps(main_cfg)
    monkeypatch.setattr(comm, "all_gather", lambda value: [pickle.loads(message), value])
    assert fit_config(cfg).dump() == main_cfg.dump()


@pytest.mark.parametrize("image_size", [48, 600])  # full images, and crops
def test_default_augmentation_keeps_left_arrows_pointing_left(tmp_path, caplog, image_size):
    center = image_size // 2
    arrow = [center - 8, center, center + 8, center - 8, center + 8, center + 8]
    image = Image.new("RGB", (image_size, image_size))
    ImageDraw.Draw(image).polygon(arrow, "white")
    image.save(tmp_path / "arrow.png")
    labels = {
        "images": [{"id": 1, "file_name": "arrow.png"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [arrow]}],
        "categories": [{"id": 1, "name": "left arrow"}],
    }
    settings = ["DATASETS.TRAIN_JSON", save_json(tmp_path / "arrows.json", labels)]
    # Mosaics and pasted copies cut arrows, whose direction then cannot be measured.
    settings += ["INPUT.MOSAIC", 0, "INPUT.COPY_PASTE", 0]
    caplog.set_level("INFO", "mp_polarmask")
    cfg = fit_config(get_config("finetune_R_18", settings))
    assert bool(cfg.INPUT.CROP_ZOOM) == (image_size == 600)
    assert caplog.text.count("add INPUT.RANDOM_FLIP horizontal and INPUT.QUARTER_TURNS 1") == 1

    np.random.seed(0)
    mapper = PolarDatasetMapper(cfg, True)
    record = DatasetCatalog.get(cfg.DATASETS.TRAIN[0])[0]
    offsets = []
    for mask in (mask for _ in range(60) for mask in mapper(record)["instances"].gt_masks):
        rows, columns = np.nonzero(np.asarray(mask))
        if len(rows) > 50 and abs(np.ptp(rows) - np.ptp(columns)) <= 3:  # not cut by a crop
            offsets.append((columns.mean() - columns.min()) / np.ptp(columns))
    # The centroid of a left-pointing triangle is at 2/3 of its width.
    assert len(offsets) >= 8 and min(offsets) > 0.55


def test_trainer_example_scores_more_than_100_objects(box_labels, tmp_path):
    corners = [(3 * column, 3 * row) for column in range(13) for row in range(10)]
    labels = create_coco_dataset(tmp_path, 1)
    annotation = {"image_id": 1, "category_id": 1, "area": 4, "iscrowd": 0}
    labels["annotations"] = [
        annotation
        | {
            "id": index,
            "bbox": [x, y, 2, 2],
            "segmentation": [make_box_polygon(x, y, x + 2, y + 2)],
        }
        for index, (x, y) in enumerate(corners, 1)
    ]
    register_coco_instances("sparse", {}, box_labels, str(tmp_path))
    register_coco_instances("dense", {}, save_json(tmp_path / "dense.json", labels), str(tmp_path))
    data = ["DATASETS.TRAIN", ("sparse",), "DATASETS.TEST", ("dense",), "OUTPUT_DIR", tmp_path]
    cfg = fit_config(get_config("finetune_R_18", data))
    instances = Instances(
        (30, 40),
        pred_boxes=Boxes(torch.tensor([[x, y, x + 2, y + 2] for x, y in corners])),
        scores=torch.ones(len(corners)),
        pred_classes=torch.zeros(len(corners), dtype=torch.long),
    )
    trainer_class = runpy.run_path(ROOT / "examples/default_trainer.py")["Trainer"]
    evaluator = trainer_class.build_evaluator(cfg, cfg.DATASETS.TEST[0])
    evaluator.reset()
    evaluator.process([{"image_id": 1}], [{"instances": instances}])
    assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("in_features", "expected"), [(["res4"], 0), (["p3", "p5"], 0), (["p3", "p6", "p7"], 2)]
)
def test_count_coarse_levels_counts_only_pyramid_levels_above_p5(in_features, expected):
    assert meta_arch._count_coarse_levels(in_features) == expected


def test_log_to_file_keeps_raise_exceptions_enabled(tmp_path):
    with log_to_file(tmp_path / "log.txt"):
        assert logging.raiseExceptions
