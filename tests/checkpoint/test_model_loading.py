"""Loading rejects mismatched weights and invalid configs, and executes no code from a file."""

import pickle

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from helpers import MODEL

from mp_polarmask import Predictor, UserError, get_config
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.engine.initial_weights import adapt_to_initial_weights, load_initial_weights


class CreateFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("predictor", [DefaultPredictor, Predictor])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.WEIGHTS", "", "MODEL.WEIGHTS"),
        (f"{MODEL}.NUM_CLASSES", 5, "head.classify"),
        (f"{MODEL}.REFINER.STEPS", [0.2], "refiner.rounds"),
        (f"{MODEL}.CARVING.ENABLED", True, "mask_head"),
    ],
)
def test_predictor_rejects_missing_or_mismatched_weights(
    trained_run, predictor, key, value, message
):
    cfg = get_config(
        trained_run / "config.yaml", ["MODEL.WEIGHTS", trained_run / "model_final.pth", key, value]
    )
    with pytest.raises(UserError, match=message):
        predictor(cfg)(np.zeros((9, 9, 3), np.uint8))


def test_predictor_rejects_weights_with_other_class_names(trained_run):
    names = [f"{MODEL}.CLASS_NAMES", ["elbow", "horseshoe", "crescent"]]
    with pytest.raises(UserError, match="knows the classes"):
        Predictor(
            get_config(
                trained_run / "config.yaml",
                ["MODEL.WEIGHTS", trained_run / "model_final.pth", *names],
            )
        )


@pytest.mark.parametrize("name", ["weights.pth", "weights.pkl"])
def test_read_checkpoint_executes_no_pickled_code(tmp_path, name):
    save = torch.save if name.endswith(".pth") else pickle.dump
    with (tmp_path / name).open("wb") as file:
        save({"model": CreateFileOnUnpickle(tmp_path / "executed")}, file)
    with pytest.raises(UserError, match="no plain checkpoint"):
        read_checkpoint(tmp_path / name)
    assert not (tmp_path / "executed").exists()


def test_read_checkpoint_rejects_newer_format_version(tmp_path):
    torch.save({"model": {}, "format_version": 99}, tmp_path / "new.pth")
    with pytest.raises(UserError, match="newer"):
        read_checkpoint(tmp_path / "new.pth")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SEED: !!python/object/apply:eval ['1']", "python/object"),
        ("SOLVER: {MAX_ITERS: 1}", "SOLVER.MAX_ITERS"),
        ("SOLVER: {MAX_ITER: many}", "SOLVER.MAX_ITER"),
        ("- 1", "config.yaml"),
        ("", "KEY: VALUE"),
        ("OUTPUT_DIR:", "OUTPUT_DIR takes a value"),
    ],
)
def test_get_config_error_names_invalid_key_or_file(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        get_config(tmp_path / "config.yaml")


def test_get_config_converts_value_types(tmp_path):
    text = "_BASE_: finetune_R_18\nINPUT: {MOSAIC: 0}\nSOLVER: {BASE_LR: 1e-4}\nOUTPUT_DIR: 2024"
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8-sig")
    cfg = get_config(tmp_path / "a.yaml", ["MODEL.TIMM.ARGS.drop_rate", "0.1"])
    assert (cfg.INPUT.MOSAIC, cfg.SOLVER.BASE_LR, cfg.OUTPUT_DIR) == (0, 1e-4, "2024")
    assert dict(cfg.MODEL.TIMM.ARGS) == {"drop_rate": 0.1}


def test_load_initial_weights_converts_msra_caffe2_backbone(tmp_path):
    overrides = [
        "MODEL.RESNETS.WIDTH_PER_GROUP",
        8,
        "MODEL.RESNETS.RES2_OUT_CHANNELS",
        32,
        "MODEL.DEVICE",
        "cpu",
    ]
    cfg = get_config(
        "mp_polarmask_R_50_FPN_1x", [*overrides, "MODEL.WEIGHTS", tmp_path / "R-50.pkl"]
    )
    model = build_model(cfg)
    key_replacements = [
        ("stem.conv1.norm", "res_conv1.norm"),
        ("stem.conv1", "placeholder"),
        (".conv1", ".branch2a"),
        (".conv2", ".branch2b"),
        (".conv3", ".branch2c"),
        ("placeholder", "conv1"),
        ("shortcut", "branch1"),
        ("norm.weight", "bn_s"),
        ("norm.bias", "bn_b"),
        ("weight", "w"),
        (".", "_"),
    ]
    blobs = {}
    for key, value in model.backbone.bottom_up.state_dict().items():
        for detectron2_name, caffe2_name in key_replacements:
            key = key.replace(detectron2_name, caffe2_name)
        if "running" not in key:
            blobs[key] = np.full(value.shape, len(blobs), np.float32)
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs, protocol=2))

    DetectionCheckpointer(unadapted := build_model(cfg)).load(cfg.MODEL.WEIGHTS)
    with pytest.raises(UserError, match="BGR"):
        unadapted([])
    checkpoint = read_checkpoint(cfg.MODEL.WEIGHTS)
    adapt_to_initial_weights(cfg, checkpoint)
    load_initial_weights(model, cfg, checkpoint)
    assert cfg.INPUT.FORMAT == "BGR"
    assert cfg.MODEL.RESNETS.STRIDE_IN_1X1 is True
    assert cfg.MODEL.PIXEL_STD == [1] * 3
    assert np.array_equal(
        model.backbone.bottom_up.res4[2].conv2.weight.detach(), blobs["res4_2_branch2b_w"]
    )
