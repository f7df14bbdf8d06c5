"""Assigns each input the path of its visualization or label image."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

from .output_files import OutputFiles

VISUALIZATION_KIND = "drawing"  # the file kind in an output directory's manifest


class OutputDirectory:
    """Gives each input a distinct output path, which is the same on every run."""

    def __init__(
        self, path: Path, overwrite: bool, inputs: list[Path], kind: str = VISUALIZATION_KIND
    ) -> None:
        self.path = path
        self.files = OutputFiles(kind, overwrite, inputs)
        self._input_directories = {input_path.parent.resolve() for input_path in inputs}
        self._input_directories |= {input_path.parent for input_path in self.files.inputs}
        self._reserved_paths: set[str] = set()

    def reserve_path(self, stem: str, suffix: str, is_new: bool = False) -> Path:
        """`stem` may include directories. With `is_new`, earlier outputs are also kept."""
        for number in itertools.count(1):
            path = self.path / (f"{stem}_{number}{suffix}" if number > 1 else f"{stem}{suffix}")
            if str(path).casefold() in self._reserved_paths or path.resolve() in self.files.inputs:
                continue
            # In an input directory, any untracked file may be an original.
            is_in_input_directory = path.parent.resolve() in self._input_directories
            is_original = is_in_input_directory and self.files.is_untracked(path)
            if not is_original and not (is_new and path.exists()):
                break
        self.files.check_writable(path)
        self._reserved_paths.add(str(path).casefold())
        return path

    def save_image(self, rgb: np.ndarray, path: Path) -> None:
        save_image(rgb, path, self.files)


def save_image(rgb: np.ndarray, path: Path, files: OutputFiles) -> None:
    """Write PNG if that is the suffix of `path`, and otherwise JPEG."""
    image_format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    with files.write_atomically(path) as temporary_path:
        Image.fromarray(rgb).save(temporary_path, image_format, quality=92, compress_level=1)
