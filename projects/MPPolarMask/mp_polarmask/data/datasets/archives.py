"""Extracts each zip archive once, into a cache directory."""

import hashlib
import logging
import os
import shutil
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from ...errors import UserError
from .naming import split_path

MAX_FILES, MAX_BYTES = 1_000_000, 200 << 30
# Masks compress a thousandfold, so only a large archive has a ratio limit.
MAX_RATIO, _MAX_BYTES_AT_ANY_RATIO = 100, 1 << 30

logger = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mp-polarmask")


def extract_archive(path: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            listing = ascii([(entry.filename, entry.CRC, entry.file_size) for entry in members])
            directory = (
                get_cache_directory() / f"zip-{hashlib.sha256(listing.encode()).hexdigest()[:16]}"
            )
            if not directory.is_dir():
                directory.parent.mkdir(parents=True, exist_ok=True)
                _check_members(path, members, shutil.disk_usage(directory.parent).free)
                logger.info("Unpacking %s into %s.", path, directory)
                _extract_members(archive, directory)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"Cannot unpack {path}: {error}") from error
    return directory


def _check_members(path: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    """zipfile reads no more of a member than its stated size."""
    size = sum(member.file_size for member in members)
    max_bytes = min(
        MAX_BYTES, max(MAX_RATIO * path.stat().st_size, _MAX_BYTES_AT_ANY_RATIO), free_bytes
    )
    if len(members) > MAX_FILES or size > max_bytes:
        raise UserError(
            f"{path} holds {len(members):,} files of {size:,} bytes, and the limit here is "
            f"{MAX_FILES:,} files of {max_bytes:,} bytes. Extract it, and name the directory."
        )
    for member in members:
        if ".." in split_path(member.filename) or member.filename.startswith(("/", "\\")):
            raise UserError(f"{path} is refused: {member.filename!r} lies outside its directory.")


def _extract_members(archive: zipfile.ZipFile, directory: Path) -> None:
    """The directory appears only when it is complete."""
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        content_directory = Path(temporary_directory, "content")
        content_directory.mkdir()
        for member in archive.infolist():
            if not member.flag_bits & 0x800:  # macOS writes UTF-8 without saying so.
                with suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")
            archive.extract(member, content_directory)
        try:
            content_directory.rename(directory)
        except OSError:
            if not directory.is_dir():  # Or another process was faster.
                raise
