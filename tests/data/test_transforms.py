"""Compares augmented annotations with the same transforms on bitmasks."""

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from helpers import generate_random_polygon, get_gt_masks
from PIL import Image
from skimage.draw import polygon2mask

from mp_polarmask import UserError, get_config
from mp_polarmask.data import PolarDatasetMapper
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.copy_paste import paste_copies
from mp_polarmask.data.transforms import ColorJitter, ScaleTranslateTransform
from mp_polarmask.modeling.ground_truth import GroundTruth, sample_masks_on_grid

SIZE_OVERRIDES = ["INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MAX_SIZE_TRAIN", 64]


def sample_transform(rng, height, width):
    size = np.array([width, height])
    transforms = [
        T.HFlipTransform(width),
        T.VFlipTransform(height),
        T.RotationTransform(height, width, 90 * rng.integers(1, 4)),
        T.CropTransform(*rng.integers(0, 6, 2), width - 6, height - 6),
        T.PadTransform(*rng.integers(0, 6, 4), seg_pad_value=0),
        ScaleTranslateTransform(size, 2 * size, -rng.integers(0, size), size),
    ]
    return transforms[rng.integers(len(transforms))]


def generate_overlapping_masks(rng):
    polygons = [generate_random_polygon(rng, rng.uniform(20, 44, 2), 22) for _ in range(5)]
    return [polygon2mask((60, 72), polygon).astype(np.uint8) for polygon in polygons]


def rasterize_union_targets(sample, height, width):
    targets = GroundTruth.from_inputs([sample])
    return [
        sample_masks_on_grid(shape, 1, height, width)[0]
        for shape in (targets.foreground_masks, targets.crowd_masks)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_targets_equal_transformed_bitmasks(seed):
    rng = np.random.default_rng(seed)
    masks = generate_overlapping_masks(rng)
    annotations = EdgeAnnotations.from_annotations(
        [
            {"segmentation": mask, "category_id": 0, "iscrowd": index >= 3}
            for index, mask in enumerate(masks)
        ]
    )
    for _ in range(4):
        transform = sample_transform(rng, *masks[0].shape)
        masks = [transform.apply_segmentation(np.ascontiguousarray(mask)) for mask in masks]
        annotations = annotations.apply_transform(transform).clip_to_image(*masks[0].shape[::-1])
    expected = torch.from_numpy(np.stack(masks) > 0)
    sample = annotations.to_model_input(*masks[0].shape)
    assert torch.equal(get_gt_masks(sample), expected[:3][expected[:3].flatten(1).any(1)])
    foreground, crowds = rasterize_union_targets(sample, *masks[0].shape)
    assert torch.equal(foreground, expected[:3].any(0))
    assert torch.equal(crowds, expected[3:].any(0))


@pytest.mark.parametrize("seed", range(20))
def test_foreground_target_keeps_overlaps_after_flip_and_paste(seed):
    np.random.seed(seed)
    masks = np.zeros((3, 80, 80), np.uint8)
    masks[0, 34:46, 5:75] = masks[1, 5:75, 34:46] = masks[2, 14:30, 14:30] = 1
    annotations = EdgeAnnotations.from_annotations(
        [{"segmentation": mask, "category_id": 0} for mask in masks]
    )
    annotations = annotations.apply_transform(T.HFlipTransform(80))
    _, annotations = paste_copies(np.zeros((80, 80, 3), np.uint8), annotations)
    sample = annotations.to_model_input(80, 80)
    assert torch.equal(rasterize_union_targets(sample, 80, 80)[0], get_gt_masks(sample).any(0))


@pytest.mark.parametrize("seed", range(10))
def test_upsampling_transform_matches_pillow(seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(30, 40, 3), dtype=np.uint8)
    size = rng.integers((40, 30), (120, 90))
    left, top = rng.integers(0, size - 20)
    actual = ScaleTranslateTransform((40, 30), size, (-left, -top), (20, 20)).apply_image(image)
    expected = np.array(Image.fromarray(image).resize(size.tolist(), Image.Resampling.BILINEAR))
    # OpenCV 4 rounds each coordinate to 1/32 pixel, which moves a value by up to 2 * 255 / 64.
    difference = actual.astype(int) - expected[top : top + 20, left : left + 20]
    assert abs(difference).max() <= 9 and abs(difference).mean() < 1.5


def test_color_jitter_is_equal_in_both_channel_orders():
    rgb = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    outputs = []
    for image_format, image in [("RGB", rgb), ("BGR", rgb[..., ::-1].copy())]:
        np.random.seed(0)
        outputs.append(ColorJitter(0.9, image_format).get_transform(image).apply_image(image))
    assert abs(outputs[0].astype(int) - outputs[1][..., ::-1]).max() <= 1


@pytest.mark.parametrize("image_size", [(90, 30), (30, 90)])
def test_fixed_size_applies_to_any_aspect_ratio(tmp_path, image_size):
    Image.new("RGB", image_size).save(tmp_path / "a.png")
    cfg = get_config("finetune_R_18", [*SIZE_OVERRIDES, "INPUT.FIXED_SIZE", (48, 32)])
    mapper = PolarDatasetMapper(cfg, True)
    shapes = {mapper({"file_name": str(tmp_path / "a.png")})["image"].shape for _ in range(8)}
    assert shapes == {(3, 32, 48)}


@pytest.mark.parametrize("fixed_size", [(48,), (48, 0), (48, 32.5), (48, True), (48, 32, 3)])
def test_invalid_fixed_size_raises_user_error(fixed_size):
    cfg = get_config("finetune_R_18", [*SIZE_OVERRIDES, "INPUT.FIXED_SIZE", fixed_size])
    with pytest.raises(UserError, match="FIXED_SIZE"):
        PolarDatasetMapper(cfg, True)
