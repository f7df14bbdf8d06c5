"""Logging setup. The console shows this package's records, and the log file Detectron2's too."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

_PACKAGE_LOGGER = logging.getLogger("mp_polarmask")
_DETECTRON2_LOGGER = logging.getLogger("detectron2")
_LOGGERS = (_PACKAGE_LOGGER, _DETECTRON2_LOGGER)
_SILENCED_LOGGER_NAMES = ("timm", "torch.onnx")  # The code that calls them raises their levels.


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)  # Redraws progress bars below the message.


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the checkpoint write that fails.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


def log_to_console(is_main_process: bool = True) -> None:
    """Write this package's records to stderr, and discard Detectron2's.

    Args:
        is_main_process: if False, only errors are written.
    """
    _PACKAGE_LOGGER.setLevel(logging.INFO if is_main_process else logging.ERROR)
    _PACKAGE_LOGGER.handlers = [_ConsoleHandler()]
    _DETECTRON2_LOGGER.handlers = [logging.NullHandler()]
    for logger in _LOGGERS:
        logger.propagate = False


@contextmanager
def restore_loggers() -> Iterator[None]:
    """On exit, restore the level, handlers and propagation of each logger that we configure."""
    loggers = [*_LOGGERS, *map(logging.getLogger, _SILENCED_LOGGER_NAMES)]
    states = [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers]
    try:
        yield
    finally:
        for logger, (level, handlers, propagate) in zip(loggers, states):
            logger.setLevel(level)
            logger.handlers = handlers
            logger.propagate = propagate


@contextmanager
def log_to_console_by_default() -> Iterator[None]:
    """As `log_to_console` while the context is active, but keep a caller's levels and handlers."""
    with restore_loggers():
        _PACKAGE_LOGGER.setLevel(_PACKAGE_LOGGER.level or logging.INFO)
        if not _PACKAGE_LOGGER.hasHandlers():
            _PACKAGE_LOGGER.addHandler(_ConsoleHandler())
        if not (_DETECTRON2_LOGGER.handlers or _DETECTRON2_LOGGER.level):
            _DETECTRON2_LOGGER.addHandler(logging.NullHandler())
            _DETECTRON2_LOGGER.propagate = False
        yield


@contextmanager
def collapse_repeated_warnings() -> Iterator[None]:
    """Pass only the first warning with each format string, and count the others on exit."""
    first_messages: dict[str, str] = {}
    counts: Counter[str] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        first_messages.setdefault(record.msg, record.getMessage())
        counts[record.msg] += 1
        return counts[record.msg] == 1

    # A logger's filters do not apply to the records of its descendants.
    names = [name for name in logging.root.manager.loggerDict if name.startswith("mp_polarmask.")]
    for name in names:
        logging.getLogger(name).addFilter(is_new)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(is_new)
        for template, count in counts.items():
            if count > 1:
                first_sentence = first_messages[template].split(". ")[0].removesuffix(".")
                _PACKAGE_LOGGER.warning('There were %d warnings like "%s".', count, first_sentence)


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Append this package's and Detectron2's records to `path` while the context is active."""
    handler = _FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(name)s: %(message)s"))
    try:
        with restore_loggers():
            for logger in _LOGGERS:
                logger.setLevel(logger.level or logging.INFO)
                logger.addHandler(handler)
            yield
    finally:
        with suppress(OSError):
            handler.close()
