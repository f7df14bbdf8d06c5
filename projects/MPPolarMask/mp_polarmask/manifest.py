"""The hidden manifest in which each output directory lists the files that commands wrote."""

import hashlib
import json
from pathlib import Path

MANIFEST_NAME = ".mp-polarmask-files"
# The kinds of output that a user may correct and train on.
DATASET_KIND = "labels"
LABEL_IMAGE_KIND = "label-image"


def format_manifest_entry(kind: str, name: str, content_path: Path) -> str:
    """Return the manifest line for a file `name` with the content of `content_path`."""
    with content_path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{digest} {kind} {json.dumps(name)}"


def read_manifest(directory: Path) -> list[str]:
    path = directory / MANIFEST_NAME
    return path.read_text().splitlines() if path.is_file() else []


def list_generated_files(directory: Path) -> dict[Path, tuple[str, bool]]:
    """Return the kind of each generated file in `directory`, and whether it is unmodified."""
    entries = read_manifest(directory)
    kinds = {}
    for entry in entries:
        fields = entry.split(" ", 2)
        if len(fields) == 3 and fields[2].endswith('"'):  # A crash may truncate a line.
            kinds[json.loads(fields[2])] = fields[1]
    known_entries = set(entries)
    return {
        path: (kind, format_manifest_entry(kind, name, path) in known_entries)
        for name, kind in kinds.items()
        if (path := directory / name).is_file()
    }
