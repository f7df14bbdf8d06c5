"""Collects parsed annotations as COCO's lists, one document for each split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .diagnostics import Diagnostics
from .naming import normalize_class_name
from .parsed import ParsedObject

DEFAULT_CLASS_NAME = "object"


@dataclass
class CocoDocument:
    """COCO's `images`, `annotations` and `categories`, before validation.

    An image entry may have a `resolved_path`. An annotation may have a `location` for messages,
    and `is_box` if its `segmentation` is only a bounding box.
    """

    content: dict[str, Any]
    split: str | None  # "train", "val" or "test", if the source states it
    image_directory: Path | None  # None if the images are not to be checked
    diagnostics: Diagnostics


class CocoBuilder:
    def __init__(
        self, path: Path, root: Path, class_names: Sequence[str], objects: Iterable[ParsedObject]
    ) -> None:
        """The categories are `class_names`, and then the other classes of `objects`, sorted."""
        self.path = path
        self.root = root
        self.documents: dict[str | None, CocoDocument] = {}
        used_names = {
            _get_class_name(item) for item in objects if item.class_name or not item.is_ignored
        }
        sorted_names = sorted(used_names, key=lambda name: (name.zfill(9) * name.isdecimal(), name))
        names = [*map(normalize_class_name, class_names), *sorted_names] or [DEFAULT_CLASS_NAME]
        self._category_ids = {name: index for index, name in enumerate(dict.fromkeys(names), 1)}
        # COCO needs a category for an ignore region that applies to all classes.
        self._ignore_id = min((self._category_ids[name] for name in used_names), default=1)

    def add_image(
        self,
        split: str | None,
        path: Path,
        size: tuple[int, int] | None,
        objects: Iterable[ParsedObject],
    ) -> None:
        content = self._get_document(split).content
        image_id = len(content["images"]) + 1
        width, height = size or (0, 0)
        entry = {"id": image_id, "file_name": str(path).removeprefix(f"{self.root}/")}
        content["images"].append(entry | {"width": width, "height": height, "resolved_path": path})
        for item in objects:
            is_classless = item.is_ignored and not item.class_name
            category_id = (
                self._ignore_id if is_classless else self._category_ids[_get_class_name(item)]
            )
            annotation = {
                "location": item.location,
                "image_id": image_id,
                "category_id": category_id,
                "segmentation": item.segmentation,
                "is_box": item.is_box,
            }
            if item.is_ignored:
                annotation |= {"iscrowd": 1, "attributes": {"iscrowd": True}}
            content["annotations"].append(annotation)

    def _get_document(self, split: str | None) -> CocoDocument:
        if split not in self.documents:
            categories = [{"id": key, "name": name} for name, key in self._category_ids.items()]
            content = {"images": [], "annotations": [], "categories": categories}
            diagnostics = Diagnostics(f"{self.path} ({split})" if split else str(self.path))
            self.documents[split] = CocoDocument(content, split, self.root, diagnostics)
        return self.documents[split]


def _get_class_name(item: ParsedObject) -> str:
    return normalize_class_name(item.class_name or "") or DEFAULT_CLASS_NAME
