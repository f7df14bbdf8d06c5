"""What every reader receives and returns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UserError
from ..image_io import read_header
from .coco_builder import CocoBuilder, CocoDocument
from .diagnostics import Diagnostics, Problem
from .inventory import Inventory
from .label_files import Format, LabelFiles
from .naming import Layout
from .options import ReaderOptions
from .pairing import ImageIndex
from .parsed import ParsedLabels, ParsedObject

NO_IMAGE = "no image, or no single one, has its name"


@dataclass
class ReaderContext:
    options: ReaderOptions
    inventory: Inventory
    files: LabelFiles
    layout: Layout
    index: ImageIndex
    mask_scores: dict[Path, int]


class LabelSource(ABC):
    """One set of labels in one format, paired with its images."""

    def __init__(self, label_format: Format, path: Path) -> None:
        self.format = label_format
        self.path = path  # the file or directory that stands for it in messages
        self.diagnostics = Diagnostics(str(path))
        self.splits: dict[Path, str | None] = {}  # for each image that it labels
        self.label_files: dict[Path, Format] = {}  # all that it consumed
        self.missing_image_count = 0  # images that it labels, but that were not located

    def __str__(self) -> str:
        return f"the {self.format.value} labels in {self.path}"

    @abstractmethod
    def get_objects(self, image: Path) -> list[ParsedObject]:
        """Return the objects in one of `splits`, to compare them with another source's."""

    @abstractmethod
    def has_only_boxes(self) -> bool: ...

    @abstractmethod
    def remove_split(self, split: str) -> list[Path]:
        """Remove the images of `split`, and return them with the label files of only those."""

    @abstractmethod
    def build_documents(self) -> list[CocoDocument]: ...

    def list_splits(self) -> set[str | None]:
        return set(self.splits.values())


@dataclass
class LabelledImage:
    label_paths: list[Path]  # empty for a background image without a label file
    objects: list[ParsedObject] = field(default_factory=list)
    size: tuple[int, int] | None = None  # (width, height)


class ParsedSource(LabelSource):
    """A source whose reader returns `ParsedObject`s."""

    def __init__(self, label_format: Format, path: Path, layout: Layout) -> None:
        super().__init__(label_format, path)
        self.layout = layout
        self.images: dict[Path, LabelledImage] = {}
        self.class_names: list[str] = []  # in the source's order, if it has one

    def add_image(self, path: Path, image: LabelledImage, split: str | None = None) -> None:
        """`split` defaults to that of the label file's directory, or else of the image's."""
        self.label_files |= dict.fromkeys(image.label_paths, self.format)
        if earlier := self.images.get(path):
            if _list_shapes(earlier.objects) != _list_shapes(image.objects):
                names = " and ".join(map(str, [*earlier.label_paths, *image.label_paths]))
                self.diagnostics.add(Problem.SEVERAL_LABEL_FILES, f"{path.name}: {names}")
            return
        self.images[path] = image
        directories = (file.parent for file in (*image.label_paths[:1], path))
        splits = filter(None, map(self.layout.get_split, directories))
        self.splits[path] = split or next(splits, None)

    def add_parser_notes(self, labels: ParsedLabels) -> None:
        self.diagnostics.notes |= dict.fromkeys(labels.notes)
        for record in labels.skipped:
            self.diagnostics.add(Problem[record.reason.name], record.location)

    def get_objects(self, image: Path) -> list[ParsedObject]:
        return self.images[image].objects

    def has_only_boxes(self) -> bool:
        objects = (item for image in self.images.values() for item in image.objects)
        return {item.is_box for item in objects} == {True}

    def remove_split(self, split: str) -> list[Path]:
        removed = [path for path, image_split in self.splits.items() if image_split == split]
        label_paths = {file for path in removed for file in self.images[path].label_paths}
        for path in removed:
            del self.images[path], self.splits[path]
        label_paths -= {file for image in self.images.values() for file in image.label_paths}
        for path in label_paths:
            del self.label_files[path]
        return [*removed, *label_paths]

    def build_documents(self) -> list[CocoDocument]:
        objects = (item for image in self.images.values() for item in image.objects)
        builder = CocoBuilder(self.path, self.layout.root, self.class_names, objects)
        for path, image in self.images.items():
            builder.add_image(self.splits[path], path, image.size, image.objects)
        return list(builder.documents.values())


def find_common_directory(paths: Collection[Path]) -> Path:
    directories = {path.parent for path in paths}
    common = min(directories)
    for directory in directories:
        while not directory.is_relative_to(common):
            common = common.parent
    return common


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the displayed (width, height), or None if the file is unreadable.

    Validation reports an unreadable image with the other problems.
    """
    try:
        return read_header(path).oriented_size
    except UserError:
        return None


def _list_shapes(objects: Iterable[ParsedObject]) -> list[object]:
    return [(item.class_name, item.segmentation) for item in objects]
