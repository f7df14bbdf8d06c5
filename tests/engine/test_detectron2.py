"""The model works with Detectron2's tools, and Detectron2's keys are applied or rejected."""

import re
import runpy
import sys

import cv2
import pytest
import safetensors.torch
import timm
import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetCatalog, DatasetMapper
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.modeling import build_model
from detectron2.structures import BoxMode, Instances
from detectron2.utils.events import EventStorage
from detectron2.utils.visualizer import Visualizer
from helpers import MODEL, ROOT, build_targets, make_box_polygon, run_cli
from make_shapes import write_split

from mp_polarmask import Predictor, UserError, fit_config, get_config
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.data import PolarDatasetMapper
from mp_polarmask.engine.training import train
from mp_polarmask.modeling import POLAR_HEAD_REGISTRY, MPHead
from mp_polarmask.modeling.backbone.pretrained import download_state_dict
from mp_polarmask.modeling.ground_truth import GroundTruth

SHORT_RUN = ["INPUT.MIN_SIZE_TRAIN", (96,), "INPUT.MIN_SIZE_TEST", 96, "DATALOADER.NUM_WORKERS", 0]
SHORT_RUN += ["SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 2, "MODEL.DEVICE", "cpu"]
RESNET_18 = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]
RESNET_18 += ["MODEL.BACKBONE.PRETRAINED", "timm/resnet18.tv_in1k"]


@pytest.fixture(scope="module")
def polygon_dataset(tmp_path_factory):
    """Register "polygon_shapes", whose masks Detectron2's mapper accepts, and return its path."""
    directory = tmp_path_factory.mktemp("polygon_shapes")
    write_split(directory, "train", "concave", count=24, size=96, seed=0, polygons=True)
    register_coco_instances(
        "polygon_shapes", {}, str(directory / "train.json"), str(directory / "images")
    )
    return directory


@pytest.fixture
def load_config(polygon_dataset, tmp_path):
    """A function that loads a config for a short run on "polygon_shapes", with overrides."""
    settings = ["DATASETS.TRAIN", ("polygon_shapes",), "DATASETS.TEST", (), "OUTPUT_DIR", tmp_path]
    return lambda name, *overrides: get_config(name, [*settings, *SHORT_RUN, *overrides])


@pytest.mark.parametrize("name", ["polarmask_R_50_FPN_1x", "mp_polarmask_R_50_FPN_1x"])
def test_default_trainer_trains_paper_configs(load_config, tmp_path, name):
    cfg = load_config(name, *RESNET_18, "MODEL.FPN.OUT_CHANNELS", 32, f"{MODEL}.HEAD.WIDTH", 32)
    cfg.freeze()
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load()
    initial_weight = trainer.model.head.regress.weight.clone()
    trainer.train()
    pretrained_weight = download_state_dict("timm/resnet18.tv_in1k")["conv1.weight"]
    trained_weights = read_checkpoint(tmp_path / "model_final.pth")["model"]
    assert torch.equal(trained_weights["backbone.bottom_up.stem.conv1.weight"], pretrained_weight)
    assert not torch.equal(trained_weights["head.regress.weight"], initial_weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            ["MODEL.BACKBONE.PRETRAINED", "timm/resnet18.tv_in1k"],
            "does not match the config's backbone",
        ),
        (["MODEL.WEIGHTS", "never_loaded.pth"], "was not loaded"),
        (["DATASETS.TRAIN_JSON", "labels.json"], "fit_config"),
        ([f"{MODEL}.NUM_CLASSES", 1, "SOLVER.IMS_PER_BATCH", 24], "NUM_CLASSES is 1"),
        (["MODEL.ROI_HEADS.NUM_CLASSES", 3], "MP_POLARMASK.NUM_CLASSES"),
    ],
)
def test_default_trainer_raises_on_settings_that_it_would_ignore(
    load_config, shapes_directory, settings, message
):
    base_settings = ["SOLVER.AMP.ENABLED", False, "SOLVER.WARMUP_ITERS", 0, "TEST.EVAL_PERIOD", 0]
    with pytest.raises(UserError, match=message):
        DefaultTrainer(
            load_config(shapes_directory / "tiny.yaml", *base_settings, *settings)
        ).train()


