"""New runs, fine-tuning, and `train --eval-only`."""

import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from detectron2.data.datasets import register_coco_instances
from helpers import MODEL, create_coco_dataset, read_json, run_cli, save_json
from make_shapes import write_split
from PIL import Image

from mp_polarmask import Predictor, get_config
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.config import FORMAT_VERSION
from mp_polarmask.engine.training import evaluate_weights
from mp_polarmask.modeling import MPPolarMask


def read_final_metrics(run):
    return RunDirectory(run).read_metrics()[-1]


def test_run_learns_and_writes_its_outputs(trained_run):
    metrics = read_final_metrics(trained_run)
    model_cfg = get_config(trained_run / "config.yaml").MODEL.MP_POLARMASK
    assert metrics["segm/AP50"] > 20
    assert any(key.startswith("area_bias/") for key in metrics)
    assert model_cfg.CLASS_NAMES == ["crescent", "horseshoe", "elbow"]
    assert metrics["best_f1/threshold"] == model_cfg.SCORE_THRESH_PREDICT
    for name in ["curves.png", "training_batch.jpg", "validation.jpg", "model_best.pth"]:
        assert (trained_run / name).exists()
    assert list(trained_run.glob("events.out.*"))
    assert read_checkpoint(trained_run / "model_final.pth")["format_version"] == FORMAT_VERSION


@pytest.mark.usefixtures("without_plots")
@pytest.mark.parametrize(("assembly", "quality"), [("star", "polar"), ("sequence", "structure")])
def test_paper_models_learn(train_argv, tmp_path, assembly, quality):
    settings = [f"{MODEL}.ASSEMBLY", assembly, f"{MODEL}.QUALITY", quality]
    settings += [f"{MODEL}.ASSIGNER", "static", f"{MODEL}.LOSS.MASK_WEIGHT", 0]
    settings += [f"{MODEL}.REFINER.STEPS", [], f"{MODEL}.REFINER.RESCORE", False]
    settings += ["SOLVER.MAX_ITER", 150, "TEST.EVAL_PERIOD", 0, "INPUT.MOSAIC", 0]
    assert run_cli(*train_argv, *settings, "OUTPUT_DIR", tmp_path) == 0
    assert read_final_metrics(tmp_path)["segm/AP50"] > 20


def test_train_does_not_overwrite_finished_run(trained_run, train_argv, capsys):
    modification_time = (trained_run / "model_final.pth").stat().st_mtime_ns
    assert run_cli(*train_argv, "OUTPUT_DIR", trained_run) == 1
    assert "--resume" in capsys.readouterr().err
    assert run_cli(*train_argv, "--resume", "OUTPUT_DIR", trained_run) == 0
    assert (trained_run / "model_final.pth").stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_non_finite_loss_keeps_weights(train_argv, tmp_path, monkeypatch, capsys, optimizer):
    compute_losses = MPPolarMask.losses
    weights_per_step = []

    def compute_nan_losses(model, *arguments):
        weights_per_step.append(model.head.classify.weight.detach().cpu().clone())
        return {name: loss * torch.nan for name, loss in compute_losses(model, *arguments).items()}

    monkeypatch.setattr(MPPolarMask, "losses", compute_nan_losses)
    settings = ["SOLVER.CHECKPOINT_PERIOD", 1, "SOLVER.OPTIMIZER", optimizer]
    assert run_cli(*train_argv, *settings, "OUTPUT_DIR", tmp_path) == 1
    assert "not finite" in capsys.readouterr().err
    saved_weights = read_checkpoint(tmp_path / "model_last.pth")["model"]
    assert torch.equal(saved_weights["head.classify.weight"], weights_per_step[0])
    assert not (tmp_path / "model_final.pth").exists()


def test_skipped_steps_are_logged(train_argv, tmp_path, monkeypatch):
    compute_losses = MPPolarMask.losses
    factors = iter([1, torch.nan, 1, 1])

    def compute_scaled_losses(*arguments):
        factor = next(factors)
        return {name: loss * factor for name, loss in compute_losses(*arguments).items()}

    monkeypatch.setattr(MPPolarMask, "losses", compute_scaled_losses)
    assert run_cli(*train_argv, "OUTPUT_DIR", tmp_path) == 0
    assert read_final_metrics(tmp_path)["skipped_steps"] == 1
    assert "Steps skipped" in (tmp_path / "log.txt").read_text()


