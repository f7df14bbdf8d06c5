"""Inference with the ONNX files that earlier releases exported."""

import json

import onnx
import pytest
from helpers import MODEL, ROOT, assert_expected_instances, read_json, run_cli

from mp_polarmask import Predictor, UserError
from mp_polarmask.config import FORMAT_VERSION
from mp_polarmask.config.defaults import build_model_defaults

VERSION_1_RUN = ROOT / "tests/runs/version_1/plain"
VERSION_2 = ROOT / "tests/runs/version_2"


def write_edited_file(directory, version, removed_key=None):
    """Copy version 2's plain file with another format version, and without one setting."""
    onnx_model = onnx.load(VERSION_2 / "plain/model.onnx")
    metadata = {entry.key: entry.value for entry in onnx_model.metadata_props}
    settings = json.loads(metadata["settings"])
    settings.pop(removed_key, None)
    changes = {"format_version": str(version), "settings": json.dumps(settings)}
    onnx.helper.set_model_props(onnx_model, metadata | changes)
    onnx.save(onnx_model, directory / "edited.onnx")
    return directory / "edited.onnx"


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("name", ["plain", "carving"])
def test_version_2_file_predicts_expected_masks(name, runtime):
    options = {"threshold": 0.4, "masks": "rle", "runtime": runtime, "precision": "float32"}
    predictor = Predictor(VERSION_2 / name / "model.onnx", **options)
    assert_expected_instances(predictor, VERSION_2 / name)


def test_version_1_file_predicts_expected_masks():
    predictor = Predictor(VERSION_1_RUN / "model.onnx", masks="rle")
    assert_expected_instances(predictor, VERSION_1_RUN)


def test_version_1_file_applies_a_higher_threshold():
    scores = [entry["score"] for entry in read_json(VERSION_1_RUN / "expected.json")]
    predictor = Predictor(VERSION_1_RUN / "model.onnx", threshold=(scores[0] + scores[1]) / 2)
    assert predictor(VERSION_1_RUN / "photo.png")["instances"].pred_masks.shape == (1, 96, 96)


def test_version_1_file_works_in_commands(shapes_directory, tmp_path):
    model = ["--model", VERSION_1_RUN / "model.onnx"]
    outputs = ["--output", tmp_path / "images", "--results", tmp_path / "results.json"]
    assert run_cli("predict", *model, "--input", VERSION_1_RUN / "photo.png", *outputs) == 0
    expected = read_json(VERSION_1_RUN / "expected.json")
    assert len(read_json(tmp_path / "results.json")) == len(expected)
    data = ["--data", shapes_directory / "val.json"]
    assert run_cli("evaluate", *model, *data, "--output", tmp_path / "report") == 0
    assert read_json(tmp_path / "report/report.json")["summary"]["AP50"] > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rays"], "has no rays"),
        (["--tile", 64], "cannot be tiled"),
        (["--opts", "INPUT.MIN_SIZE_TEST", 64], "is fixed"),
    ],
)
def test_version_1_file_rejects_unsupported_options(tmp_path, capsys, arguments, message):
    files = ["--model", VERSION_1_RUN / "model.onnx", "--input", VERSION_1_RUN / "photo.png"]
    assert run_cli("predict", *files, "--output", tmp_path, *arguments) == 1
    assert message in capsys.readouterr().err


def test_missing_setting_takes_its_default_only_in_an_older_file(tmp_path):
    key = f"{MODEL}.NMS_BOXES"
    cfg = Predictor(write_edited_file(tmp_path, 2, key), runtime="onnxruntime").cfg
    assert build_model_defaults().NMS_BOXES == cfg.MODEL.MP_POLARMASK.NMS_BOXES
    with pytest.raises(UserError, match="damaged metadata"):
        Predictor(write_edited_file(tmp_path, FORMAT_VERSION, key))


def test_newer_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        Predictor(write_edited_file(tmp_path, FORMAT_VERSION + 1))
