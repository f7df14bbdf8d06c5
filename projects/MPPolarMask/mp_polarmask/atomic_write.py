"""Atomic file writes: a file is replaced only after its new content is complete and on disk."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TEMPORARY_FILE_PATTERN = ".mp-polarmask-*.draft"


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a unique hidden path in the directory of `path`, which is created if necessary.

    On exit, the temporary file is deleted unless the caller has renamed it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8)))
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes_atomically(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to a temporary file, sync it to disk, and rename it to `path`."""
    with reserve_temporary_path(path) as temporary_path:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
