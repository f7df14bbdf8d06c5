"""Training on crops, and validation on images that need tiles."""

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from helpers import MODEL, make_box_polygon, read_json, run_cli, save_json
from pycocotools.coco import COCO

from mp_polarmask import Predictor
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.crop_pool import CropPool
from mp_polarmask.evaluation import partitioning
from mp_polarmask.evaluation.evaluator import compute_average_precisions
from mp_polarmask.evaluation.threshold_metrics import compute_threshold_metrics
from mp_polarmask.evaluation.validation_inference import build_validation_inference
from mp_polarmask.inference import scale_selection


def test_crop_pool_reuses_decoded_images_and_aligns_masks():
    np.random.seed(0)
    crop_pool = CropPool(crop_size=100, max_bytes=0)
    decoded_records = []

    def decode_record(record):
        decoded_records.append(record)
        image = np.zeros((800, 900, 3), np.uint8)
        image[700:730, 40:60] = 255
        annotation = {
            "segmentation": [make_box_polygon(40, 700, 60, 730)],
            "category_id": record["file_name"],
        }
        return image, EdgeAnnotations.from_annotations([annotation])

    distinct_crops = set()
    for step in range(400):
        record, image, annotations = crop_pool.sample_crop({"file_name": step % 7}, decode_record)
        masks = annotations.to_model_input(100, 100)["instances"].gt_masks.to_bitmasks().tensor
        assert np.array_equal(masks.any(0), image[..., 0] > 0)
        assert set(annotations.classes) <= {record["file_name"]}
        distinct_crops.add((record["file_name"], len(masks)))
    assert len(crop_pool.images) == 2
    assert len(decoded_records) < 10
    assert len(distinct_crops) >= 8


@pytest.mark.usefixtures("without_plots")
def test_run_on_crops_validates_and_predicts_with_tiles(
    trained_run, shapes_directory, dense_image_directory, tmp_path, caplog
):
    crop_run = tmp_path / "run"
    arguments = ["--config-file", shapes_directory / "tiny.yaml"]
    arguments += [
        "--train-json",
        dense_image_directory / "crowd.json",
        "--val-json",
        dense_image_directory / "crowd.json",
    ]
    settings = ["INPUT.CROP_ZOOM", 1, "INPUT.MIN_SIZE_TEST", -1, "INPUT.MAX_SIZE_TEST", -1]
    settings += ["MODEL.WEIGHTS", trained_run / "model_final.pth", "SOLVER.BASE_LR", 1e-4]
    settings += [f"{MODEL}.SCORE_THRESH_TEST", 0.5]
    assert run_cli("train", *arguments, *settings, "OUTPUT_DIR", crop_run) == 0
    baseline_ap50 = RunDirectory(trained_run).read_metrics()[-1]["segm/AP50"]
    assert RunDirectory(crop_run).read_metrics()[-1]["segm/AP50"] > 0.6 * baseline_ap50
    caplog.clear()
    assert len(Predictor(crop_run)(dense_image_directory / "crowd.png")["instances"]) > 150
    assert not caplog.text


def test_validation_scale_does_not_depend_on_weights(
    trained_run, dense_image_directory, monkeypatch
):
    monkeypatch.setattr(scale_selection, "probe_field_of_view", None)
    artifact = load_model_artifact(trained_run)
    mapper, predict_inputs = build_validation_inference(artifact.cfg, artifact.build_model())
    decisions = []

    def record_decision(predictor, image, decision, limits):
        decisions.append(decision)

    monkeypatch.setattr(Predictor, "_predict_image", record_decision)
    for object_size in (40, 400):
        annotation = {"bbox": [0, 0, object_size, object_size], "bbox_mode": 1}
        predict_inputs(
            [
                mapper(
                    {"file_name": dense_image_directory / "crowd.png", "annotations": [annotation]}
                )
            ]
        )
    assert [decision.scale_factor for decision in decisions] == [1, None]


def test_evaluation_in_patches_matches_full_image_metrics(
    run_predict, dense_image_directory, tmp_path, monkeypatch
):
    results_path = tmp_path / "results.json"
    arguments = ["--input", dense_image_directory / "crowd.png", "--tile", 96, "--threshold", 0.45]
    assert run_predict(*arguments, "--results", results_path) == 0
    detections = read_json(results_path)
    dataset = read_json(dense_image_directory / "crowd.json")
    for annotation_id, annotation in enumerate(dataset["annotations"], 1):
        rle = annotation["segmentation"]
        annotation |= {
            "id": annotation_id,
            "iscrowd": int(annotation_id % 50 == 0),
            "area": int(mask_utils.area(rle)),
            "bbox": mask_utils.toBbox(rle).tolist(),
        }
    dataset["images"][0] |= {"width": 1152, "height": 1152}
    gt_path = save_json(tmp_path / "ground_truth.json", dataset)
    metrics = []
    for max_pair_count in (1e9, 0):  # the full image, then patches
        monkeypatch.setattr(partitioning, "_MAX_PAIR_COUNT", max_pair_count)
        coco_gt, results = partitioning.partition_dense_images(COCO(gt_path), detections)
        aps = [
            compute_average_precisions(coco_gt, results, task, 10**5)["AP"]
            for task in ("segm", "bbox")
        ]
        metrics.append([*aps, compute_threshold_metrics(coco_gt, results)["best_f1"]["F1"]])
    assert len(coco_gt.imgs) > 2
    assert metrics[0] == pytest.approx(metrics[1], abs=0.02)
