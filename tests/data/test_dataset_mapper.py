from unittest.mock import Mock

import numpy as np
import pycocotools.mask as mask_utils
import pytest
import shapely
import torch
import torchvision.transforms.functional as TF
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.utils.env import seed_all_rng
from helpers import (
    build_ground_truth,
    build_targets,
    generate_random_polygon,
    get_gt_masks,
    make_box_polygon,
    make_box_rle,
)
from PIL import Image

from mp_polarmask import UserError, get_config
from mp_polarmask.data import PolarDatasetMapper
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.image_cache import ImageCache
from mp_polarmask.data.transforms import ColorJitter, ScaleTranslateTransform, get_flip_mode
from mp_polarmask.modeling.ground_truth import GroundTruth


@pytest.mark.parametrize("seed", range(20))
def test_clipping_matches_shapely(seed):
    rng = np.random.default_rng(seed)
    polygons = [generate_random_polygon(rng, rng.uniform(-10, 40, 2), 45) for _ in range(4)]
    annotations = EdgeAnnotations.from_annotations(
        [{"segmentation": [polygon.ravel()], "category_id": 0} for polygon in polygons]
    )
    targets = GroundTruth.from_inputs([annotations.clip_to_image(30, 40).to_model_input(40, 30)])
    regions = [shapely.Polygon(polygon) & shapely.box(0, 0, 30, 40) for polygon in polygons]
    regions = [region for region in regions if not region.is_empty]
    assert np.allclose(targets.boxes, [region.bounds for region in regions], atol=1e-4)
    edge_counts = targets.masks.offsets.diff().tolist()
    for edges, region in zip(targets.masks.edges.split(edge_counts), regions):
        # An equal perimeter rules out coincident edges, which enclose no area but stop rays.
        perimeter = (edges[:, 2:] - edges[:, :2]).norm(dim=1).sum()
        assert perimeter == pytest.approx(region.length, abs=1e-3)
        area = (edges[:, 0] * edges[:, 3] - edges[:, 1] * edges[:, 2]).sum() / 2
        assert area == pytest.approx(region.area, abs=1e-2)


def test_mapper_aligns_annotations_with_reduced_jpeg_decoding(tmp_path):
    Image.new("RGB", (2001, 1003)).save(tmp_path / "a.jpg")
    record = {
        "file_name": str(tmp_path / "a.jpg"),
        "width": 2001,
        "height": 1003,
        "annotations": [
            {"segmentation": [make_box_polygon(1000.5, 0, 2001, 1003)], "category_id": 0}
        ],
    }
    overrides = ["INPUT.MIN_SIZE_TRAIN", (200,), "INPUT.MAX_SIZE_TRAIN", 200]
    overrides += ["INPUT.SCALE_JITTER", (1.0, 1.0), "INPUT.RANDOM_FLIP", "none"]
    overrides += ["INPUT.MOSAIC", 0, "INPUT.COPY_PASTE", 0]
    mapper = PolarDatasetMapper(get_config("finetune_R_18", overrides), True)
    assert mapper(record)["instances"].gt_boxes.tensor.tolist() == [[100, 0, 200, 100]]
    with pytest.raises(UserError, match="1900 x 1003"):
        mapper(record | {"width": 1900})


def generate_augmented_samples(tmp_path, overrides):
    """Map one image 30 times. It has a red polygon of class 0 and a green bitmask of class 1."""
    image = np.zeros((60, 90, 3), np.uint8)
    image[5:25, 4:30, 0] = 255
    image[35:55, 60:80, 1] = 255
    Image.fromarray(image).save(tmp_path / "a.png")
    record = {
        "file_name": str(tmp_path / "a.png"),
        "width": 90,
        "height": 60,
        "annotations": [
            {"segmentation": [make_box_polygon(4, 5, 30, 25)], "category_id": 0},
            {"segmentation": image[..., 1] > 0, "category_id": 1},
        ],
    }
    sizes = ["INPUT.MIN_SIZE_TRAIN", (96,), "INPUT.MAX_SIZE_TRAIN", 128]
    cfg = get_config("finetune_R_18", [*sizes, "INPUT.COPY_PASTE", 0, *overrides])
    seed_all_rng(0)
    mapper = PolarDatasetMapper(cfg, True, mosaic_records=[record])
    return [mapper(record) for _ in range(30)]


def test_augmented_masks_align_with_pixels(tmp_path):
    overrides = ["INPUT.SCALE_JITTER", (0.5, 4.0), "INPUT.COLOR_JITTER", 0]
    samples = generate_augmented_samples(tmp_path, [*overrides, "INPUT.CROP.ENABLED", True])
    for sample in samples:
        masks = get_gt_masks(sample)
        for class_id in (0, 1):
            class_mask = masks[sample["instances"].gt_classes == class_id].any(0)
            channel = sample["image"][class_id]
            assert class_mask[channel > 220].all()
            assert not class_mask[channel < 35].any()
    instance_counts = [len(sample["instances"]) for sample in samples]
    assert min(instance_counts) == 0  # a crop without objects
    assert max(instance_counts) > 2  # a mosaic


