"""Writes one random data set in each label format and layout, for tests and benchmarks.

Objects are L-shaped polygons on pixel edges, so that every format stores them exactly.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.sax.saxutils import quoteattr

import numpy as np
import roifile
import tifffile
from PIL import Image

WIDTH, HEIGHT = 64, 32
CLASS_NAMES = ["cat", "no", "crème brûlée"]
_CELL_SIZE = 16  # Each object has a cell of the image to itself.
_NAME_PATTERNS = ["img_{}", "{}", "Scan {}.v2", "été-{}"]


@dataclass
class Instance:
    class_index: int
    points: np.ndarray  # (6, 2)
    mask: np.ndarray  # (HEIGHT, WIDTH)

    @property
    def class_name(self) -> str:
        return CLASS_NAMES[self.class_index]


@dataclass
class Sample:
    name: str
    pixels: np.ndarray
    instances: list[Instance]


def generate_samples(seed: int, count: int) -> list[Sample]:
    rng = np.random.default_rng(seed)
    pattern = _NAME_PATTERNS[seed % len(_NAME_PATTERNS)]
    samples = []
    for index in range(count):
        pixels = rng.integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
        pixels = np.asarray(Image.fromarray(pixels).resize((WIDTH, HEIGHT)))
        cell_indices = rng.permutation(WIDTH * HEIGHT // _CELL_SIZE**2)[: rng.integers(2, 5)]
        instances = [_generate_instance(rng, cell_index) for cell_index in cell_indices]
        samples.append(Sample(pattern.format(index), pixels, instances))
    return samples


def _generate_instance(rng: np.random.Generator, cell_index: int) -> Instance:
    row, column = divmod(cell_index, WIDTH // _CELL_SIZE)
    left, middle_x, right = _CELL_SIZE * column + rng.integers([1, 6, 11], [4, 10, 15])
    top, middle_y, bottom = _CELL_SIZE * row + rng.integers([1, 6, 11], [4, 10, 15])
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top:bottom, left:right] = True
    mask[top:middle_y, middle_x:right] = False
    x = [left, middle_x, middle_x, right, right, left]
    y = [top, top, middle_y, middle_y, bottom, bottom]
    return Instance(int(rng.integers(len(CLASS_NAMES))), np.c_[x, y], mask)


def write_file(path: Path, content: Any) -> Path:
    """Write text, an array as an image, or anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, np.ndarray):
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    elif path.suffix == ".tif":
        tifffile.imwrite(path, content)
    else:
        Image.fromarray(content).save(path, quality=95, subsampling=0)
    return path


def _write_images(root: Path, samples: list[Sample], pattern: str) -> Iterator[tuple[Sample, Path]]:
    for sample in samples:
        yield sample, write_file(root / pattern.format(sample.name), sample.pixels)


def write_coco(
    root: Path, samples: list[Sample], labels: str = "labels.json", images: str = "{}.png"
) -> None:
    entries = []
    annotations = []
    for image_id, (sample, path) in enumerate(_write_images(root, samples, images)):
        entries.append({"id": image_id, "file_name": path.name, "width": WIDTH, "height": HEIGHT})
        annotations += [
            {"image_id": image_id, "category_id": instance.class_index}
            | {"segmentation": [instance.points.ravel().tolist()]}
            for instance in sample.instances
        ]
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASS_NAMES)]
    content = {"images": entries, "annotations": annotations, "categories": categories}
    write_file(root / labels, content)


def write_yolo(
    root: Path,
    samples: list[Sample],
    labels: str = "labels/{}.txt",
    images: str = "images/{}.png",
    class_file: str = "classes.txt",
    row_suffix: str = "",
) -> None:
    for sample, _ in _write_images(root, samples, images):
        rows = (
            " ".join(map(str, [item.class_index, *(item.points / (WIDTH, HEIGHT)).ravel()]))
            for item in sample.instances
        )
        write_file(root / labels.format(sample.name), "".join(f"{r}{row_suffix}\n" for r in rows))
    yaml_text = f"train: {Path(images).parent}\nnames: [{', '.join(CLASS_NAMES)}]"
    write_file(root / class_file, yaml_text if ".yaml" in class_file else "\n".join(CLASS_NAMES))


def write_labelme(
    root: Path, samples: list[Sample], labels: str = "{}.json", images: str = "{}.png"
) -> None:
    for sample, path in _write_images(root, samples, images):
        shapes = [{"label": i.class_name, "points": i.points.tolist()} for i in sample.instances]
        write_file(root / labels.format(sample.name), {"shapes": shapes, "imagePath": path.name})


def write_masks(
    root: Path, samples: list[Sample], labels: str = "masks/{}.png", images: str = "images/{}.png"
) -> None:
    """With a second `{}` in `labels`, or `{1}`, each object gets a file."""
    for sample, _ in _write_images(root, samples, images):
        masks = [instance.mask for instance in sample.instances]
        if labels.format("", 0) == labels.format("", 1):
            ids = np.tensordot(np.arange(1, len(masks) + 1), masks, 1).astype(np.uint8)
            write_file(root / labels.format(sample.name), ids)
        else:
            for index, mask in enumerate(masks):
                write_file(root / labels.format(sample.name, index), mask)


