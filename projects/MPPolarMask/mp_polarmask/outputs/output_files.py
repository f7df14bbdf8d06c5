"""Overwrite protection: a command replaces only files that it generated and that are unmodified.

A format such as CSV cannot carry a marker, so each directory's manifest lists the generated files.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..atomic_write import reserve_temporary_path
from ..errors import UserError
from ..manifest import MANIFEST_NAME, format_manifest_entry, read_manifest


class OutputFiles:
    """Writes one kind of output file atomically, and records each file in the manifest.

    Args:
        kind: stored in the manifest. A generated file is replaced only by one of the same kind, so
            that a result table never replaces annotations.
        overwrite: whether to also replace untracked files.
        inputs: files that are never replaced, even with `overwrite`.
    """

    def __init__(self, kind: str, overwrite: bool = False, inputs: Iterable[Path] = ()) -> None:
        self.kind = kind
        self.overwrite = overwrite
        self.inputs = {path.resolve() for path in inputs}
        self._manifests: dict[Path, set[str]] = {}

    def is_generated(self, path: Path) -> bool:
        """Whether the manifest lists `path` with this kind and with its current content."""
        manifest = self._load_manifest(path.parent)
        return (
            bool(manifest)
            and path.is_file()
            and format_manifest_entry(self.kind, path.name, path) in manifest
        )

    def is_untracked(self, path: Path) -> bool:
        return path.exists() and not self.is_generated(path)

    def check_writable(self, path: Path) -> None:
        """Raise `UserError` if `path` is an input, a directory, or a protected untracked file."""
        if path.resolve() in self.inputs:
            raise UserError(f"Writing {path} would overwrite an input. Choose another name.")
        if path.is_dir():
            raise UserError(f"{path} is a directory. Choose another name.")
        if not self.overwrite and self.is_untracked(path):
            raise UserError(
                f"{path} exists, and this command did not write it, or it was modified since. "
                "Choose another name, or add --overwrite (in Python, overwrite=True)."
            )

    @contextmanager
    def write_atomically(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path to write to. It is renamed to `path` unless the block raises."""
        self.check_writable(path)
        with reserve_temporary_path(path) as temporary_path:
            yield temporary_path
            self._commit_file(temporary_path, path)

    def commit_result(self, temporary_path: Path, path: Path, is_complete: bool) -> Path:
        """Rename `temporary_path`, and return its new path.

        A complete result becomes `path`, and the partial file of an earlier attempt is deleted. An
        incomplete result becomes NAME.partial.EXT, and an existing `path` is kept.
        """
        partial_path = self._find_partial_path(path)
        if not is_complete:
            self._commit_file(temporary_path, partial_path)
            return partial_path
        self._commit_file(temporary_path, path)
        partial_path.unlink(missing_ok=True)
        return path

    def _commit_file(self, temporary_path: Path, path: Path) -> None:
        # The entry is written first, so that a crash never leaves a generated file untracked.
        entry = format_manifest_entry(self.kind, path.name, temporary_path)
        manifest = self._load_manifest(path.parent)
        if entry not in manifest:
            manifest.add(entry)
            with (path.parent / MANIFEST_NAME).open("a") as file:
                file.write(f"\n{entry}")
        temporary_path.replace(path)

    def _find_partial_path(self, path: Path) -> Path:
        """Return the first of NAME.partial.EXT, NAME.partial_2.EXT, ... that may be replaced."""
        partial_path = path.with_suffix(f".partial{path.suffix}")
        numbers = itertools.count(2)
        while self.is_untracked(partial_path) or partial_path.resolve() in self.inputs:
            partial_path = path.with_suffix(f".partial_{next(numbers)}{path.suffix}")
        return partial_path

    def _load_manifest(self, directory: Path) -> set[str]:
        if directory not in self._manifests:
            self._manifests[directory] = set(read_manifest(directory))
        return self._manifests[directory]
