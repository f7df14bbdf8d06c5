"""Writes label images as TIFF, with a page for each page or frame of the input."""

from pathlib import Path
from typing import Any

import numpy as np


class LabelImageWriter:
    """Creates the file at the first page."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: Any = None

    def write_page(self, labels: np.ndarray) -> None:
        import tifffile

        self._file = self._file or tifffile.TiffWriter(self._path)
        self._file.write(
            labels,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 1},
            metadata=None,
        )

    def close(self) -> None:
        if self._file:
            self._file.close()
