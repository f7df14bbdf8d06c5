"""An exclusive lock on a run directory."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..atomic_write import TEMPORARY_FILE_PATTERN
from ..errors import UserError

_LOCKING_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

logger = logging.getLogger(__name__)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, and delete the temporary files that a killed training left.

    This is a POSIX record lock: the kernel releases it if the process is killed, and forked data
    loader workers do not inherit it. A file system without locking causes only a warning. On exit,
    the lock file is deleted, and so is a newly created `directory` that is still empty.

    Raises:
        UserError: if another process holds the lock.
    """
    is_new_directory = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / ".lock"
    with lock_path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have deleted the file between `open` and `lockf`.
            can_proceed = os.path.samestat(os.fstat(file.fileno()), lock_path.stat())
        except OSError as error:
            can_proceed = error.errno in _LOCKING_UNSUPPORTED_ERRNOS
            if can_proceed:
                logger.warning("%s cannot be locked: start no second training in it.", directory)
        if not can_proceed:
            raise UserError(f"Another training is running in {directory}. Choose another --output.")
        for temporary_path in directory.glob(TEMPORARY_FILE_PATTERN):
            temporary_path.unlink(missing_ok=True)
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)
            if is_new_directory:
                with suppress(OSError):  # The directory is not empty.
                    directory.rmdir()
