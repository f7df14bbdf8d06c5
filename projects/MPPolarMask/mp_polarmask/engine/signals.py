"""Handles SIGINT (Ctrl-C) and SIGTERM (a job scheduler)."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A launcher forwards a SIGINT that the terminal has already delivered within this time.
_DUPLICATE_SIGNAL_SECONDS = 1.0


@contextmanager
def handle_stop_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Install `handler` for SIGINT and SIGTERM while the context is active.

    Does nothing outside the main thread, where Python cannot install signal handlers.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = _STOP_SIGNALS if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


class StopRequest:
    """A signal handler that only records the first signal, so that the current step completes.

    A second SIGINT raises `KeyboardInterrupt` immediately.
    """

    def __init__(self) -> None:
        self._request_time: float | None = None

    @property
    def is_set(self) -> bool:
        return self._request_time is not None

    def __call__(self, signal_number: int, _frame: FrameType | None) -> None:
        if self._request_time is None:
            self._request_time = time.monotonic()
            return
        is_duplicate = time.monotonic() - self._request_time <= _DUPLICATE_SIGNAL_SECONDS
        if signal_number == signal.SIGINT and not is_duplicate:
            raise KeyboardInterrupt
