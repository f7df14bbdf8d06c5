"""Stopping, resuming and extending a run."""

import errno
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import time

import pytest
import torch
from helpers import MODEL, ROOT, make_box_polygon, read_json, run_cli, save_json

from mp_polarmask import Predictor, UserError, get_config
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.checkpoint.serialization import read_checkpoint
from mp_polarmask.engine import hooks
from mp_polarmask.engine.training import train
from mp_polarmask.modeling import MPPolarMask

pytestmark = pytest.mark.usefixtures("without_plots")

AUTO_SIZES = ["INPUT.MIN_SIZE_TRAIN", "()", "INPUT.MIN_SIZE_TEST", -1, "INPUT.MAX_SIZE_TEST", -1]


@pytest.fixture
def run_copy(trained_run, tmp_path):
    return RunDirectory(shutil.copytree(trained_run, tmp_path / "copy"))


def resume_run(run_directory, *settings, options=()):
    return run_cli("train", "--resume", *options, "OUTPUT_DIR", run_directory.path, *settings)


def load_threshold(model_path):
    return Predictor(model_path).cfg.MODEL.MP_POLARMASK.SCORE_THRESH_TEST


def read_input_sizes(run_directory):
    input_cfg = get_config(run_directory.config).INPUT
    return *input_cfg.MIN_SIZE_TRAIN, input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST


def run_train_net(arguments, stderr_path):
    """Run train_net.py as the leader of a new process group."""
    os.setsid()
    with stderr_path.open("w") as stderr_file:
        os.dup2(stderr_file.fileno(), sys.stderr.fileno())
    sys.argv[1:] = map(str, arguments)
    runpy.run_path(ROOT / "projects/MPPolarMask/train_net.py", run_name="__main__")


@pytest.fixture
def start_train_net():
    """A function that calls `run_train_net` in a new process, which is killed after the test."""
    context = multiprocessing.get_context("forkserver")
    # The imports take longer than the training, so the fork server does them once for all tests.
    context.set_forkserver_preload(["mp_polarmask.cli.train", "timm", "torch.utils.tensorboard"])
    processes = []

    def start_process(arguments, stderr_path):
        stderr_path.touch()
        process = context.Process(target=run_train_net, args=(arguments, stderr_path))
        process.start()
        processes.append(process)
        return process

    yield start_process
    for process in processes:
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)


def wait_for_file(path, process, timeout):
    """Return whether `path` exists before `process` exits and `timeout` seconds pass."""
    deadline = time.monotonic() + timeout
    while not path.exists() and process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.exists()


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_run_resumes_after_signal(start_train_net, train_argv, tmp_path, capsys, stop_signal):
    run_directory = RunDirectory(tmp_path / "run")
    stderr_path = tmp_path / "stderr.txt"
    settings = ["SOLVER.MAX_ITER", 22, "SOLVER.CHECKPOINT_PERIOD", 4, "SOLVER.IMS_PER_BATCH", 2]
    settings += ["DATALOADER.NUM_WORKERS", 1, "OUTPUT_DIR", run_directory.path]
    process = start_train_net([*train_argv[1:], *settings], stderr_path)
    assert wait_for_file(run_directory.last, process, timeout=300), stderr_path.read_text()
    os.killpg(process.pid, signal.SIGSTOP)
    assert run_cli(*train_argv, "--resume", *settings) == 1
    assert "Another training is running" in capsys.readouterr().err
    os.killpg(process.pid, stop_signal)  # Terminals and schedulers signal the loader's worker too.
    if stop_signal != signal.SIGKILL:
        os.killpg(process.pid, signal.SIGCONT)
    process.join(timeout=60)
    assert not run_directory.final.exists()
    if stop_signal == signal.SIGKILL:
        assert process.exitcode == -signal.SIGKILL
    else:
        assert process.exitcode == 130
        assert "Saved step" in stderr_path.read_text()
    with run_directory.metrics.open("a") as metrics_file:
        metrics_file.write('{"iteration": ')  # a line that a crash has truncated

    assert resume_run(run_directory) == 0
    optimizer_state = read_checkpoint(run_directory.last)["optimizer"]["state"]
    assert {int(state["step"]) for state in optimizer_state.values()} == {22}
    metrics = run_directory.read_metrics()
    assert [entry["iteration"] for entry in metrics] == [19, 21]
    assert metrics[-1]["lr"] < 1e-4
    assert run_directory.final.exists()


