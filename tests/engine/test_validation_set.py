"""Which images a run validates on, and when they select its threshold and best weights."""

import inspect
import shutil

import pytest
import torch
from detectron2.data import DatasetCatalog
from helpers import MODEL, create_coco_dataset, read_json, run_cli, save_json
from PIL import Image

from mp_polarmask import get_config
from mp_polarmask.checkpoint.model_loading import load_split_assignment
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.data import register_data
from mp_polarmask.engine import hooks
from mp_polarmask.engine.training import train
from mp_polarmask.evaluation.evaluator import AP_NAMES

pytestmark = pytest.mark.usefixtures("without_plots")

ONE_STEP = ["SOLVER.MAX_ITER", 1, f"{MODEL}.CANDIDATE_THRESH", 0.5]


@pytest.fixture(scope="module")
def short_run(tmp_path_factory, train_argv):
    directory = tmp_path_factory.mktemp("short_run")
    assert run_cli(*train_argv, *ONE_STEP, "OUTPUT_DIR", directory) == 0
    return directory


def get_validated_paths(run):
    images = read_json(run / "inference/ground_truth.json")["images"]
    return {image["file_name"] for image in images}


def save_as_jpeg(shapes, split, directory):
    """Save a split's images as JPEG under new names, and return the path of their labels."""
    labels = read_json(shapes / f"{split}.json")
    for image in labels["images"]:
        name = f"exported_{image['id']}.jpg"
        Image.open(shapes / "images" / image["file_name"]).save(directory / name, quality=75)
        image["file_name"] = name
    return save_json(directory / "labels.json", labels)


def test_from_run_keeps_its_validation_set(short_run, shapes_directory, tmp_path):
    data = ["--data", shapes_directory / "train.json"]
    assert run_cli("train", "--from", short_run, *data, *ONE_STEP, "OUTPUT_DIR", tmp_path) == 0
    assert get_validated_paths(tmp_path) == get_validated_paths(short_run)


@pytest.mark.parametrize("reason", ["lacks its classes", "missing.json"])
def test_from_run_drops_an_unusable_validation_set(short_run, tmp_path, capsys, reason):
    parent = RunDirectory(shutil.copytree(short_run, tmp_path / "parent"))
    if reason == "missing.json":
        parent.config.write_text(parent.config.read_text().replace("val.json", reason))
    labels = save_json(tmp_path / "pets.json", create_coco_dataset(tmp_path, 6))
    output = tmp_path / "run"
    arguments = ["--from", parent.path, "--data", labels, *ONE_STEP, "OUTPUT_DIR", output]
    assert run_cli("train", *arguments) == 0
    assert reason in capsys.readouterr().err.partition("Not validating on")[2]
    assert get_config(output / "config.yaml").MODEL.MP_POLARMASK.CLASS_NAMES == ["cat", "dog"]
    assert get_validated_paths(output) < set(map(str, tmp_path.glob("*.png")))


@pytest.mark.parametrize("split", ["train", "val"])
def test_evaluate_reports_training_images_saved_as_jpeg(
    short_run, shapes_directory, tmp_path, capsys, split
):
    data = [
        "--data",
        save_as_jpeg(shapes_directory, split, tmp_path),
        "--output",
        tmp_path / "report",
    ]
    assert run_cli("evaluate", "--model", short_run, *data) == 0
    output = capsys.readouterr().err
    assert "overlap: 60 of 60" in output if split == "train" else "overlap" not in output


def test_training_images_saved_as_jpeg_are_not_held_out(short_run, shapes_directory, tmp_path):
    weights = short_run / "model_final.pth"
    labels = save_as_jpeg(shapes_directory, "train", tmp_path)
    cfg = get_config("finetune_R_18", ["DATASETS.TRAIN_JSON", labels])
    register_data(
        cfg,
        training=True,
        split_assignment=load_split_assignment(read_checkpoint(weights), weights),
    )
    assert len(DatasetCatalog.get(cfg.DATASETS.TRAIN[0])) == 60 and not cfg.DATASETS.TEST


@pytest.mark.parametrize(("image_count", "is_too_small"), [(3, True), (4, False)])
def test_tiny_validation_set_selects_neither_threshold_nor_weights(
    train_argv, tmp_path, monkeypatch, capsys, image_count, is_too_small
):
    aps = iter([50, 10])
    best_f1 = {"F1": 50, "threshold": 0.9}

    def evaluate_mock(*_):
        metrics = dict.fromkeys(AP_NAMES, next(aps))
        return {"segm": metrics, "bbox": metrics, "best_f1": best_f1}

    monkeypatch.setattr(hooks, "evaluate_datasets", evaluate_mock)
    monkeypatch.setattr(inspect.getmodule(train), "_write_report", lambda *_: None)
    labels = save_json(tmp_path / "val.json", create_coco_dataset(tmp_path, image_count))
    run = RunDirectory(tmp_path / "run")
    settings = ["SOLVER.MAX_ITER", 2, "TEST.EVAL_PERIOD", 1, "OUTPUT_DIR", run.path]
    assert run_cli(*train_argv[:3], "--data", labels, "--val-data", labels, *settings) == 0
    assert capsys.readouterr().err.count("validation set has only") == is_too_small
    best, final = (read_checkpoint(path) for path in (run.best, run.final))
    assert final["settings"][f"{MODEL}.SCORE_THRESH_PREDICT"] == (0.4 if is_too_small else 0.9)
    biases = [checkpoint["model"]["head.classify.bias"] for checkpoint in (best, final)]
    assert torch.equal(*biases) == is_too_small
