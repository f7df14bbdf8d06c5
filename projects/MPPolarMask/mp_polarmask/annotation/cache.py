"""Stores each image's masks as soon as they exist, so that a job resumes after an interruption."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .segmenter import BoxMask


class MaskCache:
    """A directory with a JSON Lines file for each process. A line is `[key, masks]`."""

    def __init__(
        self, directory: Path, other_directories: Iterable[Path] = (), rank: int = 0
    ) -> None:
        """`other_directories` are only read. The entries that are used are copied from them."""
        self.path = directory / f"masks_{rank}.jsonl"
        self._entries = _read_entries([directory])
        self._other_entries = _read_entries(
            other for other in other_directories if other.resolve() != directory.resolve()
        )

    def find_masks(self, key: str) -> list[BoxMask] | None:
        if key not in self._entries and key in self._other_entries:
            self.add_masks(key, self._other_entries[key])
        return self._entries.get(key)

    def add_masks(self, key: str, masks: list[BoxMask]) -> None:
        self._entries[key] = masks
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            # The line break comes first, because a crash may have truncated the previous line.
            file.write(f"\n{json.dumps([key, masks], default=np.ndarray.tolist)}")


def _read_entries(directories: Iterable[Path]) -> dict[str, list[BoxMask]]:
    entries = {}
    for path in (path for directory in directories for path in directory.glob("masks_*.jsonl")):
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # A damaged entry is computed again.
                    key, masks = json.loads(line)
                    entries[key] = [BoxMask([*map(np.array, parts)], iou) for parts, iou in masks]
    return entries