def test_full_disk_keeps_last_checkpoint(train_argv, tmp_path, monkeypatch, capsys):
    run_directory = RunDirectory(tmp_path)

    def raise_after_first_checkpoint(_):
        if run_directory.last.exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_after_first_checkpoint)
        assert run_cli(*train_argv, "SOLVER.CHECKPOINT_PERIOD", 1, "OUTPUT_DIR", tmp_path) == 1
    assert "No space" in capsys.readouterr().err
    assert read_checkpoint(run_directory.last)["iteration"] == 0
    assert not list(tmp_path.glob(".*"))
    assert resume_run(run_directory) == 0


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("SOLVER.OPTIMIZER", "sgd", "must keep its SOLVER.OPTIMIZER"),
        (f"{MODEL}.NUM_RAYS", 8, "head.regress"),
    ],
)
def test_resume_rejects_other_optimizer_or_architecture(run_copy, capsys, key, value, message):
    original_config = run_copy.config.read_bytes()
    assert resume_run(run_copy, "SOLVER.MAX_ITER", 251, key, value) == 1
    assert message in capsys.readouterr().err
    assert run_copy.config.read_bytes() == original_config


def test_checkpoints_keep_their_thresholds_unless_config_sets_one(run_copy):
    validations = [entry for entry in run_copy.read_metrics() if "segm/AP" in entry]
    best_validation = max(validations, key=lambda entry: entry["segm/AP"])
    final_threshold = validations[-1]["best_f1/threshold"]
    assert load_threshold(run_copy.path) == final_threshold
    assert load_threshold(run_copy.best) == best_validation["best_f1/threshold"]

    best_checkpoint = torch.load(run_copy.best)
    best_checkpoint["settings"][f"{MODEL}.SCORE_THRESH_PREDICT"] = 0.123
    torch.save(best_checkpoint, run_copy.best)
    assert load_threshold(run_copy.best) == 0.123
    assert load_threshold(run_copy.path) == final_threshold

    config_text = run_copy.config.read_text()
    run_copy.config.write_text(config_text.replace(f"PREDICT: {final_threshold}", "PREDICT: 0.9"))
    assert load_threshold(run_copy.best) == load_threshold(run_copy.path) == 0.9


def test_resume_evaluates_best_checkpoint_on_changed_annotations(
    run_copy, shapes_directory, tmp_path
):
    options = []
    for split in ("train", "val"):
        dataset = read_json(shapes_directory / f"{split}.json")
        for annotation in dataset["annotations"]:
            left, top, width, height = annotation["bbox"]
            padded_box = make_box_polygon(left - 4, top - 4, left + width + 4, top + height + 4)
            annotation["segmentation"] = [padded_box]
        options += [f"--{split}-json", save_json(tmp_path / f"{split}.json", dataset)]
        options += [f"--{split}-images", shapes_directory / "images"]
    old_ap = max(entry.get("segm/AP", 0) for entry in run_copy.read_metrics())
    settings = ["SOLVER.MAX_ITER", 280, "SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR"]
    assert resume_run(run_copy, *settings, "TEST.EVAL_PERIOD", 0, options=options) == 0
    assert run_copy.read_metrics()[-1]["segm/AP"] < old_ap
    best_weights = read_checkpoint(run_copy.best)["model"]
    final_weights = read_checkpoint(run_copy.final)["model"]
    assert torch.equal(best_weights["head.classify.bias"], final_weights["head.classify.bias"])


