"""The `mp-polarmask` command. A subcommand is a module with `add_arguments` and `run_command`.

It only parses arguments, calls its function in `api/`, and prints the result.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from ..engine.signals import handle_stop_signals
from ..errors import ResultError, UserError
from ..logger import log_to_console, restore_loggers

COMMANDS = {
    "train": "Train or evaluate a model on your labels.",
    "predict": "Segment images and videos.",
    "evaluate": "Write a model's error analysis as one HTML page.",
    "inspect": "Validate labels, and compute the mask IoU upper bound of each preset.",
    "annotate": "Make a mask for each box in your labels, with SAM.",
    "export": "Export a model as one ONNX file.",
}
_HelpFormatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=27)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand that `argv` (default: the process's arguments) selects.

    Returns:
        The exit status: the subcommand's, 1 after a `UserError` or `OSError`, or 130 after SIGINT
        or SIGTERM.
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser("mp-polarmask")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, formatter_class=_HelpFormatter
        )
        if name in argv[:1]:  # Import only the selected subcommand's module.
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    del arguments.command
    try:
        with restore_loggers(), handle_stop_signals(signal.default_int_handler):
            log_to_console()
            return module.run_command(arguments)
    except (UserError, OSError) as error:
        if isinstance(error, ResultError):
            print(error.result)
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