def write_voc(root: Path, samples: list[Sample]) -> None:
    write_masks(root, samples, "SegmentationObject/{}.png", "JPEGImages/{}.jpg")
    for sample in samples:
        classes = sum((item.class_index + 1) * item.mask for item in sample.instances)
        write_file(root / f"SegmentationClass/{sample.name}.png", np.asarray(classes, np.uint8))
    write_file(root / "class_names.txt", "\n".join(["_background_", *CLASS_NAMES]))


def write_via(root: Path, samples: list[Sample]) -> None:
    content = {}
    for sample, path in _write_images(root, samples, "{}.png"):
        regions = [
            {
                "shape_attributes": {"name": "polygon"}
                | dict(zip(["all_points_x", "all_points_y"], instance.points.T.tolist())),
                "region_attributes": {"class": instance.class_name},
            }
            for instance in sample.instances
        ]
        content[path.name] = {"filename": path.name, "regions": regions}
    write_file(root / "via_region_data.json", content)


def write_cvat(root: Path, samples: list[Sample]) -> None:
    lines = ["<annotations><version>1.1</version>"]
    for sample, path in _write_images(root, samples, "images/{}.png"):
        lines.append(f'<image name={quoteattr(path.name)} width="{WIDTH}" height="{HEIGHT}">')
        for instance in sample.instances:
            points = ";".join(f"{x},{y}" for x, y in instance.points)
            lines.append(f'<polygon label="{instance.class_name}" points="{points}"/>')
        lines.append("</image>")
    write_file(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def write_label_studio(root: Path, samples: list[Sample]) -> None:
    tasks = []
    for sample, path in _write_images(root, samples, "images/{}.png"):
        regions = [
            {"type": "polygonlabels", "original_width": WIDTH, "original_height": HEIGHT}
            | {
                "value": {
                    "points": (100 * instance.points / (WIDTH, HEIGHT)).tolist(),
                    "polygonlabels": [instance.class_name],
                }
            }
            for instance in sample.instances
        ]
        data = {"image": f"/data/upload/1/0a1b2c3d-{path.name}"}
        tasks.append({"data": data, "annotations": [{"result": regions}]})
    write_file(root / "project.json", tasks)


def write_geojson(root: Path, samples: list[Sample]) -> None:
    for sample, path in _write_images(root, samples, "{}.tif"):
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [i.points[[*range(6), 0]].tolist()]},
                "properties": {"classification": {"name": i.class_name}},
            }
            for i in sample.instances
        ]
        write_file(
            path.with_suffix(".geojson"), {"type": "FeatureCollection", "features": features}
        )


def write_imagej(root: Path, samples: list[Sample], labels: str, images: str) -> None:
    for sample, _ in _write_images(root, samples, images):
        with zipfile.ZipFile(root / labels.format(sample.name), "w") as archive:
            for index, instance in enumerate(sample.instances):
                roi = roifile.ImagejRoi.frompoints(instance.points)
                roi.roitype = roifile.ROI_TYPE.POLYGON
                archive.writestr(f"{index}.roi", roi.tobytes())


type Writer = Callable[[Path, list[Sample]], None]

WRITERS_WITH_CLASSES: dict[str, Writer] = {
    "coco": write_coco,
    "coco 2017": partial(write_coco, labels="annotations/instances.json", images="photos/{}.jpg"),
    "yolo": partial(write_yolo, class_file="data.yaml"),
    "yolo class list": write_yolo,
    "yolo capitals": partial(write_yolo, labels="Labels/{}.TXT", class_file="data.yaml"),
    "yolo flat": partial(write_yolo, labels="{}.txt", images="{}.jpg"),
    "yolo confidence": partial(write_yolo, row_suffix=" 0.91"),
    "yolo tracked": partial(write_yolo, row_suffix=" 0.91 1"),
    "labelme": write_labelme,
    "labelme apart": partial(write_labelme, labels="json/{}.json", images="pics/{}.jpg"),
    "voc": write_voc,
    "via": write_via,
    "cvat": write_cvat,
    "label studio": write_label_studio,
    "geojson": write_geojson,
}
WRITERS_WITHOUT_CLASSES: dict[str, Writer] = {
    "masks": write_masks,
    "cellpose": partial(write_masks, labels="{}_masks.tif", images="{}_img.tif"),
    "ome": partial(write_masks, labels="GT/{}.tif", images="raw/{}.ome.tif"),
    "qupath tiles": partial(write_masks, labels="{}.png", images="{}.jpg"),
    "directory per image": partial(write_masks, labels="{}/image_mask.png", images="{}/image.png"),
    "mask word in ancestor": partial(
        write_masks, labels="cell_seg/ground truth/{}.png", images="cell_seg/tissue/{}.png"
    ),
    "dsb 2018": partial(write_masks, labels="{}/masks/{}.png", images="{0}/images/{0}.png"),
    "object directories": partial(write_masks, labels="masks/{}/{}.png"),
    "numbered objects": partial(write_masks, labels="masks/{}_mask_{}.png"),
    "imagej": partial(write_imagej, labels="{}_RoiSet.zip", images="{}.png"),
    "imagej directories": partial(write_imagej, labels="{}/RoiSet.zip", images="{}/scan.png"),
}
WRITERS = WRITERS_WITH_CLASSES | WRITERS_WITHOUT_CLASSES
