"""The flags and help pages of all commands."""

import argparse
import inspect
import shlex
from importlib import import_module

import pytest
from helpers import MODEL, run_cli

import mp_polarmask
from mp_polarmask.api.options import ReaderArguments
from mp_polarmask.cli import COMMANDS

FUNCTION_NAMES = {
    "train": "train_model",
    "predict": "predict_files",
    "evaluate": "evaluate_model",
    "inspect": "inspect_dataset",
    "annotate": "annotate_boxes",
    "export": "export_model",
}


def build_parser(command):
    parser = argparse.ArgumentParser()
    import_module(f"mp_polarmask.cli.{command}").add_arguments(parser)
    return parser


@pytest.mark.parametrize("command", COMMANDS)
def test_flags_equal_parameters_of_function(command):
    function = getattr(mp_polarmask, FUNCTION_NAMES[command])
    parameter_names = set(inspect.signature(function).parameters)
    if "reader_arguments" in parameter_names:
        parameter_names ^= {"reader_arguments", *ReaderArguments.__optional_keys__}
    flag_names = {action.dest for action in build_parser(command)._actions}
    if command == "annotate":  # It always segments boxes.
        parameter_names.remove("boxes")
    assert flag_names - {"help", "json"} == parameter_names


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_has_valid_examples(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        run_cli(command, "--help")
    help_text = capsys.readouterr().out
    assert len(help_text.splitlines()) <= 70
    examples = help_text.split("examples:\n")[1].splitlines()
    assert examples
    for example in examples:
        build_parser(command).parse_args(shlex.split(example)[2:])


@pytest.mark.parametrize(
    "command_line",
    [
        "train --output a OUTPUT_DIR b",
        "train --epochs 2 SOLVER.EPOCHS 3",
        "train --epochs 2 SOLVER.MAX_ITER 3",
        "train --batch-size 2 SOLVER.IMS_PER_BATCH 3",
        "train --image-size 64 INPUT.MAX_SIZE_TRAIN 96",
        "train --image-size 64 INPUT.MIN_SIZE_TRAIN (96,)",
        "train --device cpu MODEL.DEVICE cuda",
        "train --data a.json DATASETS.TRAIN_JSON b.json",
        "train --shapes connected DATASETS.SHAPES as-drawn",
        f"evaluate --threshold 0.5 --opts {MODEL}.SCORE_THRESH_TEST 0.6",
        "evaluate --image-size 64 --opts INPUT.MIN_SIZE_TEST 96",
    ],
)
def test_flag_conflicts_with_override(command_line, capsys):
    argv = command_line.split()
    assert run_cli(*argv) == 1
    assert f"{argv[1]} conflicts with {argv[-2]} {argv[-1]}" in capsys.readouterr().err
