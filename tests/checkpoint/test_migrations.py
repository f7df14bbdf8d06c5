"""Loading and resuming the run directories that earlier_threshold releases wrote."""

import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from helpers import (
    assert_expected_instances,
    copy_stored_run,
    copy_version_1_run,
    read_json,
    run_cli,
    save_json,
)
from make_shapes import write_split

from mp_polarmask import Predictor, add_mp_polarmask_config, get_config
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.config import FORMAT_VERSION
from mp_polarmask.data.bit_depth import IntensityNormalizer
from mp_polarmask.data.transforms import get_flip_mode
from mp_polarmask.engine.auto_config import prepare_training

PREDICTOR_OPTIONS = {"threshold": 0.4, "masks": "rle", "device": "cpu", "precision": "float32"}


def read_validation_image_names(run_directory):
    images = read_json(run_directory / "inference/ground_truth.json")["images"]
    return {Path(image["file_name"]).name for image in images}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["plain", "carving"])
def test_stored_run_predicts_expected_masks_and_is_not_modified(tmp_path, version, name):
    run_directory = copy_stored_run(version, name, tmp_path)
    original_contents = {path: path.read_bytes() for path in run_directory.glob("*.*")}
    expected = read_json(run_directory / "expected.json")
    assert_expected_instances(Predictor(run_directory, **PREDICTOR_OPTIONS), run_directory)

    cfg = get_cfg()
    add_mp_polarmask_config(cfg)
    cfg.merge_from_file(str(run_directory / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(run_directory / "model_final.pth")
    top_score = DefaultPredictor(cfg)(cv2.imread(str(run_directory / "photo.png")))[
        "instances"
    ].scores[0]
    assert top_score.item() == pytest.approx(expected[0]["score"], abs=5e-3)
    assert original_contents == {path: path.read_bytes() for path in run_directory.glob("*.*")}


@pytest.mark.parametrize(
    ("name", "threshold"), [("", 0.627), ("model_last.pth", 0.627), ("model_best.pth", 0.5718)]
)
def test_version_1_checkpoint_gets_threshold_of_its_validation(tmp_path, name, threshold):
    cfg = Predictor(copy_version_1_run("plain", tmp_path) / name).cfg
    assert threshold == cfg.MODEL.MP_POLARMASK.SCORE_THRESH_TEST


@pytest.mark.parametrize(("name", "kind"), [("plain", "concave"), ("carving", "gaps")])
def test_version_1_run_resumes_with_its_optimizer_state_and_split(tmp_path, name, kind):
    run_directory = copy_version_1_run(name, tmp_path)
    expected_images = read_validation_image_names(run_directory)
    write_split(tmp_path, "train", kind, count=60, size=96, seed=0)
    config = (run_directory / "config.yaml").read_text()
    (run_directory / "config.yaml").write_text(
        config.replace("/data/shapes", str(tmp_path)).replace("/data/gaps", str(tmp_path))
    )
    if name == "carving":  # as if it had stopped before its first validation
        shutil.rmtree(run_directory / "inference")
    assert run_cli("train", "--resume", "OUTPUT_DIR", run_directory, "SOLVER.MAX_ITER", 602) == 0
    state = read_checkpoint(run_directory / "model_last.pth")
    assert {int(entry["step"]) for entry in state["optimizer"]["state"].values()} == {602}
    assert state["format_version"] == FORMAT_VERSION
    assert read_validation_image_names(run_directory) == expected_images
    earlier_threshold = Predictor(
        run_directory / "model_earlier.pth"
    ).cfg.MODEL.MP_POLARMASK.SCORE_THRESH_TEST
    assert f"SCORE_THRESH_PREDICT: {earlier_threshold}" in config


def test_stopped_version_2_run_predicts_expected_masks(tmp_path):
    run_directory = copy_stored_run(2, "stopped", tmp_path)
    assert_expected_instances(
        Predictor(run_directory / "model_last.pth", **PREDICTOR_OPTIONS), run_directory
    )


@pytest.mark.parametrize(
    ("name", "kind"), [("plain", "concave"), ("carving", "gaps"), ("stopped", "concave")]
)
def test_version_2_run_resumes_with_its_optimizer_state_and_split(tmp_path, name, kind):
    run_directory = copy_stored_run(2, name, tmp_path)
    expected_images = read_validation_image_names(run_directory)
    write_split(tmp_path, "train", kind, count=60, size=96, seed=0)
    config = run_directory / "config.yaml"
    config.write_text(re.sub(r"/data/(shapes|gaps)", str(tmp_path), config.read_text()))
    stored = read_checkpoint(run_directory / "model_last.pth")
    assert stored["format_version"] == 2 and stored["is_finished"] == (name != "stopped")

    step_count = stored["iteration"] + 3
    assert (
        run_cli("train", "--resume", "OUTPUT_DIR", run_directory, "SOLVER.MAX_ITER", step_count)
        == 0
    )
    resumed = read_checkpoint(run_directory / "model_last.pth")
    assert resumed["iteration"] + 1 == step_count
    assert resumed["optimizer"]["state"].keys() == stored["optimizer"]["state"].keys()
    states = resumed["optimizer"]["state"].values()
    assert {int(state["step"]) for state in states if "step" in state} == {step_count}
    assert resumed["format_version"] == FORMAT_VERSION
    assert f"FORMAT_VERSION: {FORMAT_VERSION}" in config.read_text()
    assert read_validation_image_names(run_directory) == expected_images
    assert resumed["settings"]["INPUT.NORMALIZATION"] == "legacy"
    assert (
        len(Predictor(run_directory, **PREDICTOR_OPTIONS)(run_directory / "photo.png")["instances"])
        > 0
    )


@pytest.mark.parametrize("uses_stored_config", [True, False])
def test_resumed_run_keeps_flip_rotations_and_normalization(tmp_path, uses_stored_config):
    run_directory = copy_stored_run(2, "plain", tmp_path)
    write_split(tmp_path, "train", "concave", count=60, size=96, seed=0)
    stored = yaml.safe_load((run_directory / "config.yaml").read_text())
    stored["DATASETS"]["TRAIN_JSON"] = str(tmp_path / "train.json")
    stored["INPUT"] |= {"RANDOM_FLIP": "horizontal", "QUARTER_TURNS": 1.0}
    stored["CHOSEN"] += [["INPUT.RANDOM_FLIP", "horizontal"], ["INPUT.QUARTER_TURNS", 1.0]]
    (run_directory / "config.yaml").write_text(yaml.safe_dump(stored))
    config_name = run_directory / "config.yaml" if uses_stored_config else "finetune_mobile"
    for resume_from, expected in [
        (run_directory / "model_last.pth", ("horizontal", 1)),
        (None, ("none", 0)),
    ]:
        cfg = get_config(config_name, ["DATASETS.TRAIN_JSON", tmp_path / "train.json"])
        prepare_training(cfg, resume_from)
        assert expected == (get_flip_mode(cfg), cfg.INPUT.QUARTER_TURNS)
        expected_normalization = "legacy" if resume_from else "percentile"
        assert expected_normalization == cfg.INPUT.NORMALIZATION


def test_fine_tuning_version_1_run_without_its_dataset_keeps_validation_set(tmp_path):
    run_directory = copy_version_1_run("plain", tmp_path)
    config = (run_directory / "config.yaml").read_text()
    (run_directory / "config.yaml").write_text(config.replace("/data/", f"{tmp_path}/missing/"))
    write_split(tmp_path, "train", "concave", count=70, size=96, seed=0)
    data = ["--train-json", tmp_path / "train.json", "--train-images", tmp_path / "images"]
    settings = ["MODEL.WEIGHTS", run_directory / "model_final.pth", "SOLVER.MAX_ITER", 1]
    output_directory = tmp_path / "output_directory"
    arguments = ["--config-file", run_directory / "config.yaml", *data, *settings]
    assert run_cli("train", *arguments, "OUTPUT_DIR", output_directory) == 0
    assert read_validation_image_names(output_directory) == read_validation_image_names(
        run_directory
    )


def test_version_1_run_keeps_intensity_range_of_high_bit_depth_images(tmp_path):
    run_directory = copy_version_1_run("plain", tmp_path)
    pixels = np.arange(960, dtype=np.uint16).reshape(30, 32, 1)
    cv2.imwrite(str(tmp_path / "uint16.png"), pixels)
    images = [{"file_name": str(tmp_path / "uint16.png")}]
    save_json(run_directory / "inference/ground_truth.json", {"images": images})
    assert np.allclose(
        Predictor(run_directory).normalizer.convert_to_uint8(pixels), pixels >> 4, atol=1
    )


@pytest.mark.parametrize("version", [1, 2])
def test_stored_run_and_its_weights_keep_legacy_normalization(tmp_path, version):
    run_directory = copy_stored_run(version, "plain", tmp_path)
    assert load_model_artifact(run_directory).cfg.INPUT.NORMALIZATION == "legacy"
    assert load_model_artifact(run_directory / "model.onnx").cfg.INPUT.NORMALIZATION == "legacy"
    assert get_config(run_directory / "config.yaml").INPUT.NORMALIZATION == "legacy"
    other_config = get_config("finetune_R_18", ["MODEL.WEIGHTS", run_directory / "model_final.pth"])
    assert load_model_artifact(other_config).cfg.INPUT.NORMALIZATION == "legacy"
    for source in (run_directory, run_directory / "model.onnx"):
        cfg = load_model_artifact(source, overrides=["INPUT.NORMALIZATION", "percentile"]).cfg
        assert IntensityNormalizer.from_config(cfg) == IntensityNormalizer()


@pytest.mark.parametrize(
    ("prefix", "is_version_1"),
    [("# no FORMAT_VERSION: or _BASE_\n", True), (f"FORMAT_VERSION: {FORMAT_VERSION}\n", False)],
)
def test_version_1_config_is_detected_by_keys_not_comments(tmp_path, prefix, is_version_1):
    config_path = copy_version_1_run("plain", tmp_path) / "config.yaml"
    config_path.write_text(prefix + config_path.read_text())
    assert (get_config(config_path).INPUT.NORMALIZATION == "legacy") == is_version_1
