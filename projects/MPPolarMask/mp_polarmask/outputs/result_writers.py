"""Writes detections as JSON and CSV, incrementally."""

import csv
import io
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances

from ..config import get_option
from ..errors import UserError
from ..structures.mask_crop import MaskCrop, iterate_mask_crops
from .measures import INTENSITIES, LENGTHS, measure_intensities, measure_shape

Result = dict[str, Any]

# The measurements that users select, in the order of the table.
COLUMN_GROUPS = {
    "area": ("area",),
    "position": ("center_x", "center_y", "left", "top", "width", "height"),
    "shape": (*LENGTHS, "orientation", "solidity", "touches_border"),
    "intensity": INTENSITIES,
}
_SOURCE_COLUMNS = ("file_name", "frame", "time")
_LENGTH_EXPONENTS = {"area": 2} | dict.fromkeys(LENGTHS, 1)  # of the columns that have a unit


def convert_to_coco_results(instances: Instances, image_id: int) -> list[Result]:
    """Takes `pred_rles` or `pred_masks`. Each `category_id` is still the class's index."""
    results = instances_to_coco_json(instances.to("cpu"), image_id)
    if instances.has("pred_rles"):
        for result, rle in zip(results, instances.pred_rles):
            result["segmentation"] = rle
    return results


@dataclass
class ResultFormatter:
    """Adds an object's source, class name and measurements to its COCO result."""

    class_names: Sequence[str]
    category_ids: Sequence[int]
    pixels_per_unit: float | None = None
    class_indices: Sequence[int] | None = None  # the classes that were searched for; None: all
    column_groups: Sequence[str] = tuple(COLUMN_GROUPS)

    def select_measurements(
        self, columns: str | Iterable[str] | None, pixels_per_unit: float | None
    ) -> Self:
        """Return a copy with these keys of `COLUMN_GROUPS` (None: all) and this calibration."""
        groups = parse_column_groups(columns)
        validate_pixels_per_unit(pixels_per_unit)
        return replace(self, column_groups=groups, pixels_per_unit=pixels_per_unit)

    def list_columns(self, instances: Instances, image: Result) -> list[str]:
        """Return the table's columns for one image, without those that do not apply to it."""
        columns = [column for column in _SOURCE_COLUMNS if column in image]
        columns += ["object_id", "track_id"] if instances.has("track_ids") else ["object_id"]
        columns += ["category_name", "score"]
        for group in self.column_groups:
            for column in COLUMN_GROUPS[group]:
                has_unit = self.pixels_per_unit and column in _LENGTH_EXPONENTS
                columns += [column, f"{column}_in_units"] if has_unit else [column]
        return columns

    def iterate_rows(
        self, instances: Instances, image: Result, values: np.ndarray
    ) -> Iterator[list[Any]]:
        """Yield the cells of `list_columns` for each instance."""
        columns = self.list_columns(instances, image)
        for result in self.measure_instances(instances, image, values):
            position = [*result["center"], *map(round, result["bbox"])]
            result.update(zip(COLUMN_GROUPS["position"], position))
            yield [result[column] for column in columns]

    def format_results(
        self, instances: Instances, image: Result
    ) -> Iterator[tuple[Result, MaskCrop]]:
        source = {key: image[key] for key in _SOURCE_COLUMNS if key in image}
        results_and_crops = zip(
            convert_to_coco_results(instances, image["id"]), iterate_mask_crops(instances)
        )
        for number, (result, crop) in enumerate(results_and_crops, 1):
            index = result["category_id"]
            result |= source | {
                "object_id": number,
                "category_id": self.category_ids[index],
                "category_name": self.class_names[index],
                "area": crop.area,
                "center": [round(value, 2) for value in crop.compute_centroid()],
            }
            if instances.has("track_ids"):
                result["track_id"] = int(instances.track_ids[number - 1])
            yield self._add_unit_columns(result), crop

    def measure_instances(
        self, instances: Instances, image: Result, values: np.ndarray
    ) -> Iterator[Result]:
        for result, crop in self.format_results(instances, image):
            if "shape" in self.column_groups:
                result |= measure_shape(crop, *instances.image_size)
            if "intensity" in self.column_groups:
                result |= measure_intensities(crop, values)
            yield self._add_unit_columns(result)

    def _add_unit_columns(self, result: Result) -> Result:
        return result | {
            f"{column}_in_units": result[column] / self.pixels_per_unit**exponent
            for column, exponent in _LENGTH_EXPONENTS.items()
            if self.pixels_per_unit and column in result
        }


