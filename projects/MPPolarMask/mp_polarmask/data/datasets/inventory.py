"""The inventory of a data set's files, in which each gets exactly one status."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

import yaml

from ...errors import UserError
from ...formatting import format_count
from ...manifest import DATASET_KIND, LABEL_IMAGE_KIND, MANIFEST_NAME, list_generated_files
from ..image_io import IMAGE_SUFFIXES

GENERATED = "written by MP-PolarMask"
_RUN_ENTRY = re.compile(
    r"inference|box_masks|evaluations|report|config\.yaml|metrics.*\.json|log\.txt.*|model[_.].*|events\..*"
    r"|curves\.png|training_batch\.jpg|validation\.jpg"
)


class Status(Enum):
    IMAGE = "images"
    LABEL = "labels"  # The detail is the format whose reader consumed it.
    IGNORED = "ignored"  # The detail is the reason.
    UNREAD = "unread"  # a label file that no reader consumed; the detail is the reason


class Inventory:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.statuses: dict[Path, tuple[Status, str] | None] = {}  # None until it is decided
        # What `predict` wrote for correction, and whether each file is unmodified.
        self.predictions: dict[Path, bool] = {}
        self._visited_directories: set[str] = set()

    def add_tree(self, top: Path) -> list[Path]:
        """Add the files below `top`, and return the new ones that are not ignored.

        Symbolic links are followed, each directory once. An ignored directory is one entry.
        """
        added = []
        for parent, directory_names, file_names in os.walk(top, True, _raise_walk_error, True):
            directory = Path(parent)
            real_path = os.path.realpath(parent)
            if real_path in self._visited_directories:
                directory_names.clear()
                if directory.is_symlink():
                    self.ignore([directory], "link to a directory that is already listed")
                continue
            self._visited_directories.add(real_path)
            is_run = "config.yaml" in file_names and _is_run_config(directory / "config.yaml")
            reasons = {name: _get_ignore_reason(name, is_run) for name in directory_names}
            reasons |= {name: _get_ignore_reason(name, is_run) for name in file_names}
            if MANIFEST_NAME in file_names:
                for path, (kind, is_unmodified) in list_generated_files(directory).items():
                    if kind in (DATASET_KIND, LABEL_IMAGE_KIND):
                        self.predictions[path] = is_unmodified
                    elif is_unmodified:
                        reasons[path.name] = GENERATED
            for name, reason in reasons.items():
                if reason:
                    self.ignore([directory / name], reason)
            # Real directories come first, so that a link to one of them is the duplicate.
            directory_names[:] = sorted(
                (name for name in directory_names if not reasons[name]),
                key=lambda name: ((directory / name).is_symlink(), name),
            )
            added += [directory / name for name in sorted(file_names) if not reasons[name]]
        self.statuses |= dict.fromkeys(added)
        return added

    def set_status(self, paths: Iterable[Path], status: Status, detail: str = "") -> None:
        self.statuses.update(dict.fromkeys(paths, (status, detail)))

    def ignore(self, paths: Iterable[Path], reason: str) -> None:
        self.set_status(paths, Status.IGNORED, reason)

    def list_undecided(self) -> list[Path]:
        return [path for path, status in self.statuses.items() if status is None]

    def group_paths(self, status: Status) -> dict[str, list[Path]]:
        """Return the paths with `status`, by detail."""
        groups = defaultdict(list)
        for path, entry in self.statuses.items():
            if entry and entry[0] is status:
                groups[entry[1]].append(path)
        return dict(groups)

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the root, if it is below it."""
        return str(path).removeprefix(os.path.join(self.root, ""))  # noqa: PTH118

    def build_report(self) -> dict[str, list[str] | dict[str, list[str]]]:
        report: dict[str, list[str] | dict[str, list[str]]] = {}
        for status in Status:
            groups = {
                detail: sorted(map(self.format_path, paths))
                for detail, paths in sorted(self.group_paths(status).items())
            }
            report[status.value] = groups.get("", []) if status is Status.IMAGE else groups
        return report

    def summarize_counts(self) -> str:
        clauses = []
        nouns = ("image", "label file", "ignored file", "unread label file")
        for status, noun in zip(Status, nouns):
            groups = sorted(self.group_paths(status).items())
            details = ", ".join(f"{detail}: {len(paths)}" for detail, paths in groups if detail)
            if groups:
                count = sum(len(paths) for _, paths in groups)
                clauses.append(format_count(count, noun) + (f" ({details})" if details else ""))
        return "; ".join(clauses) or "none"


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_images(directory: Path) -> list[Path]:
    """Return the images below `directory`, without hidden and generated ones."""
    return list(filter(is_image_file, Inventory(directory).add_tree(directory)))


def _get_ignore_reason(name: str, is_in_run_directory: bool) -> str | None:
    if name == MANIFEST_NAME or (is_in_run_directory and _RUN_ENTRY.fullmatch(name)):
        return GENERATED
    return "hidden" if name.startswith(".") or name == "__MACOSX" else None


def _is_run_config(path: Path) -> bool:
    try:
        return "MP_POLARMASK" in yaml.load(path.read_bytes(), yaml.BaseLoader)["MODEL"]
    except (yaml.YAMLError, KeyError, TypeError):
        return False


def _raise_walk_error(error: OSError) -> None:
    if Path(error.filename).name != "lost+found":
        raise UserError(f"Cannot list the directory {error.filename}: {error.strerror}.")
