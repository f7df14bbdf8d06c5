"""Selecting the backbone, and a run with the ViT backbone."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import MODEL, run_cli
from PIL import Image

from mp_polarmask import Predictor, get_config
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.engine import trainer
from mp_polarmask.engine.auto_model import select_backbone, select_mask_representation
from mp_polarmask.evaluation.iou_upper_bound import ShapeSummary


@pytest.mark.parametrize(
    ("settings", "weight_name", "expected_config"),
    [
        ([], None, "finetune_dino"),
        (["INPUT.CROP_ZOOM", 2], None, "finetune_R_18"),
        (["MODEL.BACKBONE.PRETRAINED", ""], None, "finetune_R_18"),
        ([], "backbone.bottom_up.stem.conv1.weight", "finetune_R_18"),
        (["INPUT.CROP_ZOOM", 2], "backbone.bottom_up.vit.pos_embed", "finetune_dino"),
    ],
)
def test_auto_backbone_depends_on_settings_and_weights(settings, weight_name, expected_config):
    settings = ["INPUT.CROP_ZOOM", 0, *settings]
    auto_cfg = get_config("finetune", settings)
    explicit_cfg = get_config("finetune_mobile", settings)
    checkpoint = {"model": {weight_name: None}} if weight_name else None
    for cfg in (auto_cfg, explicit_cfg):
        select_mask_representation(cfg, ShapeSummary(), checkpoint)
        select_backbone(cfg, checkpoint)
    assert auto_cfg == get_config(expected_config, settings)
    assert explicit_cfg == get_config("finetune_mobile", settings)


def test_loading_vit_weights_resolves_auto_backbone(tmp_path):
    torch.save({"backbone.bottom_up.vit.pos_embed": torch.zeros(1)}, tmp_path / "vit.pth")
    artifact = load_model_artifact(get_config("finetune", ["MODEL.WEIGHTS", tmp_path / "vit.pth"]))
    assert artifact.cfg.MODEL.BACKBONE.NAME == "build_vit_fpn_backbone"


@pytest.mark.usefixtures("without_plots")
def test_vit_run_trains_in_bfloat16_resumes_and_exports(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "should_use_bfloat16", lambda _: True)
    run = tmp_path / "run"
    arguments = ["--config-file", "finetune_dino", "--data", shapes_directory / "val.json"]
    settings = ["MODEL.VIT.NAME", "test_vit", "MODEL.BACKBONE.PRETRAINED", "", "SEED", 1]
    settings += ["INPUT.MAX_SIZE_TRAIN", 32, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 2]
    # Only the top score is compared. It depends on the backbone, and not on the type of NMS.
    settings += [f"{MODEL}.NMS_BOXES", "upright", f"{MODEL}.MASK_NMS_THRESH", 1]
    settings += [f"{MODEL}.REFINER.STEPS", [], f"{MODEL}.REFINER.RESCORE", False]
    settings += [f"{MODEL}.CANDIDATE_THRESH", 0, f"{MODEL}.HEAD.NUM_CONVS", 1]
    assert run_cli("train", *arguments, *settings, "OUTPUT_DIR", run) == 0
    assert run_cli("train", "--resume", "OUTPUT_DIR", run, "SOLVER.MAX_ITER", 3) == 0

    onnx_path = tmp_path / "model.onnx"
    overrides = ["INPUT.MIN_SIZE_TEST", 0, "TEST.DETECTIONS_PER_IMAGE", 5]
    arguments = ["--model", run, "--output", onnx_path, "--threshold", 0, "--opts", *overrides]
    assert run_cli("export", *arguments) == 0
    session = onnxruntime.InferenceSession(onnx_path)
    predictor = Predictor(load_model_artifact(run, 0, overrides), precision="float32", device="cpu")
    for size in [(96, 64), (400, 130)]:  # one attention window, and two
        image = Image.open(shapes_directory / "images/val_0001.png").resize(size)
        expected_scores = predictor(image)["instances"].scores
        actual_scores = session.run(None, {"image": np.array(image)})[0]
        assert actual_scores[0] == pytest.approx(float(expected_scores[0]), abs=1e-3)
