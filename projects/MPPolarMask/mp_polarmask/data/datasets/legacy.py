"""DATASETS.LEGACY_READING: a run of format version 2 keeps the labels that it was trained on.

That version read one label set of a directory, and no split lists. Other label files were no error,
and neither were many YOLO backgrounds. labelme's rectangles were objects. So was each value of a
mask, and a class list named only class masks and the values of `--shapes connected`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from .class_lists import COLOR_FLAG
from .diagnostics import Diagnostics, Problem
from .inventory import Inventory
from .label_files import Format, LabelFiles
from .label_sources import LabelSource
from .mask_runs import MaskSummary, count_parts

LEGACY_IGNORED = "not read with DATASETS.LEGACY_READING"
_DOCUMENT_FORMATS = (Format.LABELME, Format.COCO, Format.YOLO_YAML)  # in order of precedence


def select_legacy_format(
    files: LabelFiles, inventory: Inventory, diagnostics: Diagnostics
) -> Format | None:
    """Return the JSON or YAML format that is nearest to the root, and ignore the other formats.

    Without such a file, the labels are YOLO files or masks, and the result is None.
    """
    documents = files.documents
    depths = {
        label_format: min(len(path.parts) for path in documents[label_format])
        for label_format in _DOCUMENT_FORMATS
        if documents[label_format]
    }
    selected = min(depths, key=depths.__getitem__, default=None)
    kept_formats = {selected, Format.CLASS_LIST, Format.SPLIT_LIST}
    if selected in (None, Format.YOLO_YAML):
        kept_formats.add(Format.YOLO)
    ignored = [path for key in documents.keys() - kept_formats for path in documents.pop(key)]
    if selected is Format.YOLO_YAML:
        paths = sorted(documents[selected], key=lambda path: (len(path.parts), path.stem != "data"))
        documents[selected] = {paths[0]: documents[selected][paths[0]]}
        ignored += paths[1:]
    inventory.ignore(ignored, LEGACY_IGNORED)
    for path in sorted(ignored):
        diagnostics.add(Problem.LEGACY_UNREAD, inventory.format_path(path))
    return selected


def select_legacy_sources(
    sources: Sequence[LabelSource], document_format: Format | None
) -> list[LabelSource]:
    """Drop a COCO file without a split beside a training file, and the deeper of YOLO and masks."""
    if document_format is Format.COCO and any("train" in s.list_splits() for s in sources):
        return [source for source in sources if any(source.list_splits())]
    if document_format or not sources:
        return list(sources)
    nearest = min(sources, key=lambda source: len(source.path.parts))
    return [source for source in sources if source.format is nearest.format]


def has_legacy_instance_ids(summaries: Mapping[Path, MaskSummary]) -> bool:
    """Whether values have few regions. Other masks were refused, so no run was trained on them."""
    part_counts = [count for s in summaries.values() for count in count_parts(s, s.values > 0)]
    is_binary = len({value for s in summaries.values() for value in s.values.tolist()}) <= 2
    return sum(part_counts) <= (1.1 if is_binary else 2.2) * len(part_counts)


def select_legacy_mask_values(summaries: Mapping[Path, MaskSummary], has_object_files: bool) -> str:
    """Return `--mask-values`. Only the files of single objects were thresholded."""
    items = [] if has_object_files else ["plain"]
    if any(0 in summary.values for summary in summaries.values()):
        items.append("background=0")
    return ",".join(items)


def format_legacy_value(value: int) -> str:
    """Return the name of an unlisted class. A colour was the integer 0xRRGGBB."""
    if value < COLOR_FLAG:
        return str(value)
    return str((value >> 32 & 0xFF) << 16 | (value >> 16 & 0xFF) << 8 | value & 0xFF)
