import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import torch
from helpers import ROOT

from mp_polarmask import Predictor
from mp_polarmask.checkpoint.model_loading import BUNDLED_MODEL_DIRECTORY, load_checkpoint
from mp_polarmask.checkpoint.serialization import read_checkpoint, write_packed_checkpoint
from mp_polarmask.cli import main

PORTRAIT = Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")


def test_bundled_model_detects_only_the_person():
    predictor = Predictor()
    images = [PORTRAIT, np.full((200, 300), 200, np.uint8)]
    portrait, empty = (prediction["instances"] for prediction in predictor(images))
    assert [predictor.class_names[index] for index in portrait.pred_classes] == ["person"]
    assert portrait.pred_masks[0, 220, 260] and not portrait.pred_masks[0, 60, 480]
    assert len(empty) == 0


def test_prediction_with_cached_weights_makes_no_network_request():
    Predictor()  # It fills the cache.
    # A new process has no open connection to reuse. The audit hook exits before any name lookup or
    # connection, so a library cannot catch the failure and fall back to its cache.
    script = """
import os, sys

def exit_on_network_event(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        print(event, arguments, flush=True)
        os._exit(1)

sys.addaudithook(exit_on_network_event)
from mp_polarmask import Predictor
print(len(Predictor()(sys.argv[1])["instances"]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script, PORTRAIT], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "1\n"), result.stderr


def test_predict_without_model_logs_use_of_bundled_model(tmp_path, capsys):
    assert main(["predict", "--input", str(PORTRAIT), "--output", str(tmp_path)]) == 0
    assert "bundled model" in capsys.readouterr().err and (tmp_path / PORTRAIT.name).exists()


def test_quickstart_example_runs_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        runpy.run_path(ROOT / "examples/first_picture.py", run_name="__main__")
    assert [path.name for path in tmp_path.glob("output/demo/*.jpg")] == [PORTRAIT.name]


def test_copy_of_packed_weights_loads_with_classes_and_frozen_vit(tmp_path):
    path = shutil.copy(BUNDLED_MODEL_DIRECTORY / "model_final.safetensors", tmp_path)
    stored, loaded = read_checkpoint(path), load_checkpoint(path)
    assert loaded["class_names"] == ["person"]
    frozen_key = "backbone.bottom_up.vit.blocks.0.attn.qkv.weight"
    assert frozen_key in loaded["model"].keys() - stored["model"].keys()
    write_packed_checkpoint(tmp_path / "copy.safetensors", stored)
    copy = read_checkpoint(tmp_path / "copy.safetensors")
    torch.testing.assert_close(copy.pop("model"), stored.pop("model"), rtol=0, atol=0)
    assert copy == stored
