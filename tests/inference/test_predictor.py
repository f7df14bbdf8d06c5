import copy
import json
from pathlib import Path

import cv2
import numpy as np
import pycocotools.mask as mask_utils
import pytest
import shapely
import torch
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from detectron2.utils.visualizer import Visualizer
from helpers import needs_gpu, read_json
from PIL import Image
from torchvision.ops import masks_to_boxes

from mp_polarmask import Predictor, UserError, get_config, outlines
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.data.input_images import load_input_image
from mp_polarmask.inference import predictor as predictor_module
from mp_polarmask.ops import rasterize_polygons


@pytest.fixture(scope="module")
def predictor(trained_run):
    return Predictor(trained_run, threshold=0.2, device="cpu")


@pytest.fixture
def cfg(trained_run):
    overrides = ["MODEL.WEIGHTS", trained_run / "model_final.pth", "MODEL.DEVICE", "cpu"]
    return get_config(trained_run / "config.yaml", overrides)


def test_model_works_with_detectron2_predictor_evaluator_and_visualizer(
    cfg, trained_run, shapes_directory
):
    register_coco_instances(
        "stock", {}, str(shapes_directory / "val.json"), str(shapes_directory / "images")
    )
    default_predictor = DefaultPredictor(cfg)
    evaluator = COCOEvaluator("stock", distributed=False)
    evaluator._metadata.thing_dataset_id_to_contiguous_id = {1: 0, 2: 1, 3: 2}
    evaluator.reset()
    for record in read_json(shapes_directory / "val.json")["images"]:
        image = cv2.imread(str(shapes_directory / "images" / record["file_name"]))
        prediction = default_predictor(image)
        evaluator.process([{"image_id": record["id"]}], [prediction])
    # Training computed this AP from RLEs, with our subclass of the evaluator.
    expected_ap = RunDirectory(trained_run).read_metrics()[-1]["segm/AP"]
    assert evaluator.evaluate()["segm"]["AP"] == pytest.approx(expected_ap, abs=0.01)
    instances = prediction["instances"][:3].to("cpu")
    assert Visualizer(image).draw_instance_predictions(instances).get_image().shape == image.shape


def test_predictor_fields_agree_at_original_size(predictor, sample_image_path):
    instances = predictor(cv2.resize(cv2.imread(str(sample_image_path)), (431, 300)))["instances"]
    masks = instances.pred_masks
    assert len(instances) > 0
    assert masks.shape == (len(instances), 300, 431) and masks.dtype == torch.bool
    assert instances.pred_centers.shape == (len(instances), 5, 2)
    assert torch.equal(masks, rasterize_polygons(instances.pred_polygons, 300, 431))
    expected_boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    assert torch.equal(instances.pred_boxes.tensor, expected_boxes)
    assert (instances.scores.diff() <= 0).all() and instances.scores[-1] > 0.2


def test_predictor_matches_default_predictor(predictor, cfg, sample_image_path):
    image = cv2.resize(cv2.imread(str(sample_image_path)), (250, 200))
    actual = predictor(image)["instances"][:2]
    expected = DefaultPredictor(cfg)(image)["instances"][:2]
    assert torch.allclose(actual.scores, expected.scores, atol=0.01)
    assert torch.allclose(actual.pred_polygons, expected.pred_polygons, atol=1)


def test_predictor_gives_same_masks_for_every_input_type(predictor, sample_image_path):
    image = cv2.imread(str(sample_image_path))
    read_only_image = np.asarray(Image.open(sample_image_path))[:, :, ::-1]
    equivalent_inputs = [
        sample_image_path,
        str(sample_image_path),
        Image.open(sample_image_path),
        read_only_image,
        cv2.cvtColor(image, cv2.COLOR_BGR2BGRA),
        image * np.uint16(257),
    ]
    first_instances = predictor(image)["instances"]
    expected = copy.deepcopy(first_instances)
    cropped, *predictions, _ = predictor([image[:50], *equivalent_inputs, image[..., 0]])
    for prediction in predictions:
        assert torch.equal(prediction["instances"].pred_masks, expected.pred_masks)
    assert cropped["instances"].image_size == (50, 96)
    # Later calls do not overwrite an earlier result.
    assert torch.equal(first_instances.pred_masks, expected.pred_masks)
    assert torch.equal(first_instances.scores, expected.scores)


