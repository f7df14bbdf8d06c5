"""The functions behind the commands: their results, their errors and their side effects."""

import logging
import multiprocessing
import os
import pickle
import random
import signal
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from helpers import read_json

from mp_polarmask import (
    ResultError,
    UserError,
    evaluate_model,
    get_config,
    inspect_dataset,
    predict_files,
    train_model,
)
from mp_polarmask.api import launching
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.engine import hooks
from mp_polarmask.inference.pipeline import PredictionJob
from mp_polarmask.modeling import MPPolarMask


def capture_process_state():
    loggers = map(logging.getLogger, ["", "mp_polarmask", "detectron2", "timm"])
    return {
        "loggers": [(item.level, list(item.handlers), item.propagate) for item in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "catalogs": [dict(DatasetCatalog.data), dict(MetadataCatalog.data)],
        "torch": [torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()],
        "random": [random.getstate(), np.random.get_state()[1].tolist()],
        "torch_random": torch.get_rng_state().tolist(),
        "environment": [os.environ.get(key) for key in ("PYTHONHASHSEED", "THP_MEM_ALLOC_ENABLE")],
        "children": multiprocessing.active_children(),
    }


def test_interrupted_training_resumes_and_restores_process_state(
    shapes_directory, tmp_path, monkeypatch, caplog
):
    compute_losses = MPPolarMask.losses

    def interrupt_step(*arguments):
        signal.raise_signal(signal.SIGINT)  # as a notebook's stop button does
        return compute_losses(*arguments)

    monkeypatch.setattr(hooks, "plot_metrics", lambda _: None)
    monkeypatch.setattr(hooks, "_PROGRESS_LOG_SECONDS", 0)
    expected_state = capture_process_state()
    previous_threads = set(threading.enumerate())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as traceback_holder:
        patch.setattr(MPPolarMask, "losses", interrupt_step)
        train_model(
            shapes_directory / "val.json",
            output_directory=tmp_path,
            epochs=2,
            batch_size=2,
            image_size=64,
            device="cpu",
            config_file=shapes_directory / "tiny.yaml",
            overrides={"CUDNN_BENCHMARK": True, "DATALOADER.NUM_WORKERS": 1},
        )
    assert traceback_holder and capture_process_state() == expected_state
    assert read_checkpoint(tmp_path / "model_last.pth")["iteration"] == 0

    overrides = {"DATALOADER.NUM_WORKERS": 0}
    result = train_model(output_directory=tmp_path, resume=True, overrides=overrides)
    assert capture_process_state() == expected_state
    assert set(threading.enumerate()) <= previous_threads
    assert result.output_directory == tmp_path and not (tmp_path / ".lock").exists()
    assert "AP50" in result.metrics["segm"] and "Expected duration" in caplog.text
    cfg = get_config(tmp_path / "config.yaml")
    train_count = 6 - len(read_json(tmp_path / "inference/ground_truth.json")["images"])
    assert train_count == cfg.SOLVER.MAX_ITER  # 2 epochs at batch size 2
    assert f"Step 2 of {train_count}" in (tmp_path / "log.txt").read_text()
    assert cfg.INPUT.MIN_SIZE_TRAIN == (64,) and cfg.INPUT.MAX_SIZE_TEST == 64


def test_evaluation_agrees_with_metrics_of_finished_run(trained_run, shapes_directory, tmp_path):
    expected_state = capture_process_state()
    result = train_model(output_directory=trained_run, resume=True)
    metrics = evaluate_model(trained_run, shapes_directory / "val.json", output_directory=tmp_path)
    assert capture_process_state() == expected_state
    assert result.metrics["segm"]["AP"] > 5 and "crescent" in str(result)
    assert metrics["segm"]["AP"] == pytest.approx(result.metrics["segm"]["AP"], abs=0.5)
    assert metrics["summary"] == read_json(tmp_path / "report.json")["summary"]


def test_main_gpu_process_returns_its_metrics(trained_run, monkeypatch):
    def launch_one_process(function, *_, args):
        function(*pickle.loads(pickle.dumps(args)))

    monkeypatch.setattr(launching, "launch", launch_one_process)
    monkeypatch.setattr(launching, "torch", SimpleNamespace(cuda=Mock(device_count=lambda: 2)))
    result = train_model(output_directory=trained_run, resume=True, num_gpus=2)
    assert result.metrics["segm"]["AP"] > 5


def test_expected_duration_extrapolates_steps_after_the_first(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mp_polarmask")
    times = iter([0, 60, 62, 64, 66])  # The first step takes 60 s, and the others 2 s.
    monkeypatch.setattr(hooks, "time", SimpleNamespace(perf_counter=lambda: next(times)))
    hook = hooks.DurationHook()
    hook.trainer = SimpleNamespace(
        start_iter=100, max_iter=401, device=torch.device("cpu"), cfg=get_config("finetune")
    )
    hook.before_train()
    for step in range(100, 401):
        hook.trainer.iter = step
        hook.after_step()
    assert caplog.messages == ["Expected duration: about 11 min, for 301 steps of 2.00 s."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 0}, "--epochs takes an integer of at least 1, not 0"),
        ({"batch_size": 2.5}, "--batch-size takes an integer"),
        ({"image_size": 8}, "--image-size takes an integer of at least 32"),
        ({"device": "gpu"}, "--device gpu is not available. Available: cpu"),
        ({"device": "cuda:99"}, "--device cuda:99 is not available"),
        ({"epochs": 1, "eval_only": True}, "--eval-only takes neither"),
        ({"overrides": ["SEED"]}, "KEY VALUE pairs"),
        ({"config_file": "finetune", "parent_run": "run"}, "not both"),
    ],
)
def test_train_model_rejects_invalid_argument(arguments, message):
    with pytest.raises(UserError, match=message):
        train_model("labels.json", **arguments)


