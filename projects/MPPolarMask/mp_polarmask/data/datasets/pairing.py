"""Finds the image that a label file is named after, in constant time for each file."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from .naming import Layout, count_common_components, is_visualization_directory, normalize_file_name

_IMAGE_PREFIX = re.compile(r"^(image|img)[-_ ]?")
_IMAGE_SUFFIX = re.compile(r"[-_ ](image|img|rgb|raw|leftimg8bit)$|\.ome$")
_MAX_CANDIDATE_COUNT = 32  # images of one name that are ranked against each other


class AmbiguousImageError(UserError):
    def __init__(self, label_path: Path, images: Sequence[Path]) -> None:
        super().__init__(
            f"{label_path} may label {images[0]} or {images[1]}. Rename or remove one of them, or "
            "name the image directory."
        )


@dataclass(frozen=True)
class Match:
    image: Path
    # Apart from role words, the label file is in the image's directory or below it, as
    # `labels/day1/cats` is below `images/day1`.
    is_parallel: bool


class ImageIndex:
    def __init__(
        self, images: Iterable[Path], layout: Layout, mask_scores: Mapping[Path, int]
    ) -> None:
        """`mask_scores` says how strongly each path is named as a mask. It defaults to 0."""
        self.layout = layout
        self.images = list(images)
        self._mask_scores = mask_scores
        self._by_key: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)
        self._by_word: dict[tuple[str, str], list[Path]] = defaultdict(list)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self.images_by_directory: dict[Path, list[Path]] = defaultdict(list)
        for image in self.images:
            directory = image.parent
            key = layout.get_key(directory)
            stem = normalize_file_name(image.stem)
            self.images_by_directory[directory].append(image)
            short_names = _IMAGE_PREFIX.sub("", stem), _IMAGE_SUFFIX.sub("", stem)
            for name in {stem, normalize_file_name(image.name), *short_names}:
                self._by_key[name, key].append(image)
                self._by_name[name].append(image)
        for name, images_of_name in self._by_name.items():
            if len(images_of_name) > _MAX_CANDIDATE_COUNT:
                for image in images_of_name:
                    for word in set(layout.get_key(image.parent)):
                        self._by_word[name, word].append(image)

    def find_image(self, names: Iterable[str], label_path: Path) -> Match | None:
        """Return the image for the first of `names`, stems or file names, that has one.

        An image in a parallel directory comes first, then the one whose directory has most words
        in common with that of `label_path`. An image of another split never matches.

        Raises:
            AmbiguousImageError: Two images in parallel directories match equally well.
        """
        keys_by_name = {name: normalize_file_name(name) for name in names}
        key = self.layout.get_key(label_path.parent)
        for length in range(len(key), -1, -1):
            for name, name_key in keys_by_name.items():
                candidates = self._by_key.get((name_key, key[:length]), [])
                if image := self._select_image(candidates, name, label_path):
                    return Match(image, True)
        for name, name_key in keys_by_name.items():
            candidates = self._by_name.get(name_key, [])
            if len(candidates) > _MAX_CANDIDATE_COUNT:
                groups = [self._by_word.get((name_key, word), []) for word in key]
                groups = [group for group in groups if len(group) <= _MAX_CANDIDATE_COUNT]
                candidates = sorted({image for group in groups for image in group})
            with suppress(AmbiguousImageError):  # They belong to other batches.
                if image := self._select_image(candidates, name, label_path):
                    return Match(image, False)
        return None

    def match_files(
        self, label_paths: Iterable[Path], get_names: Callable[[Path], Iterable[str]]
    ) -> dict[Path, Match]:
        matches = ((path, self.find_image(get_names(path), path)) for path in label_paths)
        return {path: match for path, match in matches if match}

    def select_pairs(self, matches: Mapping[Path, Match]) -> dict[Path, Path]:
        """Return the image of each label file, without matches that cross into another batch.

        Such a match has a label or image directory that also has a parallel match.
        """
        parallel_directories = {
            file.parent
            for path, match in matches.items()
            if match.is_parallel
            for file in (path, match.image)
        }
        pairs = {}
        for path, match in matches.items():
            key = self.layout.get_key(path.parent)
            is_below = self.layout.get_key(match.image.parent)[: len(key)] == key
            is_free = parallel_directories.isdisjoint((path.parent, match.image.parent))
            if match.is_parallel or is_below or is_free:
                pairs[path] = match.image
        return pairs

    def pair_files(
        self, label_paths: Iterable[Path], get_names: Callable[[Path], Iterable[str]]
    ) -> dict[Path, Path]:
        return self.select_pairs(self.match_files(label_paths, get_names))

    def _filter_images(self, images: Sequence[Path], label_path: Path) -> list[Path]:
        """Keep the images of the label file's split that are named less like masks than it is."""
        max_score = self._mask_scores.get(label_path, math.inf)
        split = self.layout.get_split(label_path.parent)
        return [
            image
            for image in images
            if self._mask_scores.get(image, 0) < max_score
            and (not split or self.layout.get_split(image.parent) in (None, split))
        ]

    def _select_image(self, images: Sequence[Path], name: str, label_path: Path) -> Path | None:
        images = self._filter_images(images, label_path) if images else images
        if len(images) < 2:
            return images[0] if images else None
        words = set(self.layout.get_key(label_path.parent))

        def compute_rank(image: Path) -> tuple[int, ...]:
            image_words = set(self.layout.get_key(image.parent))
            return (
                not is_visualization_directory(image.parent),
                len(words & image_words),
                -self._mask_scores.get(image, 0),
                count_common_components(image.parent, label_path.parent),
                normalize_file_name(name) in map(normalize_file_name, (image.stem, image.name)),
                name in (image.stem, image.name),
            )

        ranked = sorted(images, key=compute_rank, reverse=True)
        if compute_rank(ranked[0]) == compute_rank(ranked[1]):
            raise AmbiguousImageError(label_path, ranked)
        return ranked[0]
