"""The results of the label parsers, which are independent of file discovery and image pairing.

Coordinates are COCO's: in pixels, with the image's top left corner at (0, 0), so the centre of
the first pixel is (0.5, 0.5). Every parser raises `UserError`, with the path and the record, for a
malformed file.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ...errors import UserError

type Polygons = list[list[float]]
"""Parts that unite, each `[x0, y0, x1, y1, ...]`. A hole is joined to its part by a keyhole bridge,
and is filled by the even-odd rule."""

type Rle = dict[str, Any]
"""Compressed COCO RLE of the image's size."""


@dataclass(frozen=True)
class ParsedObject:
    location: str  # for messages, such as "labels.json, a.png, region 3"
    class_name: str | None  # not normalized; None if the file states no class
    segmentation: Polygons | Rle
    is_box: bool = False  # drawn as a rectangle, whose corners are `segmentation`
    is_ignored: bool = False  # a crowd region; without `class_name`, it applies to all classes


@dataclass
class ParsedImage:
    # Candidate file names or paths, the most specific first. Empty if the format names no image,
    # and the label file's own name identifies it.
    names: tuple[str, ...] = ()
    size: tuple[int, int] | None = None  # (width, height), if the file states it
    objects: list[ParsedObject] = field(default_factory=list)
    subset: str | None = None  # CVAT's free-text subset, such as "Train"


class SkipReason(Enum):
    """Each value is a plural noun phrase, for a message with a count."""

    NO_AREA = "points and lines"
    PARENT_REGION = "annotations that only enclose other objects"
    UNANNOTATED_IMAGE = "images whose annotation is missing or was cancelled"
    SUPERSEDED_ANNOTATION = "annotations of an image that has a ground truth or later annotation"


@dataclass(frozen=True)
class SkippedRecord:
    reason: SkipReason
    location: str
    image_names: tuple[str, ...] = ()  # for UNANNOTATED_IMAGE: the image, which is no background


@dataclass
class ParsedLabels:
    images: list[ParsedImage] = field(default_factory=list)
    skipped: list[SkippedRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # sentences that state decisions, to be printed


@contextmanager
def report_malformed(location: str) -> Iterator[None]:
    """Convert the exceptions that a malformed record causes to a `UserError` with `location`."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"Cannot read {location}: the field {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise UserError(f"Cannot read {location}: {error}") from error