def test_interrupted_extension_leaves_run_unfinished(run_copy, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    final_threshold = load_threshold(run_copy.path)
    monkeypatch.setattr(MPPolarMask, "losses", raise_interrupt)
    assert resume_run(run_copy, "SOLVER.MAX_ITER", 300) == 130
    with pytest.raises(UserError, match=r"unfinished.*model_earlier"):
        Predictor(run_copy.path)
    assert load_threshold(run_copy.earlier) == final_threshold


def test_resume_resolves_auto_selected_values_again(train_argv, tmp_path):
    run_directory = RunDirectory(tmp_path)
    schedule = ["SOLVER.MAX_ITER", 0, "SOLVER.EPOCHS", 0, "SOLVER.ITER_RANGE", "(1, 1)"]
    assert run_cli(*train_argv, *AUTO_SIZES, *schedule, "OUTPUT_DIR", tmp_path) == 0
    assert resume_run(run_directory, "SOLVER.ITER_RANGE", "(2, 2)", "INPUT.MAX_SIZE_TRAIN", 64) == 0
    assert read_input_sizes(run_directory) == (64, 64, 64)
    assert read_checkpoint(run_directory.last)["iteration"] == 1
    assert Predictor(run_directory.earlier).cfg.INPUT.MAX_SIZE_TEST == 96


def test_resume_keeps_user_set_values(train_argv, tmp_path):
    run_directory = RunDirectory(tmp_path)
    settings = ["INPUT.MIN_SIZE_TEST", 512, "INPUT.MAX_SIZE_TEST", 512]
    settings += ["TEST.DETECTIONS_PER_IMAGE", 100]
    settings += ["SOLVER.MAX_ITER", 1, f"{MODEL}.CANDIDATE_THRESH", 0.5]
    assert run_cli(*train_argv, *AUTO_SIZES, *settings, "OUTPUT_DIR", tmp_path) == 0
    assert resume_run(run_directory, "SOLVER.MAX_ITER", 2, "INPUT.MAX_SIZE_TRAIN", 64) == 0
    assert read_input_sizes(run_directory) == (64, 512, 512)
    assert Predictor(tmp_path).cfg.TEST.DETECTIONS_PER_IMAGE == 100


def test_validation_error_keeps_trained_weights(train_argv, tmp_path, monkeypatch, capsys):
    def raise_out_of_memory(*_):
        raise RuntimeError("out of memory")

    run_directory = RunDirectory(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(hooks, "evaluate_datasets", raise_out_of_memory)
        assert run_cli(*train_argv, "TEST.EVAL_PERIOD", 2, "OUTPUT_DIR", tmp_path) == 1
    assert "validation failed: out of memory" in capsys.readouterr().err
    expected_weight = read_checkpoint(run_directory.final)["model"]["head.classify.weight"]
    assert resume_run(run_directory) == 0
    assert "segm/AP" in run_directory.read_metrics()[-1]
    actual_weight = read_checkpoint(run_directory.final)["model"]["head.classify.weight"]
    assert torch.equal(actual_weight, expected_weight)


def test_resume_without_checkpoint_keeps_metrics(run_copy, capsys):
    original_metrics = run_copy.metrics.read_text()
    for path in run_copy.list_checkpoints():
        path.unlink()
    assert resume_run(run_copy) == 1
    assert "has no model_last.pth to resume from" in capsys.readouterr().err
    assert run_copy.metrics.read_text() == original_metrics

    first_line = original_metrics.splitlines(keepends=True)[0]  # before the first checkpoint
    run_copy.metrics.write_text(first_line)
    assert resume_run(run_copy, "SOLVER.MAX_ITER", 1) == 0
    assert (run_copy.path / "metrics_attempt_1.json").read_text() == first_line


@pytest.mark.parametrize("text", ["SEED: 1  # INITIAL_WEIGHTS: is not set", "[", ""])
def test_resume_keeps_config_that_training_did_not_write(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match="to resume from"):
        train(get_config("finetune_R_18", ["OUTPUT_DIR", tmp_path]), resume=True)
    assert (tmp_path / "config.yaml").read_text() == text
