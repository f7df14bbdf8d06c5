"""`annotate_boxes`, the function behind `mp-polarmask annotate`."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from ..checkpoint.model_loading import get_config
from ..config.finetuning import DEFAULT_CONFIG_NAME
from ..data.bit_depth import IntensityNormalizer
from ..data.box_masks import list_model_labelled, segment_boxes
from ..data.catalog import finalize_annotation_sets, merge_annotation_sets, report_diagnostics
from ..data.datasets import ReaderOptions, read_labels
from ..data.datasets.inventory import Status
from ..data.datasets.validation import AnnotationSet
from ..errors import UserError
from ..formatting import format_count
from ..manifest import DATASET_KIND
from ..outputs.contact_sheet import draw_contact_sheet
from ..outputs.dataset_writers import DatasetDirectoryWriter
from ..outputs.label_writers import build_copy_names, write_coco_file, write_dataset_directory
from ..outputs.output_files import OutputFiles
from .options import OverrideBuilder, Overrides, PathLike, ReaderArguments
from .process_state import isolate_process_state


@dataclass(frozen=True)
class AnnotationResult:
    """The result of `annotate_boxes`. `print` shows it as the command does.

    Attributes:
        output: the COCO file.
        written_paths: that file, and the data set and the contact sheet if they were requested.
        image_count: all images, also those without a box.
        new_mask_count: the boxes that were segmented.
        existing_mask_count: the objects and crowd regions that are unchanged.
        poor_mask_count: the model-labelled masks that training makes ignore regions, because their
            predicted IoU is under DATASETS.SAM_MIN_IOU.
    """

    output: Path
    written_paths: list[Path]
    image_count: int
    new_mask_count: int
    existing_mask_count: int
    poor_mask_count: int

    def __str__(self) -> str:
        return (
            f"{format_count(self.image_count, 'image')}: "
            f"{format_count(self.new_mask_count, 'new model-labelled mask')}, "
            f"{format_count(self.existing_mask_count, 'existing mask')}. "
            f"Poor masks, which training ignores: {self.poor_mask_count}.\n"
            f"Wrote {', '.join(map(str, self.written_paths))}."
        )


@isolate_process_state()
def annotate_boxes(
    data: PathLike,
    output: PathLike,
    *,
    images: PathLike | None = None,
    dataset: PathLike | None = None,
    contact_sheet: PathLike | None = None,
    model: PathLike | None = None,
    device: str | None = None,
    overrides: Overrides = (),
    overwrite: bool = False,
    **reader_arguments: Unpack[ReaderArguments],
) -> AnnotationResult:
    """Write a copy of the labels with SAM's mask for each box, as `mp-polarmask annotate` does.

    The same call resumes an interrupted job.

    Args:
        data: labels in any supported format: a file, directory or zip. They are never modified.
        output: the COCO file to write, with the suffix .json.
        images: the image directory of `data`, if it is elsewhere.
        dataset: also write the labels for correction: as YOLO if this is a .yaml file, and as
            labelme if it is a directory.
        contact_sheet: a .png or .jpg file, for the masks with the lowest predicted IoU.
        model: a SAM or SAM 2, by Hugging Face name or directory. Default: DATASETS.SAM_MODEL.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU, if there is one.
        overrides: config keys, such as INPUT.PIXEL_RANGE.
        overwrite: replace files that MP-PolarMask did not write, but never an input.
        reader_arguments: see `ReaderArguments`. `boxes` is always "segment".

    Raises:
        UserError: if the data, the model or an argument is invalid, or `transformers` is missing.
    """
    output_path = _check_suffix("--output", output, ".json")
    sheet_path = None
    if contact_sheet:
        sheet_path = _check_suffix("--contact-sheet", contact_sheet, ".png", ".jpg")
    if dataset and Path(dataset).suffix.lower() == ".json":
        raise UserError("--dataset takes a .yaml file or a directory. The COCO file is --output.")
    builder = OverrideBuilder(overrides)
    builder.set_value("--model", "DATASETS.SAM_MODEL", model)
    builder.set_device(device)
    builder.set_reader_options(reader_arguments)
    builder.set_value("`annotate`", "DATASETS.BOXES", "segment")
    cfg = get_config(DEFAULT_CONFIG_NAME, builder.build_list())

    labels, input_paths = _read_merged_labels(
        Path(data), ReaderOptions.from_config(cfg.DATASETS, images)
    )
    label_files = OutputFiles(DATASET_KIND, overwrite, input_paths)
    label_files.check_writable(output_path)
    sheet_files = OutputFiles("contact-sheet", overwrite, input_paths if sheet_path else ())
    if sheet_path:
        sheet_files.check_writable(sheet_path)
    if dataset:
        copies = build_copy_names(labels.records)
        image_paths = {name: Path(record["file_name"]) for name, record in copies.items()}
        dataset_writer = DatasetDirectoryWriter(Path(dataset), image_paths, label_files)
        dataset_writer.check_writable()

    cache_directory = output_path.with_name(f".{output_path.name}.box_masks")
    new_mask_count = segment_boxes(labels.records, cfg, cache_directory)
    with label_files.write_atomically(output_path) as temporary_path:
        write_coco_file(labels, temporary_path)
    if dataset:
        write_dataset_directory(dataset_writer, labels, copies)
    if sheet_path:
        normalizer = IntensityNormalizer.from_config(cfg)
        with sheet_files.write_atomically(sheet_path) as temporary_path:
            draw_contact_sheet(labels, normalizer, temporary_path, sheet_path.suffix[1:])
    shutil.rmtree(cache_directory, ignore_errors=True)
    predicted_ious = [item["predicted_iou"] for item in list_model_labelled(labels.records)]
    annotation_count = sum(len(record["annotations"]) for record in labels.records)
    return AnnotationResult(
        output=output_path,
        written_paths=[Path(path) for path in (output, dataset, contact_sheet) if path],
        image_count=len(labels.records),
        new_mask_count=new_mask_count,
        existing_mask_count=annotation_count - new_mask_count,
        poor_mask_count=sum(iou < cfg.DATASETS.SAM_MIN_IOU for iou in predicted_ious),
    )


def _check_suffix(flag: str, path: PathLike, *suffixes: str) -> Path:
    if Path(path).suffix.lower() not in suffixes:
        raise UserError(f"{flag} takes a {' or '.join(suffixes)} file, not {path}.")
    return Path(path)


def _read_merged_labels(path: Path, options: ReaderOptions) -> tuple[AnnotationSet, list[Path]]:
    """Return one set, in which each record has its "split", and the files that it was read from."""
    dataset = read_labels(path, replace(options, keeps_entries=True))
    finalize_annotation_sets(dataset.annotation_sets, options)
    report_diagnostics(dataset.diagnostics)
    for annotation_set in dataset.annotation_sets:
        for record in annotation_set.records:
            record["split"] = annotation_set.split
    statuses = dataset.inventory.statuses.items()
    input_paths = [
        file for file, status in statuses if status and status[0] in (Status.LABEL, Status.IMAGE)
    ]
    return merge_annotation_sets(dataset.annotation_sets), [path, *input_paths]