@pytest.mark.parametrize(
    ("overrides", "has_flips"),
    [
        ([], False),
        (["INPUT.RANDOM_FLIP", "horizontal"], True),
        (["MODEL.MP_POLARMASK.NUM_CLASSES", 1], False),
        (["INPUT.RANDOM_FLIP", "auto"], False),
        (["DATASETS.TRAIN", ("coco_2017_train",)], True),
    ],
)
def test_mapper_flips_only_on_request_or_for_coco(tmp_path, overrides, has_flips):
    samples = generate_augmented_samples(tmp_path, [*overrides, "INPUT.MOSAIC", 0])
    centers = [sample["instances"].gt_boxes.get_centers() for sample in samples]
    is_unflipped = {bool(first[0] < second[0]) for first, second in centers}
    assert is_unflipped == ({True, False} if has_flips else {True})


@pytest.mark.parametrize(
    "hole", [[40, 30, 70, 30, 70, 60, 40, 60], [40, 30, 40, 60, 70, 60, 70, 30]]
)
def test_keyhole_polygon_has_hole_in_either_winding(hole):
    targets = build_ground_truth([[*make_box_polygon(20, 10, 90, 80), 20, 10, *hole, 40, 30]])
    edges = targets.masks.edges
    # The perimeter excludes the bridge, which would stop rays.
    assert (edges[:, 2:] - edges[:, :2]).norm(dim=1).sum() == 4 * 70 + 4 * 30
    assert targets.masks.rasterize_rois(torch.tensor([0]), targets.boxes, 70, 70).sum() == 4000


@pytest.mark.parametrize("seed", range(20))
def test_self_intersecting_polygon_targets_match_pycocotools(seed):
    polygons = np.random.default_rng(seed).uniform(0, 300, (2, 14)).tolist()
    expected = mask_utils.decode(mask_utils.merge(mask_utils.frPyObjects(polygons, 300, 300))) > 0
    actual = get_gt_masks(build_targets(polygons, size=(300, 300)))[0].numpy()
    assert (actual ^ expected).sum() < 0.02 * expected.sum()


@pytest.mark.parametrize("mapper_class", [PolarDatasetMapper, DatasetMapper])
def test_cropped_mask_does_not_extend_into_padding(tmp_path, mapper_class):
    Image.new("RGB", (40, 30), "white").save(tmp_path / "a.png")
    annotation = {
        "segmentation": make_box_rle(0, 0, 40, 30),
        "category_id": 0,
        "bbox": [0, 0, 40, 30],
        "bbox_mode": 0,
    }
    mapper = mapper_class(
        True,
        augmentations=[
            T.CropTransform(10, 5, 20, 20),
            ScaleTranslateTransform((20, 20), (30, 30), (5, 5), (40, 40)),
        ],
        image_format="RGB",
        use_instance_mask=True,
        instance_mask_format="bitmask",
    )
    sample = mapper({"file_name": str(tmp_path / "a.png"), "annotations": [annotation]})
    assert torch.equal(sample["instances"].gt_masks.tensor[0], sample["image"][0] == 255)


def test_flip_from_inherited_user_config_is_user_set(tmp_path):
    (tmp_path / "base.yaml").write_text("_BASE_: finetune_R_18\nINPUT: {RANDOM_FLIP: horizontal}")
    (tmp_path / "derived.yaml").write_text("_BASE_: base.yaml")
    assert get_flip_mode(get_config(tmp_path / "derived.yaml")) == "horizontal"
    assert get_flip_mode(get_config("finetune_R_18")) == "none"


@pytest.mark.parametrize(("max_bytes", "decode_count"), [(10**6, 1), (100, 2)])
def test_image_cache_returns_equal_copies_with_or_without_capacity(max_bytes, decode_count):
    pixels = np.random.default_rng(0).integers(256, size=(301, 90, 3), dtype=np.uint8)
    decode_image = Mock(return_value=(pixels, (90, 301)))
    cache = ImageCache(100, max_bytes)
    record = {"file_name": "a.png"}
    image, annotated_size = cache.read_image(record, decode_image)
    expected = image.copy()
    image[:] = 0
    assert np.array_equal(cache.read_image(record, decode_image)[0], expected)
    assert decode_image.call_count == decode_count
    assert expected.shape == (101, 30, 3)
    assert annotated_size == (90, 301)


def test_color_jitter_matches_torchvision():
    image = np.random.default_rng(0).integers(70, 150, size=(20, 30, 3), dtype=np.uint8)
    np.random.seed(0)
    actual = ColorJitter(0.4).get_transform(image).apply_image(image)
    np.random.seed(0)
    expected = torch.from_numpy(image).permute(2, 0, 1) / 255
    adjustments = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation)
    for adjustment, factor in zip(adjustments, np.random.uniform(0.6, 1.4, 3)):
        expected = adjustment(expected, factor)
    assert abs(actual - 255 * expected.permute(1, 2, 0).numpy()).max() < 1
    assert abs(actual - image.astype(float)).mean() > 1
