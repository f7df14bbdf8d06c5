"""The `inspect` subcommand, which calls `inspect_dataset`."""

import argparse
import json

from ..api.inspection import inspect_dataset
from .arguments import (
    add_overwrite_argument,
    add_reader_arguments,
    get_keyword_arguments,
    set_usage,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_usage(parser, "PATH [options]", "my_labels --draw-worst worst.png")
    add = parser.add_argument_group("data").add_argument
    add("data", metavar="PATH", help="labels: a file, directory or zip")
    add("--images", metavar="DIRECTORY", help="their images, if elsewhere")
    group = parser.add_argument_group("report")
    add = group.add_argument
    add("--json", action="store_true", help="print the report as JSON")
    add("--rays", type=int, metavar="N", help="rays per contour, a multiple of 4 (default: 36)")
    add("--draw-worst", metavar="F.png", help="draw the objects with the lowest IoU upper bound")
    add_overwrite_argument(group)
    add_reader_arguments(parser)


def run_command(arguments: argparse.Namespace) -> int:
    """Return 1 if a problem prevents training on the data set, and otherwise 0."""
    result = inspect_dataset(**get_keyword_arguments(arguments, "json"))
    print(json.dumps(result.report, indent=2) if arguments.json else result)
    return 0 if result.is_trainable else 1
