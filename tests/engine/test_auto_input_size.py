import pytest
from detectron2.structures import BoxMode
from helpers import MODEL

from mp_polarmask import get_config
from mp_polarmask.config.auto_values import set_fallback_values
from mp_polarmask.engine.auto_input_size import resolve_input_sizes
from mp_polarmask.inference.training_scale import TrainingScale


def build_records(width, height, object_size):
    """Return the dataset dicts of one image with one square object."""
    annotation = {"bbox": [0, 0, object_size, object_size], "bbox_mode": BoxMode.XYWH_ABS}
    return [{"width": width, "height": height, "annotations": [annotation]}]


def build_training_scale(cfg):
    set_fallback_values(cfg)
    return TrainingScale.from_config(cfg)


@pytest.mark.parametrize(
    ("image_size", "object_size", "expected_crop_scale", "expected_test_size"),
    [(6000, 40, 0.9, 5400), (256, 9, 2.5, 640), (6000, 600, 0, 512), (300, 40, 0, 320)],
)
def test_resolve_input_sizes_selects_crops_for_small_objects(
    image_size, object_size, expected_crop_scale, expected_test_size
):
    cfg = get_config("finetune_R_18", [f"{MODEL}.NUM_CLASSES", 1])
    resolve_input_sizes(cfg, build_records(image_size, image_size, object_size))
    assert expected_crop_scale == cfg.INPUT.CROP_ZOOM
    assert expected_test_size == cfg.INPUT.MAX_SIZE_TEST


def test_resolve_input_sizes_adapts_to_new_data_unless_resumed():
    cfg = get_config("finetune_R_18")
    actual_values = []
    for object_size, is_resumed in [(40, False), (800, True), (800, False), (36, False)]:
        resolve_input_sizes(cfg, build_records(6000, 4000, object_size), is_resumed=is_resumed)
        actual_values.append((cfg.INPUT.CROP_ZOOM, cfg.INPUT.MAX_SIZE_TRAIN))
    assert actual_values == [(0.9, 256), (0.9, 256), (0, 512), (1, 256)]
    training_scale = build_training_scale(cfg)
    assert training_scale.compute_input_size((300, 500)) == (300, 500)
    assert training_scale.compute_input_size((6000, 6000)) == (2048, 2048)


def test_trained_scale_accounts_for_detectron2_random_crop():
    cfg = get_config("finetune_R_18")
    cfg.INPUT.CROP.update(ENABLED=True, TYPE="absolute", SIZE=[256, 256])
    resolve_input_sizes(cfg, build_records(3000, 3000, 10))
    assert build_training_scale(cfg).is_ambiguous((3000, 3000))
    assert cfg.INPUT.TRAINED_ZOOM == 2


def test_tile_size_is_training_image_size_times_crop_scale():
    cfg = get_config("finetune_R_18")
    resolve_input_sizes(cfg, build_records(300, 300, 15))
    assert build_training_scale(cfg).tile_size / 300 == cfg.INPUT.CROP_ZOOM == 2.4
