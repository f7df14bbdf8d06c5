"""The `train` subcommand, which calls `train_model`."""

import argparse
from functools import partial

from ..api.training import train_model
from ..config.finetuning import DEFAULT_CONFIG_NAME
from .arguments import (
    add_device_argument,
    add_image_size_argument,
    add_output_directory_argument,
    add_overwrite_argument,
    add_reader_arguments,
    get_keyword_arguments,
    set_usage,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_usage(
        parser,
        "--data PATH [options] [KEY VALUE ...]",
        "--data my_labels --output output/mine --epochs 20",
        "--resume --output output/mine",
    )
    add = partial(parser.add_argument_group("data").add_argument, action="append", metavar="PATH")
    add("--data", "--train-json", help="labels: a file, directory or zip; repeat to merge")
    add("--images", "--train-images", help="their images, if elsewhere: once, or once per --data")
    add("--val-data", "--val-json", help="validation labels (default: a split of --data)")
    add("--val-images", help="their images, if elsewhere")

    group = parser.add_argument_group("training")
    add = partial(group.add_argument, type=int, metavar="N")
    add("--epochs", help="passes over the data (default: chosen from it)")
    add("--batch-size", help="images per step, on all GPUs together")
    add_image_size_argument(group, "chosen from the data")
    add_device_argument(group)
    add_source = group.add_mutually_exclusive_group().add_argument
    add_source(
        "--config-file",
        metavar="F",
        help=f"a YAML file or built-in name (default: {DEFAULT_CONFIG_NAME})",
    )
    add_source(
        "--from", dest="parent_run", metavar="RUN", help="start from a run's config and weights"
    )
    group.add_argument(
        "overrides", nargs="*", metavar="KEY VALUE", help="other config keys, such as SEED 1"
    )

    group = parser.add_argument_group("run")
    add_output_directory_argument(group, "for the config, checkpoints and report")
    group.add_argument("--resume", action="store_true", help="continue the run in --output")
    group.add_argument(
        "--eval-only", action="store_true", help="validate the run's weights, or MODEL.WEIGHTS"
    )
    add_overwrite_argument(group)
    add_reader_arguments(parser)

    add = partial(parser.add_argument_group("several GPUs").add_argument, metavar="N")
    add("--num-gpus", type=int, help="GPUs per machine (default: 1)")
    add("--num-machines", type=int, help="the number of machines (default: 1)")
    add("--machine-rank", type=int, help="this machine's index (default: 0)")
    add("--dist-url", metavar="URL", help="tcp://HOST:PORT of the machine with rank 0")


def run_command(arguments: argparse.Namespace) -> int:
    result = train_model(**get_keyword_arguments(arguments))
    if result.metrics:
        print(result)
    return 0
