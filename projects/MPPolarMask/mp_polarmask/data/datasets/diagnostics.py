"""What can be wrong with a data set, and what to do about it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import Enum
from typing import TypedDict

from ...annotation.sam import INSTALL_COMMAND
from ...errors import UserError
from .parsed import SkipReason

_MAX_MESSAGE_EXAMPLES = 3
_MAX_REPORT_EXAMPLES = 1000
_SEGMENT_ADVICE = f"To let SAM make their masks, run `{INSTALL_COMMAND}` and use --boxes segment"
_RECTANGLE_ADVICE = "Add --shapes as-drawn if the objects are those rectangles."


class ProblemReport(TypedDict):
    kind: str
    fatal: bool
    count: int
    examples: list[str]
    message: str


@dataclass(frozen=True)
class _Description:
    subject: str
    advice: str
    is_fatal: bool = True


class Problem(Enum):
    BAD_RECORD = _Description("records that cannot be read", "Correct or remove them.")
    REPEATED_ID = _Description("ids used by two images or categories", "Give each its own id.")
    UNKNOWN_ID = _Description(
        "annotations of an image or category that is not listed", "List it, or remove them."
    )
    BOX_ONLY = _Description(
        "objects with no segmentation",
        f"There are only boxes, and training needs masks. {_SEGMENT_ADVICE}, without "
        f"DATASETS.BOX_SUPERVISION. {_RECTANGLE_ADVICE}",
    )
    UNREAD_LABELS = _Description(
        "label files that were not read", "Correct them, or move them out of the data set."
    )
    UNPAIRED_LABELS = _Description(
        "label files without an image",
        "Each needs exactly one image with its name. Rename them, add the missing images or name "
        "their directory, or add --unpaired skip to leave them out.",
    )
    LEGACY_UNREAD = _Description(
        "label files that the run was trained without",
        "They are left out, because DATASETS.LEGACY_READING is True.",
        is_fatal=False,
    )
    SEVERAL_LABEL_FILES = _Description("images with two different label files", "Remove one.")
    MISSING_LABELS = _Description(
        "directories in which many images have no label file",
        "Add --unpaired background if those images show no objects, or --unpaired skip to leave "
        "them out.",
    )
    NO_OBJECTS = _Description("files without a usable object", "Export the labels with the images.")
    NOT_PIXELS = _Description(
        "files whose coordinates all lie between 0 and 1",
        "COCO counts in pixels: convert them again.",
    )
    OVER_LIMIT = _Description("records over a limit", "Shrink the image, or simplify the outline.")
    MISSING_IMAGE = _Description(
        "missing images", "Check the image directory, or remove them from the file."
    )
    AMBIGUOUS_IMAGE = _Description(
        "file names that lead to one image",
        "Put the images in the directories that the file names.",
    )
    BAD_IMAGE = _Description("images that cannot be decoded", "Replace or remove them.")
    SEVERAL_PAGES = _Description(
        "images with several pages", "Save each labelled page as a file of its own."
    )
    WRONG_SIZE = _Description(
        "sizes that disagree", "Use the images that were labelled, or export the labels again."
    )
    DEGENERATE = _Description("degenerate polygons or empty masks", "They are skipped.", False)
    OUTSIDE = _Description("objects outside their image", "They are skipped.", False)
    WRONG_BOX = _Description("boxes that disagree with their mask", "The mask is used.", False)
    PAINTED = _Description(
        "masks with `iscrowd: 1` that are brush masks of objects, as CVAT and Datumaro write them",
        "They count as objects. If they are crowds, train with DATASETS.CROWD_MASKS crowds.",
        False,
    )
    MAYBE_PAINTED = _Description(
        "masks with `iscrowd: 1` that look like crowds",
        "They are ignore regions. If they are objects, train with DATASETS.CROWD_MASKS objects.",
        False,
    )
    ONLY_CROWDS = _Description(
        "classes that have crowd regions but no objects", "They cannot be learnt.", False
    )
    NO_CATEGORIES = _Description(
        "classes that the file does not name", "They get these names.", False
    )
    UNSURE_ORIENTATION = _Description(
        "images with an EXIF rotation that the labelling tool may have ignored",
        "It is applied: check in training_batch.jpg that the labels fit.",
        False,
    )
    NO_AREA = _Description("points and lines", "They are skipped.", False)
    PARENT_REGION = _Description(SkipReason.PARENT_REGION.value, "They are no objects.", False)
    UNANNOTATED_IMAGE = _Description(SkipReason.UNANNOTATED_IMAGE.value, "They are skipped.", False)
    SUPERSEDED_ANNOTATION = _Description(
        SkipReason.SUPERSEDED_ANNOTATION.value, "They are skipped.", False
    )
    IGNORED_BOX = _Description(
        "objects with only a box",
        f"They are ignore regions. {_SEGMENT_ADVICE}. {_RECTANGLE_ADVICE}",
        False,
    )
    SEGMENTED_BOX = _Description(
        "objects with only a box", f"SAM makes their masks. {_RECTANGLE_ADVICE}", False
    )
    EXTRA_COLUMNS = _Description(
        "confidences and track ids after the coordinates", "They are dropped.", False
    )
    DUPLICATE_ROW = _Description("rows that repeat another", "Each counts once.", False)
    UNLABELLED_IMAGE = _Description(
        "images without labels",
        "They are left out. Add --unpaired background if they show no objects.",
        False,
    )
    ASSUMED_BACKGROUND = _Description(
        "images without a label file",
        "They are background, as in Ultralytics. Add --unpaired skip to leave them out.",
        False,
    )
    STRAY_LABELS = _Description("labels without an image", "They are left out.", False)
    REDUNDANT_LABELS = _Description(
        "label sets that repeat another", "They are left out. Name one to read it instead.", False
    )
    UNCORRECTED_PREDICTIONS = _Description(
        "uncorrected outputs of `predict` or `annotate`",
        "They are left out. Name one with --data to train on it.",
        False,
    )
    DUPLICATE_OBJECT = _Description("objects that are labelled twice", "Remove one of each.", False)
    CONFLICTING_CLASSES = _Description(
        "objects that are labelled twice, with two classes", "Remove the wrong one.", False
    )
    DUPLICATE_IMAGE = _Description(
        "images with the same pixels as another", "Remove the copies.", False
    )
    TOO_FEW_TO_LEARN = _Description(
        "classes with too few objects to learn", "Label more, or merge them into others.", False
    )
    TOO_FEW_TO_VALIDATE = _Description(
        "classes with too few objects to validate", "Their AP will say little.", False
    )
    UNUSED_CATEGORY = _Description("categories without objects", "They are left out.", False)


class Diagnostics:
    """Counts the problems of one file or directory, and keeps the first examples of each."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: Counter[Problem] = Counter()
        self.examples: dict[Problem, list[str]] = defaultdict(list)
        self.notes: dict[str, None] = {}  # an ordered set of sentences that state decisions

    def add(self, problem: Problem, example: str) -> None:
        self.counts[problem] += 1
        if self.counts[problem] <= _MAX_REPORT_EXAMPLES:
            self.examples[problem].append(example)

    def build_report(self) -> list[ProblemReport]:
        return [
            {
                "kind": problem.name.lower(),
                "fatal": problem.value.is_fatal,
                "count": count,
                "examples": self.examples[problem],
                "message": self._format_message(problem, count),
            }
            for problem, count in self.counts.items()
        ]

    def raise_if_fatal(self) -> None:
        if messages := [entry["message"] for entry in self.build_report() if entry["fatal"]]:
            raise UserError("\n".join(messages))

    def _format_message(self, problem: Problem, count: int) -> str:
        examples = self.examples[problem][:_MAX_MESSAGE_EXAMPLES]
        listed = "; ".join([*examples, "..."] if count > len(examples) else examples)
        return f"{self.name}: {problem.value.subject}: {count} ({listed}). {problem.value.advice}"
