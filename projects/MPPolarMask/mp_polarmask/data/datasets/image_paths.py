"""Resolves and validates the image path of each record."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from ...errors import UserError
from ..dataset_dicts import DatasetDict
from ..image_io import open_image, read_header
from ..image_types import check_pixel_count
from ..perceptual_hash import compute_perceptual_hash
from .diagnostics import Diagnostics, Problem
from .naming import find_last_split, normalize_file_name, split_path

# Larger sets would take minutes to decode, so only their headers and trailers are checked.
_MAX_DECODED_PIXELS = 3_000_000_000
_TRAILERS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # JPEG's and PNG's


class PathResolver:
    """Finds paths whatever their letter case and Unicode form. It lists each directory once."""

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}
        self._subdirectories: dict[Path, list[Path]] = {}

    def resolve_path(
        self, root: str, components: Sequence[str], exists: Callable[[str], bool] = os.path.isfile
    ) -> str | None:
        """Return the path of `components` below `root`, if `exists` holds for it."""
        if exists(path := "/".join([root, *components])):
            return path
        path = root
        for name in components:
            listing = self._list_directory(path)
            # Web tools percent-encode names.
            keys = map(normalize_file_name, (name, unquote(name)))
            names = [name] if name == ".." else next(filter(None, map(listing.get, keys)), [])
            if name not in names and len(names) != 1:
                return None
            path = f"{path}/{name if name in names else names[0]}"
        return path if exists(path) else None

    def locate_image(self, root: str, name: str) -> str | None:
        """Return the longest suffix of `name` that exists below `root`: tools prefix their paths.

        `val/1.jpg` is never the `1.jpg` of a directory `train`, but may be beside that directory.
        """
        components = split_path(name)
        split = find_last_split(components[:-1])
        for start in range(len(components)):
            if path := self.resolve_path(root, components[start:]):
                directories = [*root.split("/")[-2:], *components[start:-1]]
                if not split or find_last_split(directories) in (None, split):
                    return path
                break
        for parent in Path(root).parents[:2] if split else ():
            for start in range(len(components)):
                if find_last_split(components[start:-1]) == split and (
                    path := self.resolve_path(str(parent), components[start:])
                ):
                    return path
        return name if name.startswith("/") and os.path.isfile(name) else None  # noqa: PTH113

    def list_subdirectories(self, directory: Path) -> list[Path]:
        if directory not in self._subdirectories:
            _, names, _ = next(os.walk(directory), ("", [], []))
            visible_names = sorted(name for name in names if not name.startswith("."))
            self._subdirectories[directory] = [directory / name for name in visible_names]
        return self._subdirectories[directory]

    def _list_directory(self, directory: str) -> dict[str, list[str]]:
        if directory not in self._listings:
            listing: dict[str, list[str]] = defaultdict(list)
            self._listings[directory] = listing
            _, directory_names, file_names = next(os.walk(directory or "/"), ("", [], []))
            for name in (*directory_names, *file_names):
                listing[normalize_file_name(name)].append(name)
        return self._listings[directory]


def find_images(records: list[DatasetDict], directory: Path, diagnostics: Diagnostics) -> None:
    """Replace each record's `file_name` by its path, validate the image, and fill in its size."""
    if not directory.is_dir():
        raise UserError(f"The image directory {directory} does not exist.")
    resolver = PathResolver()
    root = os.path.abspath(directory)  # noqa: PTH100 (keeps symbolic links)
    resolved_records = []
    components_by_path: dict[str, list[str]] = {}
    for record in records:
        name = record["file_name"]
        components = split_path(name)
        path = str(record.pop("resolved_path", None) or resolver.locate_image(root, name) or "")
        if not path:
            split = find_last_split(components[:-1])
            reason = f", and no other split's directory stands for {split!r}" if split else ""
            diagnostics.add(Problem.MISSING_IMAGE, f"{name!r} is not in {directory}{reason}")
        elif components_by_path.setdefault(path, components) != components:
            other_name = "/".join(components_by_path[path])
            diagnostics.add(Problem.AMBIGUOUS_IMAGE, f"{name!r} and {other_name!r}")
        else:
            record["file_name"] = path
            record["listed_as"] = "/".join(components)
            resolved_records.append(record)

    pixel_count = sum(record["width"] * record["height"] or 1e6 for record in resolved_records)
    should_decode = pixel_count <= _MAX_DECODED_PIXELS
    validate = partial(_validate_image, should_decode=should_decode)
    with ThreadPoolExecutor() as pool:
        # Threads speed up decoding, but slow down the reading of headers.
        problems = list((pool.map if should_decode else map)(validate, resolved_records))
    # Sizes reveal only 90° rotations, but a tool treats every orientation alike.
    decisions = {record["ignore_exif"] for record in resolved_records if "ignore_exif" in record}
    for record, problem in zip(resolved_records, problems):
        if problem and problem[0] is Problem.UNSURE_ORIENTATION and len(decisions) == 1:
            (record["ignore_exif"],) = decisions
            header = read_header(record["file_name"])
            size = (header.width, header.height) if record["ignore_exif"] else header.oriented_size
            record["width"], record["height"] = size
        elif problem:
            diagnostics.add(*problem)


def compute_pixel_digest(record: DatasetDict) -> str:
    """Return a digest that is equal for identical images, whatever their names and metadata."""
    if "digest" not in record:
        with open_image(record["file_name"]) as file:
            _add_hashes(record, file.read_hash_pixels(), file.header.orientation)
    return record["digest"]


def _add_hashes(record: DatasetDict, pixels: np.ndarray, orientation: int) -> None:
    pixels = np.ascontiguousarray(pixels)
    record["digest"] = hashlib.sha1(pixels.data, usedforsecurity=False).hexdigest()
    record["perceptual_hash"] = compute_perceptual_hash(pixels, orientation)


def _validate_image(record: DatasetDict, should_decode: bool) -> tuple[Problem, str] | None:
    path = record["file_name"]
    stated_size = record["width"], record["height"]
    try:
        with open_image(path) as file:
            header = file.header
            check_pixel_count(header.width, header.height)
            if should_decode or not _has_trailer(path):
                _add_hashes(record, file.read_hash_pixels(), header.orientation)
    except UserError as error:
        return Problem.BAD_IMAGE, str(error)
    if header.page_count > 1:
        return Problem.SEVERAL_PAGES, f"{path} has {header.page_count}"
    stored_size = header.width, header.height
    if 0 in stated_size:
        record["width"], record["height"] = header.oriented_size
    elif stated_size not in (stored_size, header.oriented_size):
        sizes = "{} x {}, not {} x {}".format(*header.oriented_size, *stated_size)
        return Problem.WRONG_SIZE, f"{path} is {sizes}"
    elif stored_size != header.oriented_size:
        record["ignore_exif"] = stated_size == stored_size  # The labelling tool did not rotate it.
        return None
    return (Problem.UNSURE_ORIENTATION, path) if header.orientation in range(2, 9) else None


def _has_trailer(path: str) -> bool:
    with Path(path).open("rb") as file:
        file.seek(-8, os.SEEK_END)
        return file.read().endswith(_TRAILERS)