@pytest.mark.parametrize("size", [(1, 1), (1, 4000), (4000, 1)])
def test_predictor_accepts_edge_of_one_pixel(trained_run, size):
    instances = Predictor(trained_run, threshold=0)(np.zeros(size, np.uint8))["instances"]
    assert instances.pred_masks.shape[1:] == size


@pytest.mark.parametrize(
    "image",
    [
        None,
        np.zeros((4, 4, 3), complex),
        np.zeros((0, 4), np.uint8),
        np.zeros((3, 9, 9), np.uint8),
        "missing.png",
    ],
)
def test_predictor_rejects_invalid_image(predictor, image):
    with pytest.raises(UserError):
        predictor(image)


def test_rle_and_polygon_formats_match_bitmasks(predictor, trained_run, sample_image_path):
    expected = predictor(sample_image_path)["instances"]
    with_rles, with_polygons = (
        Predictor(trained_run, threshold=0.2, masks=mask_format, device="cpu")(sample_image_path)[
            "instances"
        ]
        for mask_format in ("rle", "polygon")
    )
    assert not with_rles.has("pred_masks") and not with_polygons.has("pred_masks")
    assert torch.equal(with_polygons.pred_polygons, expected.pred_polygons)
    is_best = expected.scores == expected.scores[0]
    decoded_masks = mask_utils.decode(list(with_rles[is_best].pred_rles))
    assert np.array_equal(decoded_masks, expected[is_best].pred_masks.permute(1, 2, 0))
    for rings, expected_rings in zip(outlines(with_rles), outlines(expected), strict=True):
        assert np.array_equal(rings[0], expected_rings[0])


@pytest.mark.parametrize("density", [0.2, 0.6, 0.95])
def test_outlines_are_simple_rings_that_enclose_exactly_the_mask(density):
    mask = np.zeros((30, 40), bool)
    mask[3:, 5:35] = np.random.default_rng(0).random((27, 30)) < density
    instances = Instances(
        (30, 40),
        pred_masks=torch.from_numpy(mask[None]),
        pred_boxes=Boxes(torch.tensor([[5, 3, 35, 30]])),
    )
    rings = [shapely.LinearRing(ring) for ring in outlines(instances)[0]]
    assert all(ring.is_simple for ring in rings)
    y, x = np.mgrid[:30, :40] + 0.5
    winding_numbers = sum(
        (1 if ring.is_ccw else -1) * shapely.contains_xy(shapely.Polygon(ring), x, y)
        for ring in rings
    )
    assert np.array_equal(winding_numbers, mask)


def test_concatenated_rle_instances_support_indexing_and_json(trained_run, sample_image_path):
    instances = Predictor(trained_run, threshold=0.2, masks="rle", device="cpu")(sample_image_path)[
        "instances"
    ]
    doubled = Instances.cat([instances, instances])
    is_best = doubled.scores == doubled.scores[0]
    assert list(doubled[is_best].pred_rles) == [instances.pred_rles[0]] * 2
    assert json.loads(json.dumps(doubled[1].pred_rles)) == [instances.pred_rles[1]]


def test_predictor_decodes_list_of_files_lazily(predictor, sample_image_path, monkeypatch):
    events = []
    predict_batch = predictor.network.predict

    def record_decoding(source, normalizer):
        if isinstance(source, Path):
            events.append("decode")
        return load_input_image(source, normalizer)

    def record_prediction(*arguments):
        events.append("predict")
        return predict_batch(*arguments)

    monkeypatch.setattr(predictor_module, load_input_image.__name__, record_decoding)
    monkeypatch.setattr(predictor.network, "predict", record_prediction)
    assert len(predictor([sample_image_path] * 3)) == 3
    assert events == ["decode", "predict"] * 3


@needs_gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_gpu_predictor_matches_cpu(predictor, trained_run, sample_image_path, cuda_graphs):
    image = cv2.imread(str(sample_image_path))
    images = [image, image[::-1], image[:60]]
    gpu_predictor = Predictor(trained_run, threshold=0.2, cuda_graphs=cuda_graphs)
    gpu_predictions = [*map(gpu_predictor, images), *gpu_predictor(images)]
    for gpu_prediction, cpu_prediction in zip(gpu_predictions, predictor(images) * 2):
        actual = gpu_prediction["instances"].to("cpu")[0]
        expected = cpu_prediction["instances"][0]
        assert torch.allclose(actual.scores, expected.scores, atol=0.02)
        assert (actual.pred_masks ^ expected.pred_masks).sum() < 0.1 * expected.pred_masks.sum()