def test_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="imgsz"):
        train_model("labels.json", imgsz=640)


def test_inspect_dataset_returns_report(shapes_directory, capsys):
    path = shapes_directory / "val.json"
    result = inspect_dataset(path, images=shapes_directory / "images")
    assert result.report["instances"] == len(read_json(path)["annotations"])
    assert result.is_trainable and str(result).startswith("6 images")
    assert not capsys.readouterr().out


def test_predict_files_summarizes_job_and_collapses_warnings(
    trained_run, sample_image_path, tmp_path, caplog
):
    stack_paths = [tmp_path / f"stack_{index}.tif" for index in range(3)]
    for path in stack_paths:
        tifffile.imwrite(path, np.zeros((2, 32, 32), np.uint8))
    results_path = tmp_path / "results.json"
    summary = predict_files(trained_run, [sample_image_path, *stack_paths], results=results_path)
    assert summary.image_count == 7 and summary.output_paths == [results_path]
    assert sum(summary.object_counts.values()) == len(read_json(results_path)) > 0
    assert len(caplog.messages) == 2 and "3 warnings like" in caplog.messages[1]


def test_predict_files_raises_after_readable_inputs(trained_run, sample_image_path, tmp_path):
    inputs = [tmp_path / "missing.png", sample_image_path]
    with pytest.raises(ResultError, match="1 input failed") as raised:
        predict_files(trained_run, inputs, results=tmp_path / "results.csv")
    summary = raised.value.result
    assert summary.image_count == len(summary.errors) == 1
    assert summary.output_paths == [tmp_path / "results.partial.csv"]


def test_interrupted_predict_files_keeps_partial_results(
    trained_run, shapes_directory, tmp_path, monkeypatch
):
    process_task = PredictionJob.process_task

    def interrupt_after_task(job, task):
        process_task(job, task)
        raise KeyboardInterrupt

    monkeypatch.setattr(PredictionJob, "process_task", interrupt_after_task)
    with pytest.raises(KeyboardInterrupt):
        predict_files(trained_run, shapes_directory / "images", results=tmp_path / "results.csv")
    assert [path.name for path in tmp_path.glob("*.csv")] == ["results.partial.csv"]


def test_image_size_sets_network_input(trained_run, sample_image_path, tmp_path, monkeypatch):
    input_sizes = []
    monkeypatch.setattr(
        PredictionJob,
        "process_task",
        lambda job, _: input_sizes.append(
            job.predictor.scale_selector.tiler.training_scale.compute_input_size((50, 100))
        ),
    )
    arguments = {"output_directory": tmp_path, "image_size": 192}
    predict_files(trained_run, sample_image_path, **arguments)
    assert input_sizes == [(96, 192)]
    with pytest.raises(UserError, match="trained on crops"):
        predict_files(trained_run, sample_image_path, overrides={"INPUT.CROP_ZOOM": 2}, **arguments)
