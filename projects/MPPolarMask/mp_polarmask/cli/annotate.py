"""The `annotate` subcommand, which calls `annotate_boxes`."""

import argparse

from ..api.annotation import annotate_boxes
from ..config.defaults import DEFAULT_SAM_MODEL
from .arguments import (
    add_device_argument,
    add_overrides_argument,
    add_overwrite_argument,
    add_reader_arguments,
    get_keyword_arguments,
    set_usage,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_usage(
        parser,
        "--data PATH --output F.json [options]",
        "--data my_boxes --output masks.json --contact-sheet review.png",
    )
    add = parser.add_argument_group("data").add_argument
    add("--data", required=True, metavar="PATH", help="labels with boxes: a file, directory or zip")
    add("--images", metavar="DIRECTORY", help="their images, if elsewhere")
    group = parser.add_argument_group("outputs")
    add = group.add_argument
    add("--output", required=True, metavar="F.json", help="COCO, with a mask for each box")
    add("--dataset", metavar="F.yaml|DIRECTORY", help="also YOLO or labelme, for correction")
    add("--contact-sheet", metavar="F.png", help="draw the least certain masks")
    add_overwrite_argument(group)
    group = parser.add_argument_group("model")
    help_text = f"a SAM or SAM 2, by hub name or directory (default: {DEFAULT_SAM_MODEL})"
    group.add_argument("--model", metavar="NAME", help=help_text)
    add_device_argument(group)
    add_overrides_argument(group)
    add_reader_arguments(parser, has_box_modes=False)


def run_command(arguments: argparse.Namespace) -> int:
    print(annotate_boxes(**get_keyword_arguments(arguments)))
    return 0
