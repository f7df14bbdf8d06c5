"""The `export` subcommand, which calls `export_model`."""

import argparse

from ..api.export import export_model
from .arguments import add_model_arguments, add_overwrite_argument, get_keyword_arguments, set_usage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_usage(
        parser, "[--model RUN] --output F.onnx [options]", "--model output/mine --output model.onnx"
    )
    add_model_arguments(parser)
    group = parser.add_argument_group("ONNX file")
    add = group.add_argument
    add("--output", dest="output_path", required=True, metavar="F.onnx", help="the file to write")
    add("--size", metavar="WIDTHxHEIGHT", help="accept only images of this size (default: any)")
    add("--int8", action="store_true", help="quantize the convolutions to int8")
    add(
        "--images",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="for verification and calibration (default: the run's training images)",
    )
    add_overwrite_argument(group)


def run_command(arguments: argparse.Namespace) -> int:
    print(export_model(arguments.model, **get_keyword_arguments(arguments, "model")))
    return 0
