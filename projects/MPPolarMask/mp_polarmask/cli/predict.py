"""The `predict` subcommand, which calls `predict_files`."""

import argparse

from ..api.prediction import predict_files
from .arguments import (
    add_model_arguments,
    add_output_directory_argument,
    add_overwrite_argument,
    add_prediction_arguments,
    get_keyword_arguments,
    set_usage,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_usage(
        parser,
        "[--model RUN] --input PATH ... [options]",
        "--model output/mine --input images --output drawn",
        "--input clip.mp4 --track --results tracks.csv",
    )
    input_group = parser.add_argument_group("input")
    add_source = input_group.add_mutually_exclusive_group(required=True).add_argument
    add_source(
        "--input",
        dest="inputs",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="images, videos, globs or directory trees",
    )
    add_source(
        "--webcam", nargs="?", const=0, type=int, metavar="N", help="record camera N until Ctrl-C"
    )
    add_prediction_arguments(add_model_arguments(parser))

    group = parser.add_argument_group("outputs")
    add_output_directory_argument(group, "for visualizations (default: output/predictions)")
    add = group.add_argument
    add("--results", action="append", metavar="F", help="a table (.csv) or COCO results (.json)")
    add("--counts", metavar="F.csv", help="the number of objects by image and class")
    add("--labels", metavar="DIRECTORY", help="for label images, whose values are object_id")
    add("--dataset", metavar="PATH", help="labels: COCO .json, YOLO .yaml or labelme directory")
    add("--pixels-per-unit", type=float, metavar="N", help="also give lengths and areas in units")
    add_overwrite_argument(group)

    add = parser.add_argument_group("objects").add_argument
    add("--classes", nargs="+", action="extend", metavar="NAME", help="keep only these classes")
    add("--min-area", type=float, metavar="N", help="drop objects of fewer pixels")
    add("--exclusive", action="store_true", help="assign overlapping pixels to the highest score")

    add = parser.add_argument_group("video").add_argument
    add("--track", action="store_true", help="track objects through each video or stack of pages")

    add = parser.add_argument_group("drawing").add_argument
    add("--no-captions", dest="captions", action="store_false", help="omit class names and scores")
    add("--rays", action="store_true", help="draw the centres and their rays")
    add("--embedding", action="store_true", help="colour pixels by the mask head's embedding")


def run_command(arguments: argparse.Namespace) -> int:
    print(predict_files(**get_keyword_arguments(arguments)))
    return 0
