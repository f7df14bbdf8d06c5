import cv2
import numpy as np
import pycocotools.mask as mask_utils
import pytest
import torch
from detectron2.structures import Instances
from helpers import build_targets, get_gt_masks, read_json

from mp_polarmask import UserError
from mp_polarmask.data.datasets import ReaderOptions, read_labels
from mp_polarmask.outputs.dataset_writers import DatasetDirectoryWriter
from mp_polarmask.outputs.output_files import OutputFiles
from mp_polarmask.outputs.polygons import convert_mask_to_polygons
from mp_polarmask.structures.bridging import bridge_polygon_holes
from mp_polarmask.structures.mask_crop import MaskCrop


def compute_iou(mask1, mask2):
    return (mask1 & mask2).sum() / (mask1 | mask2).sum()


@pytest.mark.parametrize("seed", range(25))
def test_polygons_preserve_holes_and_small_components(seed):
    rng = np.random.default_rng(seed)
    noise = cv2.blur(rng.random((50, 60)), (seed % 9 + 2,) * 2)
    mask = noise > np.quantile(noise, rng.uniform(0.2, 0.97))
    parts = convert_mask_to_polygons(MaskCrop(0, 0, mask))
    for polygons in (parts, [bridge_polygon_holes(parts)]):
        segmentation = [polygon.ravel().tolist() for polygon in polygons]
        coco_mask = (
            mask_utils.decode(mask_utils.merge(mask_utils.frPyObjects(segmentation, 50, 60))) > 0
        )
        target_mask = get_gt_masks(build_targets(segmentation, size=(50, 60)))[0].numpy()
        assert min(compute_iou(coco_mask, mask), compute_iou(target_mask, mask)) >= 0.98


@pytest.mark.parametrize("name", ["out/a.json", "out/data.yaml", "out"])
def test_dataset_round_trips_and_modified_labels_are_not_overwritten(
    run_predict, shapes_directory, tmp_path, name
):
    arguments = [
        "--input",
        shapes_directory / "images/val_000[123].png",
        "--dataset",
        tmp_path / name,
    ]
    for _ in range(2):
        assert run_predict(*arguments, "--threshold", 0.4, "--results", tmp_path / "r.json") == 0
    (labels,) = read_labels(tmp_path / name, ReaderOptions()).annotation_sets
    annotations = [annotation for record in labels.records for annotation in record["annotations"]]
    results = read_json(tmp_path / "r.json")
    assert len(annotations) == len(results) > 3 and len(labels.records) == 3
    for annotation, result in zip(annotations, results):
        mask = get_gt_masks(build_targets(annotation["segmentation"], size=(96, 96)))[0].numpy()
        assert compute_iou(mask, mask_utils.decode(result["segmentation"]) > 0) >= 0.98
        assert labels.categories[annotation["category_id"]] == result["category_name"]
    corrected = max(
        path for path in (tmp_path / "out").rglob("*") if path.suffix in (".txt", ".json")
    )
    corrected.write_text("corrected")
    assert run_predict(*arguments) == 1 and corrected.read_text() == "corrected"


def test_second_yolo_write_keeps_existing_class_ids_and_images(shapes_directory, tmp_path):
    def create_writer(image_name):
        image_paths = {"a.png": shapes_directory / "images" / image_name}
        return DatasetDirectoryWriter(tmp_path / "data.yaml", image_paths, OutputFiles("labels"))

    first_writer = create_writer("val_0001.png")
    second_writer = create_writer("val_0002.png")
    first_writer.register_classes(["no", "dog"])
    empty_instances = Instances((9, 9), pred_classes=torch.zeros(0), pred_rles=[])
    first_writer.write_annotations(
        {"file_name": "a.png", "width": 9, "height": 9}, empty_instances, None
    )
    second_writer.register_classes(["ant", "dog", "no"])
    assert second_writer.yolo_class_ids == [2, 1, 0]
    with pytest.raises(UserError, match="different image"):
        second_writer.check_writable()


def test_coco_file_resolves_to_inputs_instead_of_adjacent_visualizations(
    run_predict, sample_image_path, tmp_path
):
    outputs = ["--output", tmp_path, "--dataset", tmp_path / "a.json"]
    assert run_predict("--input", sample_image_path, *outputs) == 0
    (labels,) = read_labels(tmp_path / "a.json", ReaderOptions()).annotation_sets
    assert labels.records[0]["file_name"] == str(sample_image_path)
