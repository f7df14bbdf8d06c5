"""`Prediction`, the result of one image or frame, with its table, visualization and files."""

import io
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image

from ..data.input_images import ImageReference, InputImage
from ..errors import UserError
from ..manifest import DATASET_KIND, LABEL_IMAGE_KIND
from ..outputs.dataset_writers import DatasetDirectoryWriter, open_coco_writer
from ..outputs.label_images import LabelImageWriter
from ..outputs.output_directory import VISUALIZATION_KIND, save_image
from ..outputs.output_files import OutputFiles
from ..outputs.result_writers import (
    Result,
    ResultFormatter,
    WriterFactory,
    open_count_writer,
    select_result_writer,
)
from ..outputs.supervision_bridge import convert_to_detections
from ..outputs.visualizer import draw_instances
from ..structures.mask_crop import (
    compute_mask_areas,
    convert_to_rle_instances,
    remove_overlaps,
    render_label_image,
)

if TYPE_CHECKING:
    import pandas as pd
    import supervision as sv

_MAX_DISPLAY_SIZE = 1600  # pixels, of the image that a notebook stores


@dataclass(frozen=True)
class ImageOrigin:
    """The source of a predicted image. A field is None where it does not apply."""

    path: Path | None = None  # absolute
    file_name: str | None = None  # in the results
    frame: int | None = None  # the 0-based index in a video or a multi-page file
    time: float | None = None  # seconds since the first frame of a video
    duration: float | None = None  # seconds until the next predicted frame

    @classmethod
    def from_source(cls, source: object) -> Self:
        if isinstance(source, (str, Path)):
            return cls(Path(source).absolute(), Path(source).name)
        return cls()