@pytest.mark.parametrize(
    "settings",
    [
        ["DATALOADER.ASPECT_RATIO_GROUPING", False],
        ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler"],
    ],
)
def test_train_accepts_dataloader_keys(load_config, shapes_directory, tmp_path, settings):
    train(load_config(shapes_directory / "tiny.yaml", *settings))
    assert RunDirectory(tmp_path).read_metrics()[-1]["iteration"] == 1


@pytest.mark.parametrize("mask_format", ["polygon", "bitmask"])
def test_polar_mapper_targets_match_dataset_mapper(load_config, mask_format):
    settings = ["INPUT.RANDOM_FLIP", "none", "INPUT.MASK_FORMAT", mask_format]
    cfg = load_config("polarmask_R_50_FPN_1x", *settings, "INPUT.MIN_SIZE_TRAIN", (192,))
    records = DatasetCatalog.get("polygon_shapes")[:4]
    records[1] = records[1] | {"annotations": []}
    actual, expected = (
        GroundTruth.from_inputs([mapper(cfg, True)(record) for record in records])
        for mapper in (PolarDatasetMapper, DatasetMapper)
    )
    assert torch.equal(actual.classes, expected.classes)
    assert torch.equal(actual.batch_indices, expected.batch_indices)
    assert torch.allclose(actual.boxes, expected.boxes, atol=1)
    assert torch.allclose(actual.centers, expected.centers, atol=0.5)