def test_torchrun_trains_when_one_process_has_no_objects(shapes_directory, tmp_path):
    dataset = create_coco_dataset(tmp_path, 2)
    del dataset["annotations"][1]  # Each step gives one process the empty image.
    labels = save_json(tmp_path / "labels.json", dataset)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", "-m", "mp_polarmask"]
    arguments = ["train", "--config-file", shapes_directory / "tiny.yaml"]
    arguments += ["--train-json", labels, "--val-json", labels]
    settings = ["SOLVER.IMS_PER_BATCH", "2", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", tmp_path / "run"]
    subprocess.run([*launcher, *arguments, *settings], check=True, timeout=120)
    assert "segm/AP" in read_final_metrics(tmp_path / "run")


def test_fine_tuning_on_other_classes_resets_classifier(
    trained_run, shapes_directory, tmp_path, capsys
):
    dataset = create_coco_dataset(tmp_path)
    dataset["categories"].append({"id": 3, "name": "1/$é$"})  # The class count does not change.
    dataset["annotations"][0]["category_id"] = 3
    labels = save_json(tmp_path / "labels.json", dataset)
    arguments = ["--config-file", shapes_directory / "tiny.yaml", "--train-json", labels]
    settings = ["MODEL.WEIGHTS", trained_run / "model_final.pth", "SOLVER.BASE_LR", "1e-30"]
    settings += ["SOLVER.MAX_ITER", 1, "OUTPUT_DIR", tmp_path / "run"]
    assert run_cli("train", *arguments, *settings) == 0
    assert "Removed classes: ['crescent', 'elbow', 'horseshoe']" in capsys.readouterr().err
    old_state = read_checkpoint(trained_run / "model_final.pth")["model"]
    new_state = read_checkpoint(tmp_path / "run/model_final.pth")["model"]
    assert torch.allclose(old_state["head.regress.weight"], new_state["head.regress.weight"])
    assert not torch.allclose(old_state["head.classify.weight"], new_state["head.classify.weight"])


@pytest.mark.usefixtures("without_plots")
def test_fine_tuning_with_added_class_keeps_ap(trained_run, shapes_directory, tmp_path):
    # The run's 6 validation images are too few: one mask changes their AP by 3.
    write_split(tmp_path, "val", "concave", count=48, size=96, seed=1)
    val_labels = tmp_path / "val.json"
    settings = ["DATASETS.VAL_JSON", val_labels, "DATASETS.VAL_IMAGES", tmp_path / "images"]
    settings += ["MODEL.WEIGHTS", trained_run / "model_final.pth", "OUTPUT_DIR", tmp_path / "old"]
    old_ap = evaluate_weights(get_config(trained_run / "config.yaml", settings))["segm"]["AP"]

    dataset = read_json(shapes_directory / "train.json")
    dataset["categories"].insert(0, {"id": 0, "name": "triangle"})
    triangle = {"image_id": 1, "category_id": 0, "segmentation": [[0, 0, 5, 0, 0, 5]]}
    dataset["annotations"].append(triangle)
    data = ["--data", save_json(tmp_path / "train.json", dataset)]
    data += ["--train-images", shapes_directory / "images"]
    data += ["--val-data", val_labels, "--val-images", tmp_path / "images"]
    # Batch norm statistics are frozen, as in the built-in configs.
    settings = ["SOLVER.MAX_ITER", 10, "MODEL.TIMM.FREEZE_NORM", True]
    assert (
        run_cli("train", "--from", trained_run, *data, *settings, "OUTPUT_DIR", tmp_path / "new")
        == 0
    )
    metrics = read_final_metrics(tmp_path / "new")
    assert "segm/AP-triangle" in metrics
    assert metrics["segm/AP"] > old_ap - 2


def write_16_bit_dataset(directory, rng):
    """Write 8 images whose file names and first class are named after `directory`."""
    directory.mkdir()
    dataset = create_coco_dataset(directory, 8)
    dataset["categories"][0]["name"] = directory.name
    for image in dataset["images"]:
        (directory / image["file_name"]).unlink()
        image["file_name"] = f"{directory.name}{image['id']}.png"
        pixels = np.linspace(20000, 21000, 40) + rng.normal(0, 2, (30, 40))
        Image.fromarray(pixels.astype(np.uint16)).save(directory / image["file_name"])
    return save_json(directory / "labels.json", dataset)


@pytest.mark.usefixtures("without_plots")
def test_fine_tuning_keeps_split_of_merged_16_bit_datasets(shapes_directory, tmp_path):
    def train_and_get_val_paths(run, label_paths, *settings):
        arguments = ["--config-file", shapes_directory / "tiny.yaml"]
        for path in label_paths:
            arguments += ["--train-json", path]
        assert run_cli("train", *arguments, "OUTPUT_DIR", run, "SOLVER.MAX_ITER", 1, *settings) == 0
        val_images = read_json(run / "inference/ground_truth.json")["images"]
        return {image["file_name"] for image in val_images}

    rng = np.random.default_rng(0)
    label_paths = [write_16_bit_dataset(tmp_path / name, rng) for name in "abc"]
    first_run = tmp_path / "first"
    first_val_paths = train_and_get_val_paths(first_run, label_paths[:2])
    assert f"Training on {16 - len(first_val_paths)}" in (first_run / "log.txt").read_text()
    predictor = Predictor(first_run)
    assert predictor.class_names == ["a", "dog", "b"]
    assert predictor.cfg.INPUT.NORMALIZATION == "percentile"

    settings = ["MODEL.WEIGHTS", first_run / "model_final.pth", "DATASETS.VAL_FRACTION", 0.7]
    second_val_paths = train_and_get_val_paths(tmp_path / "second", label_paths, *settings)
    assert first_val_paths < second_val_paths
    assert all("/c/" in path for path in second_val_paths - first_val_paths)


def test_eval_only_builds_one_model_and_reproduces_ap_of_moved_run(
    trained_run, tmp_path, monkeypatch, capsys
):
    from_config = Mock(wraps=MPPolarMask.from_config)
    monkeypatch.setattr(MPPolarMask, "from_config", classmethod(lambda _, cfg: from_config(cfg)))
    config_path = shutil.copytree(trained_run, tmp_path / "moved") / "config.yaml"
    assert run_cli("train", "--eval-only", "--config-file", config_path, "MODEL.DEVICE", "cpu") == 0
    assert f"{read_final_metrics(trained_run)['segm/AP']:.2f}" in capsys.readouterr().out
    assert config_path.read_bytes() == (trained_run / "config.yaml").read_bytes()
    assert from_config.call_count == 1


def test_eval_only_matches_classes_by_name(trained_run, shapes_directory, tmp_path, capsys):
    dataset = read_json(shapes_directory / "val.json")
    for key, entries in [("id", dataset["categories"]), ("category_id", dataset["annotations"])]:
        for entry in entries:
            entry[key] = 9 - entry[key]
    arguments = [
        "--config-file",
        shapes_directory / "tiny.yaml",
        "--val-images",
        shapes_directory / "images",
    ]
    arguments += ["--val-json", save_json(tmp_path / "val.json", dataset)]
    settings = ["MODEL.WEIGHTS", trained_run / "model_final.pth", "MODEL.DEVICE", "cpu"]
    assert run_cli("train", "--eval-only", *arguments, *settings, "OUTPUT_DIR", tmp_path) == 0
    assert f"{read_final_metrics(trained_run)['segm/AP']:.2f}" in capsys.readouterr().out


def test_eval_only_requires_weights(train_argv, tmp_path, capsys):
    assert run_cli(*train_argv, "--eval-only", "OUTPUT_DIR", tmp_path) == 1
    assert "MODEL.WEIGHTS" in capsys.readouterr().err


def test_eval_only_on_other_data_keeps_results_of_run(trained_run, tmp_path):
    run_copy = RunDirectory(shutil.copytree(trained_run, tmp_path / "copy"))
    original_files = {path: path.read_bytes() for path in run_copy.inference.glob("*.json")}
    write_split(tmp_path, "other", "concave", count=3, size=96, seed=2)
    data = ["--val-json", tmp_path / "other.json", "--val-images", tmp_path / "images"]
    assert run_cli("train", "--eval-only", *data, "OUTPUT_DIR", run_copy.path) == 0
    assert {path: path.read_bytes() for path in run_copy.inference.glob("*.json")} == original_files
    [gt_path] = run_copy.path.glob("evaluations/model_final_on_other_*/ground_truth.json")
    assert len(read_json(gt_path)["images"]) == 3


def test_eval_only_writes_submission_for_unannotated_dataset(
    trained_run, shapes_directory, tmp_path
):
    dataset = read_json(shapes_directory / "val.json")
    del dataset["annotations"], dataset["images"][3:]
    labels = save_json(tmp_path / "test-dev.json", dataset)
    register_coco_instances("unlabelled", {}, labels, str(shapes_directory / "images"))
    settings = ["DATASETS.TEST", "('unlabelled',)", "OUTPUT_DIR", tmp_path]
    assert (
        run_cli("train", "--eval-only", "--config-file", trained_run / "config.yaml", *settings)
        == 0
    )
    results = read_json(tmp_path / "inference/coco_instances_results.json")
    assert {result["image_id"] for result in results} == {1, 2, 3}
    assert results[0]["segmentation"]["size"] == [96, 96]
    assert results[0]["category_id"] in (1, 2, 3)
