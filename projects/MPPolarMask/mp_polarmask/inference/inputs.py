"""Finds the images and videos that a command names."""

import filecmp
import glob
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.image_io import IMAGE_SUFFIXES
from ..data.video_io import VIDEO_SUFFIXES, StreamUrl
from ..errors import UserError
from ..manifest import DATASET_KIND, LABEL_IMAGE_KIND, MANIFEST_NAME
from ..outputs.output_directory import VISUALIZATION_KIND
from ..outputs.output_files import OutputFiles

_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES

logger = logging.getLogger(__name__)


@dataclass
class Source:
    origin: Path | StreamUrl | int  # a file, a stream, or a camera's number
    name: str  # in the results: the path below the inputs' common directory
    stem: str  # of its visualization, with the directories below the one that was named

    @classmethod
    def from_argument(cls, source: str | os.PathLike[str] | int) -> "Source":
        """Takes one file, a stream's URL, or a camera's number."""
        if isinstance(source, int):
            return cls(source, "webcam", "webcam")
        if url := StreamUrl.from_text(source):
            return cls(url, "stream", "stream")
        path = Path(source).absolute()
        return cls(path, path.name, path.stem)

    @property
    def is_live(self) -> bool:
        """Whether Ctrl-C is its normal end, and it cannot be recorded again."""
        return not isinstance(self.origin, Path)

    @property
    def is_video(self) -> bool:
        return not isinstance(self.origin, Path) or self.origin.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(patterns: Sequence[str]) -> list[Source]:
    """Expand files, globs and directories, recursively, or take one stream's URL.

    A pattern that matches nothing is kept, to be reported with the other unreadable files.
    """
    if any(map(StreamUrl.from_text, patterns)):
        if len(patterns) > 1:
            raise UserError("A stream must be the only input.")
        return [Source.from_argument(patterns[0])]
    stems: dict[Path, str] = {}
    skipped: dict[Path, str] = {}
    for pattern in patterns:
        matches = dict(_match_pattern(pattern, skipped))
        if not matches:
            raise UserError(f"There are no images or videos in {pattern}.")
        generated = _find_generated_files(matches)
        if len(generated) < len(matches):  # Otherwise the user named them on purpose.
            skipped |= dict.fromkeys(generated, "drawn by predict")
            matches = {file: stem for file, stem in matches.items() if file not in skipped}
        stems |= {file: stem for file, stem in matches.items() if file not in stems}
    skipped = {file: kind for file, kind in skipped.items() if file not in stems}
    if skipped:
        listed = ", ".join(f"{n} {kind}" for kind, n in Counter(skipped.values()).most_common(8))
        logger.warning("Skipped files that are no input: %d (%s).", len(skipped), listed)
    existing_files = [file for file in stems if file.exists()] or list(stems)
    root = os.path.commonpath([file.parent for file in existing_files])
    return [
        Source(file, Path(os.path.relpath(file, root)).as_posix(), stem)
        for file, stem in stems.items()
    ]


def _find_generated_files(files: Iterable[Path]) -> list[Path]:
    """Return the visualizations and label images, and `--dataset`'s copies of other `files`."""
    renderings = [OutputFiles(VISUALIZATION_KIND), OutputFiles(LABEL_IMAGE_KIND)]
    dataset = OutputFiles(DATASET_KIND)
    generated = []
    copies = []
    originals = defaultdict(list)
    for file in files:
        if any(output.is_generated(file) for output in renderings):
            generated.append(file)
        elif dataset.is_generated(file):
            copies.append(file)
        elif file.is_file():
            originals[file.name, file.stat().st_size].append(file)
    return generated + [
        copy
        for copy in copies
        if any(filecmp.cmp(copy, file, False) for file in originals[copy.name, copy.stat().st_size])
    ]


def _match_pattern(pattern: str, skipped: dict[Path, str]) -> Iterator[tuple[Path, str]]:
    """Yield each image or video with its visualization's stem. Add other files to `skipped`."""
    matches = [] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    for match in sorted(matches) or [pattern]:
        top = Path(os.path.abspath(match))  # noqa: PTH100 (keeps symbolic links)
        for file in _walk_files(top, set()) if top.is_dir() else [top]:
            is_named = file == top and not matches
            suffix = file.suffix.lower()
            if is_named or (suffix in _SUFFIXES and not file.name.startswith(".")):
                relative_path = file.relative_to(top.parent if file == top else top)
                yield file, relative_path.with_suffix("").as_posix()
            elif file.name.startswith("."):
                skipped |= {} if file.name == MANIFEST_NAME else {file: "hidden"}
            else:
                skipped[file] = suffix or "without a suffix"


def _walk_files(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Follow symbolic links, except in cycles. A hidden directory is yielded like a file."""
    if (real_path := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        is_entered = path.is_dir() and not path.name.startswith(".")
        yield from _walk_files(path, ancestors | {real_path}) if is_entered else [path]
