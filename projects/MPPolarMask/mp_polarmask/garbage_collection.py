"""Pauses Python's cyclic garbage collector around code that allocates many objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable the collector in this process, and restore its previous state on exit.

    Its passes over millions of new objects can take longer than the code that creates them.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
