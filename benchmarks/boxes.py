#!/usr/bin/env python
"""Measures `annotate` and training from boxes, on data sets whose true masks are known.

Each data set is a directory with train.json, val.json and images/. Finished work under --output is
reused, and interrupted work resumes.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils
import torch
from PIL import Image
from pycocotools.coco import COCO
from timing import describe_machine, format_speedup

from mp_polarmask import annotate_boxes, train_model
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.config.defaults import DEFAULT_SAM_MODEL
from mp_polarmask.evaluation.partitioning import build_coco_index

Masks = dict[int, dict[str, Any]]  # RLE, by annotation id


def write_subset(source: Path, image_count: int | None, directory: Path) -> tuple[Path, Path]:
    """Write a seeded sample of the images of `source`: with its true masks, and with only boxes."""
    content = json.loads(source.read_bytes())
    random.Random(0).shuffle(content["images"])
    content["images"] = content["images"][:image_count]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] in image_ids]
    directory.mkdir(parents=True, exist_ok=True)
    true_path = directory / "true.json"
    true_path.write_text(json.dumps(content))
    for annotation in content["annotations"]:
        if not annotation.get("iscrowd"):
            del annotation["segmentation"]
    box_path = directory / "boxes.json"
    box_path.write_text(json.dumps(content))
    return true_path, box_path


def load_coco(path: Path) -> COCO:
    return build_coco_index(json.loads(path.read_bytes()))


def read_masks(path: Path) -> Masks:
    coco = load_coco(path)
    return {key: coco.annToRLE(item) for key, item in coco.anns.items() if not item.get("iscrowd")}


def compute_ious(actual: Masks, expected: Masks) -> np.ndarray:
    """An object without a mask in `actual` has an IoU of 0."""
    return np.array(
        [
            mask_utils.iou([actual[key]], [rle], [0])[0, 0] if key in actual else 0
            for key, rle in expected.items()
        ]
    )


def measure_iou(data: Path, directory: Path, image_count: int | None) -> str:
    true_path, box_path = write_subset(data / "val.json", image_count, directory)
    output = directory / "masks.json"
    if not output.exists():
        annotate_boxes(box_path, output, images=data / "images")
    ious = compute_ious(read_masks(output), read_masks(true_path))
    return f"mean IoU {ious.mean():.3f} of {len(ious)} objects; {(ious < 0.5).mean():.1%} under 0.5"


def measure_training(data: Path, directory: Path, image_count: int | None) -> str:
    aps = []
    for path in write_subset(data / "train.json", image_count, directory):
        run = RunDirectory(directory / path.stem)
        train_model(
            path,
            images=data / "images",
            val_data=data / "val.json",
            config_file="finetune_mobile",
            output_directory=run.path,
            image_size=256,
            batch_size=8,
            resume=True,
            overrides={"SOLVER.MAX_ITER": 300, "TEST.EVAL_PERIOD": 0, "SEED": 1},
        )
        aps.append(run.read_metrics()[-1]["segm/AP"])
    return f"mask AP {aps[0]:.1f} from masks, {aps[1]:.1f} from boxes: {aps[1] / aps[0]:.0%}"


def run_plain_loop(box_path: Path, image_directory: Path) -> Masks:
    """The usage of transformers' documentation, with all boxes of an image in one call."""
    from transformers import Sam2Model, Sam2Processor

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = Sam2Model.from_pretrained(DEFAULT_SAM_MODEL, dtype=torch.float32)
    model = model.to(device)
    processor: Any = Sam2Processor.from_pretrained(DEFAULT_SAM_MODEL)
    coco = load_coco(box_path)
    rles = {}
    for image_id, image_annotations in coco.imgToAnns.items():
        annotations = [item for item in image_annotations if not item.get("iscrowd")]
        image = Image.open(image_directory / coco.imgs[image_id]["file_name"]).convert("RGB")
        boxes = [[x, y, x + w, y + h] for x, y, w, h in (item["bbox"] for item in annotations)]
        inputs = processor(images=image, input_boxes=[boxes], return_tensors="pt").to(device)
        with torch.no_grad():
            logits = model(**inputs, multimask_output=False).pred_masks
        (masks,) = processor.post_process_masks(logits, inputs["original_sizes"])
        for item, mask in zip(annotations, masks[:, 0].byte().cpu().numpy()):
            rles[item["id"]] = mask_utils.encode(np.asfortranarray(mask))
    return rles


def measure_speed(data: Path, directory: Path, image_count: int | None) -> str:
    """Both times include loading the model. On one thread they are CPU times."""
    from transformers import Sam2Model, Sam2Processor  # noqa: F401 (neither side pays the import)

    true_path, box_path = write_subset(data / "val.json", image_count, directory)
    images = data / "images"
    jobs: dict[str, Callable[[], Masks]] = {
        "annotate": lambda: read_masks(
            annotate_boxes(box_path, directory / "masks.json", images=images).output
        ),
        "plain loop": lambda: run_plain_loop(box_path, images),
    }
    is_serial = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    read_clock = time.process_time if is_serial else time.perf_counter
    seconds = []
    lines = []
    for name, job in jobs.items():
        start_time = read_clock()
        masks = job()
        seconds.append(read_clock() - start_time)
        ious = compute_ious(masks, read_masks(true_path))
        lines.append(f"{name} {seconds[-1]:.1f} s, mean IoU {ious.mean():.3f} of {len(ious)}")
    return "; ".join([*lines, format_speedup(seconds[1] / seconds[0], 2)])


MEASUREMENTS = {"iou": measure_iou, "training": measure_training, "speed": measure_speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("data", type=Path, nargs="+", help="the data sets' directories")
    parser.add_argument("--image-count", type=int, help="of each data set (default: all)")
    parser.add_argument("--output", type=Path, default=Path("output/boxes"))
    arguments = parser.parse_args()
    print(describe_machine())
    for data in arguments.data:
        name = f"{arguments.measurement}_{data.name}_{arguments.image_count or 'all'}"
        measure = MEASUREMENTS[arguments.measurement]
        result = measure(data.absolute(), arguments.output / name, arguments.image_count)
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
