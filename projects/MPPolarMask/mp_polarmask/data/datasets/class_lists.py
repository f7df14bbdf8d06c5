"""Class lists that name the values of mask images."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UserError

CLASS_LIST_NAMES = ("labelmap.txt", "class_names.txt", "classes.txt", "_classes.csv")
COLOR_FLAG = 1 << 48  # set in a mask value that packs three 16-bit channels

_LABELMAP_ROW = re.compile(r"(.+?):\s*(?:(\d+)\s*,\s*(\d+)\s*,\s*(\d+))?\s*:.*:.*")
_SHORT_LABELMAP_ROW = re.compile(r"(.+?):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*:?")
_NUMBERED_ROW = re.compile(r"(\d+)[:,=\s]+(.+)")
_ROBOFLOW_HEADER = "Pixel Value,"
_BACKGROUND_NAMES = ("bg", "unlabeled", "unlabelled")
_IGNORE_NAMES = ("ignore", "void")


@dataclass(frozen=True)
class ClassList:
    path: Path
    names_by_index: dict[int, str]
    names_by_color: dict[int, str] = field(default_factory=dict)  # keys from `pack_color`

    def select_names(self, values: Collection[int]) -> dict[int, str]:
        """Return the names by colour if those cover more of `values`, else the names by index."""
        return max(
            (self.names_by_index, self.names_by_color),
            key=lambda names: sum(value in names for value in values),
        )


def read_class_list(path: Path) -> ClassList:
    """Read one name a line, rows of `index: name`, or CVAT's `name:r,g,b::` rows.

    Names count from 0 if one of them is the background's, and otherwise from 1.
    labelme's leading `__ignore__` is -1.
    """
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise UserError(f"Cannot read the class list {path}: save it as UTF-8.") from error
    names = []
    names_by_color = {}
    lines = [line for line in lines if line and not line.startswith(("#", _ROBOFLOW_HEADER))]
    if not lines:
        raise UserError(f"The class list {path} is empty. Complete or remove it.")
    is_labelmap = any("::" in line and "," in line for line in lines)
    for line in lines:
        row = _LABELMAP_ROW.fullmatch(line) or _SHORT_LABELMAP_ROW.fullmatch(line)
        if is_labelmap and not row:
            raise UserError(f"Cannot read the class list {path}: {line!r} is not name:r,g,b::")
        names.append(row[1].strip() if row else line)
        if row and row[2]:
            names_by_color[pack_color(int(row[2]), int(row[3]), int(row[4]))] = names[-1]
    numbered = [row for name in names if (row := _NUMBERED_ROW.fullmatch(name))]
    # Names such as "10 cent" and "20 cent" are not numbered rows.
    indices = [int(row[1]) for row in numbered]
    if len(set(indices)) == len(names) > 1 and min(indices) <= 1 and min(indices) + 1 in indices:
        return ClassList(path, {int(row[1]): row[2] for row in numbered})
    if names[:1] == ["__ignore__"] and any(map(is_background_name, names[1:2])):
        first_index = -1
    elif names_by_color or any(map(is_background_name, names)):
        first_index = 0
    else:
        first_index = 0 if any(map(is_ignore_name, names[:1])) else 1
    return ClassList(path, dict(enumerate(names, first_index)), names_by_color)


def is_background_name(name: str) -> bool:
    return name.strip("_").lower() in _BACKGROUND_NAMES or "background" in name.lower()


def is_ignore_name(name: str) -> bool:
    return name.strip("_").lower() in _IGNORE_NAMES


def pack_color(red: int, green: int, blue: int) -> int:
    """Return a colour's mask value. A grey has the same value as in a single-channel file."""
    return red if red == green == blue else COLOR_FLAG | red << 32 | green << 16 | blue


def format_value(value: int) -> str:
    """Return a mask value as `--mask-values` takes it: an integer, or `rgb:R:G:B`."""
    if value < COLOR_FLAG:
        return str(value)
    return "rgb:" + ":".join(str(value >> shift & 0xFFFF) for shift in (32, 16, 0))
