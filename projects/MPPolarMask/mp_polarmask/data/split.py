"""A deterministic training and validation split, which is stable when images are added or removed.

An image is identified by integer keys: hashes of its pixels, its path and its name. Checkpoints
store these keys, so their computation must not change.
"""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import compress
from typing import Literal

from ..errors import UserError
from ..structures.boxes import find_connected_components
from .dataset_dicts import DatasetDict
from .datasets.image_paths import compute_pixel_digest
from .perceptual_hash import match_hashes

# Roboflow names each augmented copy of "image.jpg" "image_jpg.rf.<hash>.jpg".
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-zA-Z]+\.\w+")
_KEY_BITS = 56
_MAX_EXAMPLES = 3
# The validation split is extended to this many images with objects, within `max_fraction`.
_MIN_VAL_IMAGES = 10
MAX_VAL_FRACTION = 0.3

logger = logging.getLogger(__name__)


@dataclass
class SplitAssignment:
    """The keys of the images on which a model's weights were trained and validated."""

    train: set[int] = field(default_factory=set)
    val: set[int] = field(default_factory=set)
    # If False, `train` is unknown: any other image in a data set that overlaps `val` counts as one.
    has_train_keys: bool = True
    train_hashes: set[bytes] = field(default_factory=set)  # perceptual hashes

    def merge_records(
        self, train_records: list[DatasetDict], val_records: list[DatasetDict]
    ) -> "SplitAssignment":
        """Return a new assignment that also contains these records."""
        return SplitAssignment(
            self.train | _collect_keys(train_records),
            self.val | _collect_keys(val_records),
            train_hashes=self.train_hashes.union(
                filter(None, map(_get_perceptual_hash, train_records))
            ),
        )

    def match_training_images(self, records: list[DatasetDict]) -> list[bool]:
        """Return, for each record, whether its perceptual hash matches a training image's."""
        return match_hashes(list(map(_get_perceptual_hash, records)), self.train_hashes)

    def find_split(self, group: list[DatasetDict]) -> Literal["train", "val"] | None:
        """Return the stored split of a group of duplicate images, or None if it is new.

        File names are compared only if no other key matches, as after resizing or another export.
        """
        image_keys = {key for record in group for key in _compute_image_keys(record)}
        name_keys = {compute_name_key(record["file_name"]) for record in group}
        for keys in (image_keys, name_keys):
            if not keys.isdisjoint(self.train):
                return "train"
            if not keys.isdisjoint(self.val):
                return "val"
        return None


def compute_name_key(path: str) -> int:
    """Return the key of the last component of a POSIX or Windows `path`."""
    return _compute_key("name", path.replace("\\", "/").rpartition("/")[2])


def split_records(
    records: list[DatasetDict],
    fraction: float,
    assignment: SplitAssignment,
    max_fraction: float = MAX_VAL_FRACTION,
) -> tuple[list[DatasetDict], list[DatasetDict]]:
    """Hold out validation images. A hash of its pixels determines a new image's split.

    Duplicates are in the same split. Two exceptions affect only small data sets: every class keeps
    a training image, and the validation split is extended towards `_MIN_VAL_IMAGES`.

    Args:
        fraction: the probability that a new image is held out.
        assignment: images in it keep their split.
        max_fraction: the fraction of the new images with objects up to which the split is extended.

    Returns:
        The training records and the validation records, each in the order of `records`.
    """
    if not 0 <= fraction < 1:
        raise UserError(f"DATASETS.VAL_FRACTION must be from 0 to under 1, not {fraction}.")
    if not fraction:
        return records, []
    groups = sorted(_group_duplicates(records), key=_compute_rank)
    stored_indices, new_indices = _find_val_candidates(groups, assignment)
    val_indices = _select_val_groups(groups, stored_indices, new_indices, fraction, max_fraction)
    val_ids = {id(record) for index in val_indices for record in groups[index]}
    train_records = [record for record in records if id(record) not in val_ids]
    val_records = [record for record in records if id(record) in val_ids]
    if val_records:
        logger.info("Holding out %d of %d images for validation.", len(val_records), len(records))
    else:
        logger.warning(
            "Nothing can be held out for validation: each image is a training image of the initial "
            "weights, has the name of one, or is the last training image of a class. Roboflow's "
            "copies of one name count as one image. Add images, or give --val-data."
        )
    return train_records, val_records


def _find_val_candidates(
    groups: list[list[DatasetDict]], assignment: SplitAssignment
) -> tuple[list[int], list[int]]:
    """Return the ascending indices of the stored validation groups, and those of the new groups."""
    splits = [assignment.find_split(group) for group in groups]
    stored_indices = [index for index, split in enumerate(splits) if split == "val"]
    if stored_indices and not assignment.has_train_keys:
        return stored_indices, []
    unknown_indices = [index for index, split in enumerate(splits) if split is None]
    matches = assignment.match_training_images([groups[index][0] for index in unknown_indices])
    return stored_indices, list(compress(unknown_indices, (not match for match in matches)))


