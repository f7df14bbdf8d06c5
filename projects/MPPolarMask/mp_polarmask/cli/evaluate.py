"""The `evaluate` subcommand, which calls `evaluate_model`."""

import argparse
from pathlib import Path

from tabulate import tabulate

from ..api.evaluation import DEFAULT_REPORT_DIRECTORY, evaluate_model
from ..evaluation.evaluator import MODEL_LABELLED_NOTICE
from ..evaluation.report.writer import REPORT_HTML_FILE
from .arguments import (
    add_model_arguments,
    add_output_directory_argument,
    add_overwrite_argument,
    add_prediction_arguments,
    add_reader_arguments,
    get_keyword_arguments,
    set_usage,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    set_usage(
        parser,
        "[--model RUN] [--data PATH ...] [options]",
        "--model output/mine --data test_labels --output report",
    )
    group = parser.add_argument_group("data and report")
    add = group.add_argument
    add(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="labels (default: the run's validation data)",
    )
    add("--images", metavar="DIRECTORY", help="their images, if elsewhere")
    add_output_directory_argument(group, "for the report (default: %(default)s)")
    parser.set_defaults(output_directory=DEFAULT_REPORT_DIRECTORY)
    add_overwrite_argument(group)
    add_prediction_arguments(add_model_arguments(parser))
    add_reader_arguments(parser)


def run_command(arguments: argparse.Namespace) -> int:
    metrics = evaluate_model(**get_keyword_arguments(arguments))
    print(tabulate([metrics["summary"]], "keys", floatfmt=".2f"))
    if mask_count := metrics["summary"].get("model_labelled"):
        print(f"\n{MODEL_LABELLED_NOTICE.format(mask_count)}")
    print(f"\nWrote {Path(arguments.output_directory, REPORT_HTML_FILE)}.")
    return 0
