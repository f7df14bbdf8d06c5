"""`inspect_dataset`, the function behind `mp-polarmask inspect`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from tabulate import tabulate

from ..data.catalog import finalize_annotation_sets, merge_annotation_sets
from ..data.datasets import ReaderOptions, read_labels
from ..data.datasets.diagnostics import ProblemReport
from ..errors import UserError
from ..evaluation.annotation_checks import find_annotation_problems
from ..evaluation.dataset_statistics import (
    DatasetStatistics,
    compute_dataset_statistics,
    draw_oracle_results,
)
from ..evaluation.iou_upper_bound import PRESETS
from ..formatting import format_count
from ..outputs.output_files import OutputFiles
from .options import PathLike, ReaderArguments, get_reader_fields
from .process_state import isolate_process_state


class DatasetReport(DatasetStatistics):
    problems: list[ProblemReport]
    notes: list[str]
    images_checked: bool
    splits: dict[str, int]  # image counts
    files: dict[str, list[str] | dict[str, list[str]]]  # paths, by status


@dataclass(frozen=True, repr=False)
class InspectionResult:
    """The result of `inspect_dataset`. `print` and a notebook show it as the command does.

    Attributes:
        report: the content of `inspect --json`, such as "instances", "classes" and "problems".
        file_summary: the number of files with each status, as text.
        is_trainable: False if a problem prevents training.
    """

    report: DatasetReport
    file_summary: str

    @property
    def is_trainable(self) -> bool:
        return not any(problem["fatal"] for problem in self.report["problems"])

    def __repr__(self) -> str:
        return _format_report(self.report, self.file_summary)


@isolate_process_state()
def inspect_dataset(
    data: PathLike,
    *,
    images: PathLike | None = None,
    rays: int = 36,
    draw_worst: PathLike | None = None,
    overwrite: bool = False,
    **reader_arguments: Unpack[ReaderArguments],
) -> InspectionResult:
    """Validate labels and compute their statistics, as `mp-polarmask inspect` does.

    Args:
        data: labels in any supported format: a file, directory or zip.
        images: their image directory, if it is elsewhere.
        rays: the rays per contour for the mask IoU upper bounds, a multiple of 4.
        draw_worst: a .png file, for the objects with the lowest upper bounds.
        overwrite: replace `draw_worst` even if MP-PolarMask did not write it.
        reader_arguments: see `ReaderArguments`.

    Raises:
        UserError: if the labels cannot be read at all. Other problems are part of the result.
    """
    if rays < 4 or rays % 4:
        raise UserError(f"--rays must be a multiple of 4, not {rays}.")
    image_directory = Path(images) if images else None
    options = ReaderOptions(
        image_directory, require_images=False, **get_reader_fields(reader_arguments)
    )
    dataset = read_labels(Path(data), options)
    annotation_sets = dataset.annotation_sets
    finalize_annotation_sets(annotation_sets, options)
    splits = {
        split: merge_annotation_sets([item for item in annotation_sets if item.split == split])
        for split in dict.fromkeys(item.split for item in annotation_sets)
    }
    all_diagnostics = [*dataset.diagnostics, find_annotation_problems(list(splits.items()))]
    merged_set = merge_annotation_sets(list(splits.values()))
    output_path = Path(draw_worst) if draw_worst else None
    # Without --images, a COCO file's names may be relative to either of these.
    roots = (Path(), Path(data).parent) if output_path else ()
    image_paths = (root / record["file_name"] for root in roots for record in merged_set.records)
    output_files = OutputFiles("fits", overwrite, image_paths)
    if output_path:
        if output_path.suffix != ".png":
            raise UserError(f"--draw-worst takes a .png file, not {output_path}.")
        output_files.check_writable(output_path)
    statistics, worst_results = compute_dataset_statistics(merged_set, rays)
    report: DatasetReport = {
        **statistics,
        "problems": [entry for item in all_diagnostics for entry in item.build_report()],
        "notes": [note for item in all_diagnostics for note in item.notes],
        "images_checked": all(item.has_images for item in annotation_sets),
        "splits": {split: len(item.records) for split, item in splits.items() if split},
        "files": dataset.inventory.build_report(),
    }
    if output_path:
        with output_files.write_atomically(output_path) as temporary_path:
            draw_oracle_results(worst_results, list(merged_set.categories.values()), temporary_path)
    return InspectionResult(report, dataset.inventory.summarize_counts())


def _format_report(report: DatasetReport, file_counts: str) -> str:
    upper_bounds = [
        [f"all ({report['ceiling_instances']})", *report["ceiling"].values()],
        [f"concave ({report['concave_instances']})", *report["concave_ceiling"].values()],
    ]
    counts = (
        f"{format_count(report['images'], 'image')} ({report['empty_images']} empty), "
        f"{format_count(report['instances'], 'object')}, "
        f"{format_count(report['crowds'], 'crowd region')}"
    ) + "".join(f"; {format_count(n, 'image')} in {key}" for key, n in report["splits"].items())
    sizes = ", ".join(f"{count} {size}" for size, count in report["sizes"].items())
    problems = [
        f"{'Error' if problem['fatal'] else 'Note'}: {problem['message']}"
        for problem in report["problems"]
    ]
    if not report["images_checked"]:
        problems.append("Note: the images were not checked. Name their directory with --images.")
    return "\n\n".join(
        [
            counts,
            tabulate(report["classes"].items(), ["class", "objects"], disable_numparse=True),
            "\n".join([f"Files: {file_counts}.", *report["notes"]]),
            f"Of {format_count(report['measured_instances'], 'object')} measured: {sizes}; "
            f"{report['with_holes_or_parts']} with holes or several parts.",
            "Mean mask IoU with perfect rays or logits, on objects of 1,024 pixels or more:\n"
            + tabulate(upper_bounds, ["objects", *PRESETS], floatfmt=".3f"),
            "\n".join(problems or ["No problems."]),
            *report["advice"],
        ]
    )