class Prediction(dict[str, Instances]):
    """The objects of one image or frame: Detectron2's `{"instances": Instances}`, with methods.

    The methods read the current `prediction["instances"]`, so a subset can be assigned to it. A
    notebook displays a prediction as its visualization. The `save_` methods write the formats of
    the `predict` command. Without `overwrite`, they raise `UserError` instead of replacing a file
    that this package did not write, or that was modified since.

    Example:
        >>> prediction = Predictor()("street.jpg", threshold=0.5)
        >>> prediction.to_dataframe().groupby("category_name").area.mean()
        >>> prediction.save_visualization("street_masks.jpg")

    Attributes:
        class_names: the name of each class index in `pred_classes`.
        origin: the image's `path`, `file_name`, `frame` index and `time` in seconds. Each is None
            where it does not apply.
    """

    def __init__(
        self,
        instances: Instances,
        image: InputImage | ImageReference,
        formatter: ResultFormatter,
        origin: ImageOrigin,
    ) -> None:
        super().__init__(instances=instances)
        self.class_names = formatter.class_names
        self.origin = origin
        self._image = image
        self._formatter = formatter

    def __repr__(self) -> str:
        counts = Counter(self["instances"].pred_classes.tolist()).most_common()
        objects = ", ".join(f"{count} {self.class_names[index]}" for index, count in counts)
        name = f" of {self.origin.file_name}" if self.origin.file_name else ""
        frame = "" if self.origin.frame is None else f", frame {self.origin.frame}"
        return f"<Prediction{name}{frame}: {objects or 'no objects'}>"

    def _repr_png_(self) -> bytes:
        image = self.plot_instances()
        image.thumbnail((_MAX_DISPLAY_SIZE, _MAX_DISPLAY_SIZE))
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return buffer.getvalue()

    def filter_instances(self, *, min_area: float = 0, exclusive: bool = False) -> Self:
        """Return a copy without small objects or overlaps. Its masks are `pred_rles`, on the CPU.

        Args:
            min_area: the minimum mask area, in pixels.
            exclusive: whether to assign overlapping pixels to the instance with the highest score.
        """
        validate_min_area(min_area)
        instances = convert_to_rle_instances(self["instances"])
        if exclusive:
            instances = remove_overlaps(instances, min_area)
        elif min_area:
            instances = instances[torch.from_numpy(compute_mask_areas(instances) >= min_area)]
        filtered = copy(self)
        filtered["instances"] = instances
        return filtered

    def to_dataframe(
        self, *, columns: str | Iterable[str] | None = None, pixels_per_unit: float | None = None
    ) -> "pd.DataFrame":
        """Return a table with one row per instance, and the columns of `--results F.csv`.

        Args:
            columns: the column groups to measure, of "area", "position", "shape" and "intensity".
                The default is all.
            pixels_per_unit: adds the area and lengths in physical units.
        """
        import pandas as pd

        formatter = self._formatter.select_measurements(columns, pixels_per_unit)
        record, instances, values = self.get_writer_arguments()
        rows = formatter.iterate_rows(instances, record, values)
        return pd.DataFrame(list(rows), columns=formatter.list_columns(instances, record))

    def to_supervision(self, *, masks: bool = True) -> "sv.Detections":
        """Return `supervision.Detections`, with class names and any track ids.

        Args:
            masks: whether to include the masks, as an `(N, H, W)` bool array.
        """
        return convert_to_detections(self["instances"], self.class_names, masks)

    def plot_instances(self, *, captions: bool = True, rays: bool = False) -> Image.Image:
        """Return the image in RGB, with the masks drawn on it.

        Args:
            captions: whether to draw class names, scores and track ids.
            rays: whether to draw the centers and rays of the polar contours.
        """
        return Image.fromarray(self.draw_visualization(captions, rays))

    def save_visualization(
        self,
        path: str | Path,
        *,
        captions: bool = True,
        rays: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write the image of `plot_instances` to a .png or .jpg file."""
        path = _check_suffix(path, ".png", ".jpg", ".jpeg")
        files = self._build_output_files(VISUALIZATION_KIND, overwrite)
        save_image(self.draw_visualization(captions, rays), path, files)

    def save_results(
        self,
        path: str | Path,
        *,
        columns: str | Iterable[str] | None = None,
        pixels_per_unit: float | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the table of `to_dataframe` to a .csv file, or COCO results to a .json file."""
        formatter = self._formatter.select_measurements(columns, pixels_per_unit)
        files = self._build_output_files("results", overwrite)
        self._write_file(Path(path), select_result_writer(Path(path)), formatter, files)

    def save_counts(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the number of objects of each class to a .csv file."""
        files = self._build_output_files("counts", overwrite)
        self._write_file(_check_suffix(path, ".csv"), open_count_writer, self._formatter, files)

    def save_label_image(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a .tif file whose pixel values are `object_id`, with 0 as the background."""
        path = _check_suffix(path, ".tif", ".tiff")
        files = self._build_output_files(LABEL_IMAGE_KIND, overwrite)
        with (
            files.write_atomically(path) as temporary_path,
            closing(LabelImageWriter(temporary_path)) as writer,
        ):
            writer.write_page(render_label_image(convert_to_rle_instances(self["instances"])))

    def save_dataset(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write model-labelled annotations of an image file, to correct and train on.

        Args:
            path: a .json file for COCO, a .yaml file for YOLO, or a directory for labelme.
        """
        path = Path(path)
        image_path = self.origin.path
        if image_path is None or self.origin.frame is not None:
            raise UserError("save_dataset needs the prediction of a single-page image file.")
        files = self._build_output_files(DATASET_KIND, overwrite)
        if path.suffix.lower() == ".json":
            open_writer = partial(open_coco_writer, image_directory=image_path.parent)
            self._write_file(path, open_writer, self._formatter, files)
            return
        dataset = DatasetDirectoryWriter(path, {image_path.name: image_path}, files)
        dataset.check_writable()
        dataset.register_classes(list(self.class_names))
        dataset.write_annotations(*self.get_writer_arguments())

    def load_image(self) -> InputImage:
        """Return the predicted image. A file of a list is decoded again."""
        return self._image.load_image() if isinstance(self._image, ImageReference) else self._image

    def draw_visualization(self, captions: bool = True, rays: bool = False) -> np.ndarray:
        """Return the image of `plot_instances` as an `(H, W, 3)` uint8 RGB array."""
        instances = self["instances"]
        if rays and not instances.has("pred_centers"):
            raise UserError("A file of format version 1 has no rays. Export its run again.")
        if not instances.has("pred_masks"):
            instances = convert_to_rle_instances(instances)
        return draw_instances(self.load_image().rgb, instances, self.class_names, rays, captions)

    def get_writer_arguments(self, image_id: int = 1) -> tuple[Result, Instances, np.ndarray]:
        """Return the arguments of a result writer: a COCO image record, RLEs and stored values."""
        instances = convert_to_rle_instances(self["instances"])
        height, width = instances.image_size
        origin = self.origin
        source = {"file_name": origin.file_name, "frame": origin.frame, "time": origin.time}
        record: Result = {"id": image_id, "height": height, "width": width}
        record |= {key: value for key, value in source.items() if value is not None}
        return record, instances, self.load_image().stored_values

    def _build_output_files(self, kind: str, overwrite: bool) -> OutputFiles:
        return OutputFiles(kind, overwrite, [self.origin.path] if self.origin.path else [])

    def _write_file(
        self, path: Path, open_writer: WriterFactory, formatter: ResultFormatter, files: OutputFiles
    ) -> None:
        with (
            files.write_atomically(path) as temporary_path,
            open_writer(temporary_path, formatter) as write_results,
        ):
            write_results(*self.get_writer_arguments())


def validate_min_area(min_area: float) -> None:
    if not 0 <= min_area < math.inf:
        raise UserError(f"The minimum area must be 0 or more pixels, not {min_area}.")


def _check_suffix(path: str | Path, *suffixes: str) -> Path:
    if Path(path).suffix.lower() not in suffixes:
        raise UserError(f"The suffix of {path} must be {' or '.join(suffixes)}.")
    return Path(path)
