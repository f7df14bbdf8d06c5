"""What file and directory names say: their words, their role and their split.

Names are compared by whole words, without letter case, in Unicode's composed form.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

MASK_WORDS = frozenset(
    """mask masks label labels lbl annotation annotations ann anno annot instance instances inst
    seg segmentation segmentations semantic gt groundtruth truth""".split()  # noqa: SIM905
)
# Words that say what a directory holds, and not which images it is about.
ROLE_WORDS = MASK_WORDS | frozenset(
    """image images img imgs photo photos jpeg jpg png tif tiff raw rgb ground class classes object
    objects id ids roi rois json geojson txt xml yolo labelme""".split()  # noqa: SIM905
)
_SPLITS_BY_WORD = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "valset", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "testset"], "test"),
}
# Words that may accompany a split's name, as in `stage1_train` or `obj_train_data`.
_SPLIT_QUALIFIERS = ROLE_WORDS | {"data", "dataset", "set", "split", "stage", "obj", "coco", "dev"}
_CITYSCAPES_WORDS = {"gtFine": "gt", "gtCoarse": "gt", "leftImg8bit": "image"}
_WORD = re.compile(r"\d+|[^\W\d_]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")
# As in `trainmasks` and `labelsval`. A prefix has three letters, which `unlabeled` lacks.
_COMPOUND_BOUNDARY = re.compile(
    r"(?<=[a-z]{3})(?=mask|label|image|annot|instance|segmentation|truth)"
    r"|(?:(?<=mask)|(?<=masks)|(?<=label)|(?<=labels)|(?<=images))(?=[a-z]{3})(?!s|l?ed)"
)
_VISUALIZATION_WORD = re.compile(r"visuali[sz]\w+|viz|previews?|overlays?")


def normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def normalize_class_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def split_path(name: str) -> list[str]:
    """Return the components of a path that any operating system may have written."""
    return [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]


@lru_cache(4096)
def split_words(name: str) -> tuple[str, ...]:
    """Split at separators, digits, camel case and role words.

    `JPEGImages_2` is `jpeg`, `images`, `2`, and `trainmasks` is `train`, `masks`.
    """
    for word, replacement in _CITYSCAPES_WORDS.items():
        name = name.replace(word, replacement)
    name = normalize_file_name(_CAMEL_CASE_BOUNDARY.sub(" ", name))
    return tuple(_WORD.findall(_COMPOUND_BOUNDARY.sub(" ", name)))


def is_in_label_directory(path: Path, layout: "Layout") -> bool:
    """Whether one of the last two directories of `path` has a word such as `labels` or `masks`."""
    names = layout.get_components(path.parent)[-2:] or [path.parent.name]
    return any(MASK_WORDS.intersection(split_words(name)) for name in names)


def is_visualization_directory(directory: Path) -> bool:
    return any(map(_VISUALIZATION_WORD.fullmatch, split_words(directory.name)))


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" if the whole name is a split's. `test_tubes` is none."""
    words = [w for w in split_words(name) if not (w.isdecimal() or w in _SPLIT_QUALIFIERS)]
    return _SPLITS_BY_WORD.get(words[0]) if len(words) == 1 else None


def find_last_split(components: Sequence[str]) -> str | None:
    return next(filter(None, map(parse_split_name, reversed(components))), None)


def remove_split_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in split_words(name) if word not in _SPLITS_BY_WORD)


class Layout:
    """Interprets the directories below `root`, which is the same for all files of a data set."""

    def __init__(self, root: Path, paths: Iterable[Path] = ()) -> None:
        self.root = root
        self._components: dict[Path, tuple[str, ...]] = {}
        self._keys: dict[Path, tuple[str, ...]] = {}
        directories = {path.parent for path in paths}
        names = {name for directory in directories for name in self.get_components(directory)}
        self._directory_splits = find_splits(names)

    def get_components(self, directory: Path) -> tuple[str, ...]:
        """Return the components of `directory` below its common ancestor with the root."""
        if directory not in self._components:
            depth = count_common_components(directory, self.root)
            self._components[directory] = directory.parts[depth:]
        return self._components[directory]

    def get_key(self, directory: Path) -> tuple[str, ...]:
        """Return the words that `images/train/day1` and `Train/day1/labels` have in common."""
        if directory not in self._keys:
            words = (word for name in self.get_components(directory) for word in split_words(name))
            self._keys[directory] = tuple(
                _SPLITS_BY_WORD.get(word, word) for word in words if word not in ROLE_WORDS
            )
        return self._keys[directory]

    def get_split(self, directory: Path) -> str | None:
        for name in reversed(self.get_components(directory)):
            if split := self._directory_splits.get(name) or parse_split_name(name):
                return split
        return None

    def group_by_split(self, paths: Sequence[Path]) -> list[dict[Path, str | None]]:
        """Group whole-set label files whose paths differ only in their split, with those splits."""
        stem_splits = find_splits({path.stem for path in paths})
        if any("train" in split_words(path.stem) for path in paths):
            # Beside a training file, `holdout_val.json` is a split too.
            for path in paths:
                if split := parse_split_name("".join(split_words(path.stem)[-1:])):
                    stem_splits.setdefault(path.stem, split)
        groups: dict[object, dict[Path, str | None]] = defaultdict(dict)
        for path in paths:
            split = stem_splits.get(path.stem) or self.get_split(path.parent)
            names = (*self.get_components(path.parent), path.stem)
            groups[tuple(map(remove_split_words, names)) if split else path][path] = split
        # `train.json` and `holdout_val.json` complete each other.
        merged: list[dict[Path, str | None]] = []
        for group in groups.values():
            last = merged[-1] if merged else {}
            splits = [*last.values(), *group.values()]
            is_beside = len({path.parent for path in (*last, *group)}) == 1
            if last and is_beside and None not in splits and len(set(splits)) == len(splits):
                last |= group
            else:
                merged.append(group)
        return merged

    def find_nearest_files(
        self, directories: Iterable[Path], candidates: Iterable[Path]
    ) -> dict[Path, Path | None]:
        """Return, for each directory, the nearest of `candidates`, such as class lists.

        One in another batch's directory does not apply. One in another split's directory does.
        """
        paths_by_key = defaultdict(list)
        for path in candidates:
            is_inside = path.is_relative_to(self.root)
            paths_by_key[self._get_batch_key(path.parent) if is_inside else ()].append(path)
        nearest = {}
        for directory in directories:
            key = self._get_batch_key(directory)
            prefixes = (key[:length] for length in range(len(key), -1, -1))
            paths = next(filter(None, map(paths_by_key.get, prefixes)), [])
            ranks = {p: (count_common_components(directory, p), -len(p.parts)) for p in paths}
            nearest[directory] = max(ranks, key=ranks.__getitem__, default=None)
        return nearest

    def _get_batch_key(self, directory: Path) -> tuple[str, ...]:
        return tuple(word for word in self.get_key(directory) if word not in _SPLITS_BY_WORD)


def find_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each name that has one.

    A name with other words, such as `cells_test`, has one only beside `cells_train`.
    """
    splits = {}
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        words = [word for word in split_words(name) if word in _SPLITS_BY_WORD]
        if split := parse_split_name(name):
            splits[name] = split
        elif len(words) == 1:
            families[remove_split_words(name)][name] = _SPLITS_BY_WORD[words[0]]
    for family in families.values():
        if set(family.values()) > {"train"}:
            splits |= family
    return splits


def count_common_components(first: Path, second: Path) -> int:
    pairs = enumerate(zip(first.parts, second.parts))
    return next((i for i, (a, b) in pairs if a != b), min(len(first.parts), len(second.parts)))
