"""Limits, thresholds and overflows never drop a detection silently."""

import cv2
import pytest
import torch
from detectron2.engine import DefaultPredictor
from helpers import DEVICES, MODEL, copy_stored_run, read_json, run_cli

from mp_polarmask import Predictor, UserError, get_config
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.modeling import candidate_selection

NO_RESIZE = ["INPUT.MIN_SIZE_TEST", 0]
LOW_THRESHOLD = [f"{MODEL}.SCORE_THRESH_TEST", 0.3]
LIMIT_KEY = "TEST.DETECTIONS_PER_IMAGE"
FLOAT16_OVERFLOW_FACTOR = 2.0**20


def load_run_config(run, *overrides):
    weights = ["MODEL.WEIGHTS", run / "model_final.pth"]
    return get_config(run / "config.yaml", [*weights, *NO_RESIZE, *LOW_THRESHOLD, *overrides])


def scale_activations(run, directory, factor):
    """Return the config of an equivalent model, in which one layer's output is `factor`-fold."""
    checkpoint = torch.load(run / "model_final.pth")
    checkpoint["model"]["head.class_tower.0.weight"] *= factor
    checkpoint["model"]["head.class_tower.0.bias"] *= factor
    checkpoint["model"]["head.classify.weight"] /= factor
    torch.save(checkpoint, directory / "scaled.pth")
    return load_run_config(run, "MODEL.WEIGHTS", directory / "scaled.pth")


@pytest.mark.parametrize("is_version_1", [False, True])
def test_predict_returns_every_object_unless_limit_is_set(
    trained_run, dense_image_directory, tmp_path, is_version_1
):
    model = copy_stored_run(1, "plain", tmp_path) if is_version_1 else trained_run

    def count_detections(*overrides):
        paths = [
            "--input",
            dense_image_directory / "crowd.png",
            "--results",
            tmp_path / "results.json",
        ]
        options = ["--threshold", 0.45, "--opts", *NO_RESIZE, *overrides]
        assert run_cli("predict", "--model", model, *paths, *options) == 0
        return len(read_json(tmp_path / "results.json"))

    total_count = count_detections(LIMIT_KEY, 9999, f"{MODEL}.TOPK_CANDIDATES", 10**6)
    assert count_detections() == total_count > 150
    assert count_detections(LIMIT_KEY, 100) == 100


@pytest.mark.parametrize("device", DEVICES)
def test_only_default_predictor_applies_detectron2_default_limit(
    trained_run, dense_image_directory, device
):
    cfg = load_run_config(trained_run, "MODEL.DEVICE", device)
    image = cv2.imread(str(dense_image_directory / "crowd.png"))
    assert cfg.TEST.DETECTIONS_PER_IMAGE == 100
    assert 0 < len(DefaultPredictor(cfg)(image)["instances"]) <= 100
    assert len(Predictor(cfg, masks="rle")(image)["instances"]) > 300
    cfg.TEST.DETECTIONS_PER_IMAGE = 150
    assert len(Predictor(cfg, masks="rle")(image)["instances"]) == 150


def test_validation_scores_every_object_unless_limit_is_set(
    trained_run, dense_image_directory, tmp_path, capsys
):
    def evaluate_run(*overrides):
        """Return the mask AP and the number of detections."""
        paths = [
            "--config-file",
            trained_run / "config.yaml",
            "--val-json",
            dense_image_directory / "crowd.json",
        ]
        settings = ["OUTPUT_DIR", tmp_path, *NO_RESIZE, *LOW_THRESHOLD, *overrides]
        assert run_cli("train", "--eval-only", *paths, *settings) == 0
        mask_ap = float(capsys.readouterr().out.split("segm")[1].split()[1])
        return mask_ap, len(read_json(tmp_path / "inference/coco_instances_results.json"))

    unlimited_ap, unlimited_count = evaluate_run()
    limited_ap, limited_count = evaluate_run(LIMIT_KEY, 100)
    assert unlimited_ap > limited_ap > 0
    assert unlimited_count > 300 and limited_count == 100


def test_predictor_raises_above_max_detections(trained_run, dense_image_directory, monkeypatch):
    monkeypatch.setattr(candidate_selection, "MAX_DETECTIONS", 200)
    with pytest.raises(UserError, match="over 200 detections"):
        Predictor(load_run_config(trained_run), masks="rle")(dense_image_directory / "crowd.png")


@pytest.mark.parametrize("device", DEVICES)
def test_float16_overflow_falls_back_to_float32(trained_run, sample_image_path, tmp_path, device):
    expected = Predictor(load_run_config(trained_run), device="cpu")(sample_image_path)["instances"]
    cfg = scale_activations(trained_run, tmp_path, FLOAT16_OVERFLOW_FACTOR)
    actual = Predictor(cfg, device=device, precision="float16")(sample_image_path)["instances"]
    assert torch.allclose(actual.scores[:3].cpu(), expected.scores[:3], atol=5e-3)


def test_overflow_in_concurrent_tiles_falls_back_once(
    trained_run, dense_image_directory, tmp_path, caplog, four_threads
):
    image = cv2.imread(str(dense_image_directory / "crowd.png"))[:480, :480]
    expected = Predictor(load_run_config(trained_run), device="cpu", tile=96)(image)["instances"]
    cfg = scale_activations(trained_run, tmp_path, FLOAT16_OVERFLOW_FACTOR)
    actual = Predictor(cfg, device="cpu", tile=96, precision="float16")(image)["instances"]
    assert torch.allclose(actual.scores[:3], expected.scores[:3], atol=5e-3)
    assert caplog.text.count("overflows") == 1


@pytest.mark.parametrize("predictor_class", [Predictor, DefaultPredictor])
def test_non_finite_output_raises(trained_run, sample_image_path, tmp_path, predictor_class):
    with pytest.raises(UserError, match="not finite"):
        predictor_class(scale_activations(trained_run, tmp_path, torch.nan))(
            cv2.imread(str(sample_image_path))
        )


@pytest.mark.parametrize("threshold", [0.2, 0.5])
def test_threshold_does_not_change_remaining_detections(
    trained_run, dense_image_directory, threshold
):
    image = cv2.imread(str(dense_image_directory / "crowd.png"))[:96, :480]

    def predict_instances(min_score):
        artifact = load_model_artifact(trained_run, min_score, ["INPUT.MAX_SIZE_TEST", 480])
        return Predictor(artifact, masks="polygon", tile="off")(image)["instances"]

    unfiltered = predict_instances(0)
    expected = unfiltered[unfiltered.scores > threshold]
    actual = predict_instances(threshold)
    assert 0 < len(actual) == len(expected) < len(unfiltered)
    assert torch.allclose(actual.pred_polygons, expected.pred_polygons, atol=0.1)
