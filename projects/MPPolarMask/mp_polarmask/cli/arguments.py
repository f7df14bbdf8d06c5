"""Arguments that are common to several subcommands.

The `dest` of each flag is the name of its parameter in `api/`, which also has the defaults.
"""

import argparse
from typing import Any

from ..data.datasets.options import BOX_MODES, SHAPE_MODES, UNPAIRED_MODES

type ArgumentGroup = argparse._ActionsContainer


def get_keyword_arguments(arguments: argparse.Namespace, *excluded_names: str) -> dict[str, Any]:
    """Return the values of the flags that were given, by parameter name."""
    return {
        name: value
        for name, value in vars(arguments).items()
        if value is not None and name not in excluded_names
    }


def set_usage(parser: argparse.ArgumentParser, usage: str, *examples: str) -> None:
    """Set the usage line, and the examples that end the help page. Both omit the command's name."""
    parser.usage = f"%(prog)s {usage}"
    parser.epilog = "\n".join(["examples:", *(f"  %(prog)s {example}" for example in examples)])


def add_model_arguments(parser: argparse.ArgumentParser) -> ArgumentGroup:
    group = parser.add_argument_group("model")
    add_source = group.add_mutually_exclusive_group().add_argument
    add_source(
        "--model", metavar="RUN", help="a run, checkpoint or ONNX file (default: the bundled model)"
    )
    add_source(
        "--config-file", dest="model", metavar="F", help="a config; set MODEL.WEIGHTS with --opts"
    )
    add = group.add_argument
    add("--threshold", type=float, metavar="T", help="minimum score (default: best validation F1)")
    add_image_size_argument(group, "the run's")
    add_overrides_argument(group)
    return group


def add_overrides_argument(group: ArgumentGroup) -> None:
    group.add_argument(
        "--opts",
        dest="overrides",
        nargs="+",
        action="extend",
        metavar="KEY VALUE",
        help="config overrides",
    )


def add_image_size_argument(group: ArgumentGroup, default: str) -> None:
    help_text = f"longest input edge (default: {default})"
    group.add_argument("--image-size", type=int, metavar="N", help=help_text)


def add_device_argument(group: ArgumentGroup) -> None:
    help_text = "cpu, cuda or cuda:N (default: a GPU if present)"
    group.add_argument("--device", metavar="NAME", help=help_text)


def add_prediction_arguments(group: ArgumentGroup) -> None:
    add_device_argument(group)
    add = group.add_argument
    add("--precision", metavar="P", help="float32, float16 or bfloat16 (default: fastest)")
    add(
        "--tile",
        metavar="auto|off|PIXELS",
        help="PIXELS: the edge of a square that is scaled to the size of a training image",
    )


def add_output_directory_argument(group: ArgumentGroup, help_text: str) -> None:
    group.add_argument("--output", dest="output_directory", metavar="DIRECTORY", help=help_text)


def add_overwrite_argument(group: ArgumentGroup) -> None:
    help_text = "also replace files of other programs, except inputs"
    group.add_argument("--overwrite", action="store_true", help=help_text)


def add_reader_arguments(parser: argparse.ArgumentParser, has_box_modes: bool = True) -> None:
    add = parser.add_argument_group("ambiguous labels").add_argument
    add(
        "--shapes",
        choices=SHAPE_MODES,
        metavar="MODE",
        help="as-drawn: each mask value or box is an object. connected: values are classes, and "
        "each connected region is an object",
    )
    add(
        "--unpaired",
        choices=UNPAIRED_MODES,
        metavar="MODE",
        help="background or skip, for images without labels. Both skip labels without an image",
    )
    add(
        "--mask-values",
        metavar="ITEMS",
        help="comma-separated: plain, soft, class-instance, background=VALUE, ignore=VALUE",
    )
    add("--class-attribute", metavar="NAME", help="the VIA attribute with the class, or none")
    if has_box_modes:
        help_text = "segment (with SAM) or ignore, for objects with only a box"
        add("--boxes", choices=BOX_MODES, metavar="MODE", help=help_text)