def parse_column_groups(columns: str | Iterable[str] | None) -> list[str]:
    """Return the keys of `COLUMN_GROUPS` that `columns` names, in its order. None names all."""
    names = [columns] if isinstance(columns, str) else COLUMN_GROUPS if columns is None else columns
    groups = list(dict.fromkeys(names))
    for group in groups:
        get_option("A column group", group, COLUMN_GROUPS)
    return groups


def validate_pixels_per_unit(pixels_per_unit: float | None) -> None:
    if pixels_per_unit is not None and not 0 < pixels_per_unit < math.inf:
        raise UserError(f"The pixels per unit must be positive, not {pixels_per_unit}.")


# Takes one image's COCO record, its instances, and its stored values of shape [H, W, C].
Writer = Callable[[Result, Instances, np.ndarray], None]
WriterFactory = Callable[[Path, ResultFormatter], AbstractContextManager[Writer]]


def select_result_writer(path: Path) -> WriterFactory:
    """Return the writer of the result format that the suffix of `path` names."""
    formats: dict[str, WriterFactory] = {".json": open_json_writer, ".csv": open_csv_writer}
    if path.suffix.lower() not in formats:
        raise UserError(f"A results file must be {' or '.join(formats)}, not {path}.")
    return formats[path.suffix.lower()]


@contextmanager
def open_json_writer(path: Path, formatter: ResultFormatter) -> Iterator[Writer]:
    with open_text_file(path) as file, open_json_list(file) as append_item:

        def write_results(image: Result, instances: Instances, values: np.ndarray) -> None:
            for result in formatter.measure_instances(instances, image, values):
                append_item(result)

        yield write_results


@contextmanager
def open_csv_writer(path: Path, formatter: ResultFormatter) -> Iterator[Writer]:
    """A row for each object."""
    with open_table(path) as append_rows:

        def write_results(image: Result, instances: Instances, values: np.ndarray) -> None:
            columns = formatter.list_columns(instances, image)
            append_rows(columns, formatter.iterate_rows(instances, image, values))

        yield write_results


@contextmanager
def open_count_writer(path: Path, formatter: ResultFormatter) -> Iterator[Writer]:
    """A row for each image and class, also where there are no objects."""
    with open_table(path) as append_rows:

        def write_results(image: Result, instances: Instances, _: np.ndarray) -> None:
            counts = instances.pred_classes.bincount(minlength=len(formatter.class_names)).tolist()
            source = [image.get("file_name"), image.get("frame")]
            append_rows(
                ["file_name", "frame", "category_name", "count"],
                (
                    [*source, formatter.class_names[index], counts[index]]
                    for index in formatter.class_indices or range(len(counts))
                ),
            )

        yield write_results


@contextmanager
def open_table(path: Path) -> Iterator[Callable[[Sequence[str], Iterable[Sequence[Any]]], None]]:
    """Yield a function that appends rows, given their column names, to the CSV file `path`.

    The header is the union of all columns, so the rows are spooled to disk until it is known.
    """
    header: list[str] = []
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as spool:

        def append_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
            for index, column in enumerate(columns):
                if column not in header:
                    header.insert(header.index(columns[index - 1]) + 1 if index else 0, column)
            for row in rows:
                print(json.dumps(dict(zip(columns, map(escape_formula, row)))), file=spool)

        yield append_rows
        spool.seek(0)
        with open_text_file(path, "utf-8-sig") as file:  # Excel needs the BOM to read UTF-8.
            table = csv.DictWriter(file, header)
            table.writeheader()
            table.writerows(map(json.loads, spool))


def escape_formula(value: Any) -> Any:
    """Keeps a spreadsheet from running a name as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def open_text_file(path: Path, encoding: str = "utf-8") -> io.TextIOWrapper:
    return path.open("w", encoding=encoding, errors="replace", newline="")


@contextmanager
def open_json_list(file: io.TextIOWrapper) -> Iterator[Callable[[Result], None]]:
    separator = "\n"

    def append_item(item: Result) -> None:
        nonlocal separator
        file.write(separator + json.dumps(item))
        separator = ",\n"

    file.write("[")
    yield append_item
    file.write("\n]")