def test_polar_mapper_output_trains_mask_rcnn(load_config, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from model_configs import MASK_RCNN_OVERRIDES

    settings = ["MODEL.FPN.OUT_CHANNELS", 16, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8]
    cfg = fit_config(
        load_config("finetune_R_18", *MASK_RCNN_OVERRIDES, *settings, "MODEL.RESNETS.NORM", "BN")
    )
    mapper = PolarDatasetMapper(cfg, True)
    batch = [mapper(record) for record in DatasetCatalog.get("polygon_shapes")[:2]]
    with EventStorage():
        assert 0 < build_model(cfg)(batch)["loss_mask"] < 10
    instances = batch[0]["instances"]
    order = torch.arange(len(instances)).flip(0)
    gt_boxes = instances.gt_boxes.tensor[order]
    actual_crops = instances.gt_masks[order].crop_and_resize(gt_boxes, 28)
    expected_crops = instances.gt_masks.to_bitmasks()[order].crop_and_resize(gt_boxes, 28)
    assert (actual_crops == expected_crops).float().mean() > 0.9


def test_edge_masks_work_with_instances_cat_and_visualizer():
    instances = build_targets(
        [make_box_polygon(4, 6, 50, 40)], [make_box_polygon(1, 1, 3, 3)], size=(64, 64)
    )["instances"]
    gt_masks = Instances.cat([instances[1], instances]).gt_masks
    assert [mask.sum() for mask in gt_masks] == [4, 46 * 34, 4]
    image = Visualizer(torch.zeros(64, 64, 3).numpy()).overlay_instances(masks=gt_masks).get_image()
    assert image[20, 20].any() and not image[60, 60].any()


def test_trainer_example_writes_a_run_that_predictor_loads(polygon_dataset, tmp_path, monkeypatch):
    labels = polygon_dataset / "train.json"
    arguments = [labels, labels, polygon_dataset / "images", *SHORT_RUN, "OUTPUT_DIR", tmp_path]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    trainer = runpy.run_path(ROOT / "examples/default_trainer.py", run_name="__main__")["trainer"]
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    assert "segm/AP" in RunDirectory(tmp_path).read_metrics()[-1]
    predictor = Predictor(tmp_path)
    assert predictor.class_names == ["crescent", "horseshoe", "elbow"]
    image = cv2.imread(str(polygon_dataset / "images/train_0001.png"))
    assert predictor(image)["instances"].image_size == (96, 96)


def test_lazy_config_model_matches_yacs_model():
    lazy_model = instantiate(LazyConfig.load(str(ROOT / "examples/lazy_model.py")).model)
    settings = ["MODEL.BACKBONE.NAME", "build_timm_fpn_backbone", "MODEL.DEVICE", "cpu"]
    yacs_model = build_model(get_config("finetune_R_18", settings))
    lazy_model.load_state_dict(yacs_model.state_dict())
    targets = build_targets([make_box_polygon(4, 6, 50, 40)], size=(64, 64))
    batch = [{"image": torch.rand(3, 64, 64) * 255, **targets}]
    losses = []
    for model in (lazy_model, yacs_model):
        torch.manual_seed(0)
        losses.append({name: loss.item() for name, loss in model(batch).items()})
    assert losses[0] == pytest.approx(losses[1])


def test_build_model_uses_registered_head(load_config, shapes_directory):
    @POLAR_HEAD_REGISTRY.register()
    class CustomHead(MPHead):
        pass

    cfg = load_config(shapes_directory / "tiny.yaml", f"{MODEL}.HEAD.NAME", "CustomHead")
    assert type(build_model(cfg).head) is CustomHead


def test_fpn_average_fusion_matches_detectron2(load_config):
    settings = [*RESNET_18, "MODEL.BACKBONE.PRETRAINED", "", "MODEL.FPN.FUSE_TYPE", "avg"]
    cfg = load_config("polarmask_R_50_FPN_1x", *settings)
    backbone = build_model(cfg).backbone
    images = torch.rand(1, 3, 64, 64)
    expected_features = super(type(backbone), backbone).forward(images)
    assert torch.allclose(backbone(images)["p3"], expected_features["p3"])


@pytest.mark.parametrize(
    "key", ["TEST.AUG.ENABLED", "TEST.PRECISE_BN.ENABLED", "MODEL.KEYPOINT_ON"]
)
def test_train_rejects_unsupported_keys(load_config, shapes_directory, key):
    with pytest.raises(UserError, match=re.escape(key)):
        train(load_config(shapes_directory / "tiny.yaml", key, True))


@pytest.mark.usefixtures("without_plots")
def test_train_accepts_frozen_config_with_registered_dataset(
    load_config, shapes_directory, tmp_path, monkeypatch
):
    records = DatasetCatalog.get("polygon_shapes")
    annotations = [annotation for record in records for annotation in record["annotations"]]
    for annotation in annotations:
        annotation.update(bbox=[80, 80, 84, 84], bbox_mode=BoxMode.XYXY_ABS)
    monkeypatch.setitem(DatasetCatalog.data, "polygon_shapes", lambda: records)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    settings = ["INPUT.MIN_SIZE_TRAIN", (), "INPUT.MAX_SIZE_TRAIN", 0, "CUDNN_BENCHMARK", True]
    cfg = load_config(
        shapes_directory / "tiny.yaml", "DATASETS.TEST", ("polygon_shapes",), *settings
    )
    cfg.freeze()
    assert "AP" in train(cfg)["segm"] and torch.backends.cudnn.benchmark
    # This size scales the objects of the 96-pixel images from 4 to 20 pixels.
    assert get_config(tmp_path / "config.yaml").INPUT.MAX_SIZE_TRAIN == 480
    for annotation in annotations:
        annotation["iscrowd"] = 1
    with pytest.raises(UserError, match="no objects"):
        fit_config(cfg)


@pytest.mark.parametrize(
    ("config_name", "timm_name", "timm_key", "model_key"),
    [
        ("finetune_R_18", "resnet18", "layer1.0.conv1.weight", "res2.0.conv1.weight"),
        ("finetune_mobile", "convnext_atto", "stem.0.weight", "body.stem_0.weight"),
    ],
)
@pytest.mark.usefixtures("without_plots")
def test_timm_state_dict_initializes_backbone(
    train_argv, tmp_path, config_name, timm_name, timm_key, model_key
):
    weights = timm.create_model(timm_name).state_dict()
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    settings = ["MODEL.WEIGHTS", tmp_path / "model.safetensors", "MODEL.TIMM.NAME", timm_name]
    settings += [*SHORT_RUN, "SOLVER.MAX_ITER", 1, f"{MODEL}.CANDIDATE_THRESH", 0.5]
    arguments = [*train_argv, "--config-file", config_name]
    assert run_cli(*arguments, *settings, "OUTPUT_DIR", tmp_path / "run") == 0
    trained_weights = read_checkpoint(tmp_path / "run/model_final.pth")["model"]
    assert torch.equal(trained_weights[f"backbone.bottom_up.{model_key}"], weights[timm_key])
