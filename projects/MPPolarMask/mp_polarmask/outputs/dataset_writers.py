"""Writes detections as COCO, YOLO or labelme annotations, to correct and train on."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path

import numpy as np
import yaml
from detectron2.structures import Instances

from ..errors import UserError
from ..structures.bridging import bridge_polygon_holes
from ..structures.mask_crop import iterate_mask_crops
from .output_files import OutputFiles
from .polygons import convert_mask_to_polygons
from .result_writers import Result, ResultFormatter, Writer, open_json_list, open_text_file

_DESCRIPTION = "Model-labelled by MP-PolarMask"

# An instance's class index, its polygons of shape (V, 2) in pixels, and its labelme description.
_InstancePolygons = tuple[int, list[np.ndarray], str]


@contextmanager
def open_coco_writer(
    path: Path, formatter: ResultFormatter, image_directory: Path
) -> Iterator[Writer]:
    """Yield a writer that streams annotations to the COCO file `path`.

    Args:
        image_directory: the root of the images' file names. It is stored as `info.image_folder`,
            relative to `path`.
    """
    id_offset = max(1 - min(formatter.category_ids), 0)  # CVAT reads category 0 as no category.
    category_ids = [category_id + id_offset for category_id in formatter.category_ids]
    formatter = replace(formatter, category_ids=category_ids)
    relative_directory = os.path.relpath(image_directory.resolve(), path.parent.resolve())
    images: list[Result] = []
    annotation_id = 0
    with open_text_file(path) as file:
        info = json.dumps({"description": _DESCRIPTION, "image_folder": relative_directory})
        file.write(f'{{"info": {info}, "annotations": ')
        with open_json_list(file) as append_item:

            def write_annotations(image: Result, instances: Instances, _: np.ndarray) -> None:
                nonlocal annotation_id
                images.append(image)
                for result, crop in formatter.format_results(instances, image):
                    annotation_id += 1
                    polygons = [part.ravel().tolist() for part in convert_mask_to_polygons(crop)]
                    append_item(
                        result | {"id": annotation_id, "iscrowd": 0, "segmentation": polygons}
                    )

            yield write_annotations
        categories = [
            {"id": category_id, "name": name, "supercategory": ""}
            for category_id, name in zip(category_ids, formatter.class_names)
        ]
        file.write(f', "images": {json.dumps(images)}, "categories": {json.dumps(categories)}}}')


@dataclass
class DatasetDirectoryWriter:
    """Writes a YOLO or labelme data set: a copy of each image, and a label file for it."""

    path: Path  # YOLO's data.yaml, or labelme's directory
    image_paths: Mapping[str, Path]  # by the `file_name` in results
    files: OutputFiles
    class_names: list[str] = field(default_factory=list)
    yolo_class_ids: list[int] = field(default_factory=list)  # by class index

    @property
    def is_yolo(self) -> bool:
        return self.path.suffix.lower() in (".yaml", ".yml")

    def check_writable(self) -> None:
        """Check every output path, so that a corrected label file stops the job at its start."""
        names_by_label_path: dict[Path, str] = {}
        for name, image_path in self.image_paths.items():
            copy_path, label_path = self._get_output_paths(name)
            first_name = names_by_label_path.setdefault(label_path, name)
            if first_name != name:
                raise UserError(
                    f"{name} and {first_name} have the same label file, {label_path}. Rename one."
                )
            self.files.check_writable(label_path)
            if not _is_same_file(copy_path, image_path):
                self.files.check_writable(copy_path)
                if _has_different_content(copy_path, image_path) and not self.files.overwrite:
                    raise UserError(
                        f"{copy_path} is a different image from {image_path}. Choose another "
                        "directory for --dataset."
                    )
        if self.is_yolo:
            self.files.check_writable(self.path)

    def register_classes(self, class_names: list[str], has_splits: bool = False) -> None:
        """Set the class names. For YOLO, write data.yaml, in which existing class ids are kept.

        With `has_splits`, each image's name starts with `train/` or `val/`.
        """
        self.class_names = class_names
        if not self.is_yolo:
            return
        stored_names = {}
        if self.files.is_generated(self.path):
            stored_names = yaml.safe_load(self.path.read_bytes()).get("names", {})
        names = list(dict.fromkeys([*stored_names.values(), *class_names]))
        self.yolo_class_ids = [names.index(name) for name in class_names]
        directories = {key: f"images/{key}" if has_splits else "images" for key in ("train", "val")}
        text = yaml.safe_dump(directories | {"names": dict(enumerate(names))}, allow_unicode=True)
        self._write_text(self.path, f"# {_DESCRIPTION}\n{text}")

    def write_annotations(self, image: Result, instances: Instances, _: np.ndarray) -> None:
        """This method is a `Writer`."""
        polygons = map(convert_mask_to_polygons, iterate_mask_crops(instances))
        objects = zip(instances.pred_classes.tolist(), polygons, repeat(_DESCRIPTION))
        self.write_polygons(image, list(objects))

    def write_polygons(self, image: Result, objects: list[_InstancePolygons]) -> None:
        """Copy the image, and write its label file."""
        image_path = self.image_paths[image["file_name"]]
        copy_path, label_path = self._get_output_paths(image["file_name"])
        if not _is_same_file(copy_path, image_path):
            with self.files.write_atomically(copy_path) as temporary_path:
                shutil.copyfile(image_path, temporary_path)
        if self.is_yolo:
            self._write_text(label_path, self._format_yolo(image, objects))
        else:
            self._write_text(label_path, self._format_labelme(image, copy_path.name, objects))

    def _get_output_paths(self, name: str) -> tuple[Path, Path]:
        """Return the paths of the image's copy and of its label file."""
        if self.is_yolo:
            root = self.path.parent
            return root / "images" / name, (root / "labels" / name).with_suffix(".txt")
        return self.path / name, (self.path / name).with_suffix(".json")

    def _format_yolo(self, image: Result, objects: list[_InstancePolygons]) -> str:
        lines = []
        for class_index, polygons, _ in objects:
            points = bridge_polygon_holes(polygons) / (image["width"], image["height"])
            coordinates = (f"{value:.7f}" for value in points.ravel().clip(0, 1))
            lines.append(" ".join([str(self.yolo_class_ids[class_index]), *coordinates]) + "\n")
        return "".join(lines)

    def _format_labelme(
        self, image: Result, image_name: str, objects: list[_InstancePolygons]
    ) -> str:
        shapes = [
            {
                "label": self.class_names[class_index],
                "points": polygon.tolist(),
                "shape_type": "polygon",
                "group_id": group_id if len(polygons) > 1 else None,
                "description": description,
                "flags": {},
            }
            for group_id, (class_index, polygons, description) in enumerate(objects, 1)
            for polygon in polygons
        ]
        document = {
            "version": "5.0.1",
            "flags": {},
            "shapes": shapes,
            "imagePath": image_name,
            "imageData": None,
            "imageHeight": image["height"],
            "imageWidth": image["width"],
        }
        return json.dumps(document, indent=1)

    def _write_text(self, path: Path, text: str) -> None:
        with self.files.write_atomically(path) as temporary_path:
            temporary_path.write_text(text, "utf-8")


def _is_same_file(path1: Path, path2: Path) -> bool:
    return path1.exists() and path2.exists() and path1.samefile(path2)


def _has_different_content(path1: Path, path2: Path) -> bool:
    return path1.exists() and path2.exists() and not filecmp.cmp(path1, path2, shallow=False)