def _select_val_groups(
    groups: list[list[DatasetDict]],
    stored_indices: list[int],
    new_indices: list[int],
    fraction: float,
    max_fraction: float,
) -> set[int]:
    """Return the indices of the validation groups. `groups` is sorted by rank."""
    sampled_indices = [index for index in new_indices if _compute_rank(groups[index]) < fraction]
    val_indices = {*stored_indices, *sampled_indices}
    classes = [_collect_category_ids(group) for group in groups]
    train_counts = Counter(
        key for index, keys in enumerate(classes) if index not in val_indices for key in keys
    )
    # Give every class a training group: new groups before stored ones, and the highest rank first.
    for index in (*reversed(sampled_indices), *reversed(stored_indices)):
        if not all(train_counts[key] for key in classes[index]):
            val_indices.remove(index)
            train_counts.update(classes[index])

    # From here on, only groups with objects are counted.
    candidate_indices = [index for index in new_indices if classes[index]]
    stored_count = sum(1 for index in stored_indices if index in val_indices and classes[index])
    allowed_count = stored_count + round(max(fraction, max_fraction) * len(candidate_indices))
    min_count = max(min(_MIN_VAL_IMAGES, allowed_count), 1)
    val_count = sum(1 for index in val_indices if classes[index])
    for index in candidate_indices:  # in the order in which a larger `fraction` would select them
        if val_count >= min_count:
            break
        if index not in val_indices and all(train_counts[key] > 1 for key in classes[index]):
            val_indices.add(index)
            val_count += 1
            train_counts.subtract(classes[index])
    return val_indices if val_count else set()


def report_overlap(
    train_records: list[DatasetDict], val_records: list[DatasetDict], assignment: SplitAssignment
) -> None:
    """Warn if a user-defined validation split has training images, of this run or `assignment`.

    Raises:
        UserError: if different names in the two splits resolve to the same file.
    """
    train_names = {record["file_name"]: f"/{record['listed_as']}" for record in train_records}
    for record in val_records:
        val_name = f"/{record['listed_as']}"
        train_name = train_names.get(record["file_name"], val_name)
        if not (val_name.endswith(train_name) or train_name.endswith(val_name)):
            raise UserError(
                f"The validation image {val_name[1:]!r} and the training image {train_name[1:]!r} "
                f"both resolve to {record['file_name']}. Give --val-images, or restore the "
                "directories in these names."
            )
    # A large data set is not decoded. Only files of equal size can be copies of each other.
    common_sizes = set(map(_get_file_size, train_records)) & set(map(_get_file_size, val_records))
    _add_digests(
        record
        for record in (*train_records, *val_records)
        if "digest" not in record and _get_file_size(record) in common_sizes
    )
    assignment = assignment.merge_records(train_records, [])
    overlapping_names = [
        record["listed_as"]
        for record, is_copy in zip(val_records, assignment.match_training_images(val_records))
        if is_copy or not assignment.train.isdisjoint(_compute_image_keys(record))
    ]
    if overlapping_names:
        logger.warning(
            "Training and validation overlap: %d of %d validation images, or copies of them, are "
            "training images of these weights (%s). The metrics will be too high: remove the "
            "images from one split.",
            len(overlapping_names),
            len(val_records),
            "; ".join(overlapping_names[:_MAX_EXAMPLES]),
        )


def count_objects(records: Iterable[DatasetDict]) -> list[int]:
    """Return the number of annotations in each record, without crowd regions."""
    return [
        sum(not annotation.get("iscrowd") for annotation in record.get("annotations", []))
        for record in records
    ]


def _group_duplicates(records: list[DatasetDict]) -> list[list[DatasetDict]]:
    """Group identical images and augmented copies. A group is in the order of `records`."""
    _add_digests(records)
    first_indices: dict[int, int] = {}
    index_pairs = [
        (first_index, index)
        for index, record in enumerate(records)
        for key in _compute_image_keys(record)
        if (first_index := first_indices.setdefault(key, index)) != index
    ]
    components = find_connected_components(index_pairs) if index_pairs else []
    paired_indices = {index for pair in index_pairs for index in pair}
    groups = [[records[index] for index in component] for component in components]
    return groups + [[record] for i, record in enumerate(records) if i not in paired_indices]


def _collect_keys(records: Iterable[DatasetDict]) -> set[int]:
    return {
        key
        for record in records
        for key in (*_compute_image_keys(record), compute_name_key(record["file_name"]))
    }


def _compute_image_keys(record: DatasetDict) -> list[int]:
    """Return the keys that identify an image, the most stable first."""
    roboflow_match = _ROBOFLOW_COPY.fullmatch(record["file_name"].rpartition("/")[2])
    identifiers = {
        "source": roboflow_match and roboflow_match[1],
        "pixels": record.get("digest"),
        "path": record["file_name"],
    }
    return [_compute_key(kind, value) for kind, value in identifiers.items() if value]


def _get_perceptual_hash(record: DatasetDict) -> bytes | None:
    return record.get("perceptual_hash")


def _compute_key(kind: str, value: str) -> int:
    digest = hashlib.sha256(os.fsencode(f"{kind}:{value}")).digest()
    return int.from_bytes(digest[: _KEY_BITS // 8], "big")


def _compute_rank(group: list[DatasetDict]) -> float:
    """Return a deterministic pseudorandom number in [0, 1)."""
    return min(_compute_image_keys(record)[0] for record in group) / 2**_KEY_BITS


def _collect_category_ids(group: list[DatasetDict]) -> set[int | str]:
    return {
        annotation["category_id"]
        for record in group
        for annotation in record["annotations"]
        if not annotation["iscrowd"]
    }


def _add_digests(records: Iterable[DatasetDict]) -> None:
    pending_records = [record for record in records if "digest" not in record]
    with ThreadPoolExecutor() as pool:
        list(pool.map(compute_pixel_digest, pending_records))


def _get_file_size(record: DatasetDict) -> int:
    return os.path.getsize(record["file_name"])  # noqa: PTH202 (much faster than pathlib)
