import numpy as np
import pytest
import shapely
import torch
from fake_sam import FakeSam, compute_polygon_iou, draw_ellipses
from helpers import DEVICES

from mp_polarmask import UserError
from mp_polarmask.annotation.cache import MaskCache
from mp_polarmask.annotation.crops import plan_crops
from mp_polarmask.annotation.sam import Sam
from mp_polarmask.annotation.segmenter import BoxImage, BoxMask, segment_images
from mp_polarmask.annotation.tracing import trace_polygons
from mp_polarmask.config.defaults import DEFAULT_SAM_MODEL
from mp_polarmask.data.annotations import EdgeAnnotations


def build_box_image(width, height, boxes):
    pixels, masks = draw_ellipses(width, height, boxes)
    corners = np.array(boxes, float)
    corners[:, 2:] += corners[:, :2]
    return BoxImage(lambda: pixels, corners), masks


def compute_ious(sam, samples):
    results = dict(segment_images(sam, [image for image, _ in samples]))
    return [
        compute_polygon_iou(actual.polygons, expected)
        for index, (_, masks) in enumerate(samples)
        for actual, expected in zip(results[index], masks, strict=True)
    ]


@pytest.mark.parametrize(("width", "height"), [(300, 200), (5000, 3000), (9000, 120), (90, 2000)])
def test_each_box_is_inside_exactly_one_crop(width, height):
    rng = np.random.default_rng(0)
    extents = np.minimum(2 ** rng.uniform(-1, 12, (500, 2)), (width, height))
    corners = rng.random((500, 2)) * ((width, height) - extents)
    boxes = np.c_[corners, corners + extents]
    crops = plan_crops(boxes, width, height, 512)
    assert sorted(np.concatenate([crop.box_indices for crop in crops])) == list(range(500))
    for (left, top, right, bottom), indices in crops:
        assert left >= 0 and top >= 0 and right <= width and bottom <= height
        assert (boxes[indices, :2] >= (left, top)).all()
        assert (boxes[indices, 2:] <= (right, bottom)).all()


def test_nearby_small_boxes_use_one_crop_at_full_resolution():
    corners = np.array([[2000, 2000], [2200, 2100], [100, 3000]])
    boxes = np.r_[np.c_[corners, corners + 60], [[0, 0, 1500, 1500]]]
    windows = {tuple(sorted(i)): window for window, i in plan_crops(boxes, 4096, 4096, 512)}
    assert windows == {
        (0, 1): (1874, 1824, 2386, 2336),
        (2,): (0, 2774, 512, 3286),
        (3,): (0, 0, 4096, 4096),
    }


@pytest.mark.parametrize("keeps_aspect_ratio", [False, True])
def test_masks_of_all_sizes_return_to_image_coordinates(keeps_aspect_ratio):
    sam = FakeSam()
    sam.keeps_aspect_ratio = keeps_aspect_ratio
    boxes = [[1400, 700, 24, 18], [30, 40, 700, 500], [1450, 720, 20, 30], [0, 0, 16, 16]]
    assert min(compute_ious(sam, [build_box_image(1500, 800, boxes)])) > 0.96
    assert sam.encoded_count == 3


def test_gpu_pipeline_assembles_images_from_batches_and_workers():
    sam = FakeSam()
    sam.is_on_gpu = True
    sam.image_batch_size = 2
    samples = [
        build_box_image(600, 300, [[10 * i, 5, 200, 150], [500, 30 * i, 20, 22], [9, 250, 24, 20]])
        for i in range(5)
    ]
    assert min(compute_ious(sam, samples)) > 0.96

    def fail_to_read():
        raise UserError("Cannot read a.png.")

    with pytest.raises(UserError, match=r"^Cannot read a\.png\.$"):
        list(segment_images(sam, [BoxImage(fail_to_read, samples[0][0].boxes)] * 3))


def test_tracing_keeps_holes_and_parts_and_drops_noise_and_the_outside():
    expected = np.zeros((64, 64), bool)
    expected[10:50, 8:40] = expected[20:30, 46:56] = True
    expected[20:36, 16:30] = False
    logits = np.where(expected, 20, -20).astype(np.float32)
    logits[45, 50] = logits[10:50, :8] = 20
    logits[44, 20] = -20
    box = np.array([8, 10, 56, 50.0])
    polygons = trace_polygons(logits, box, box)
    assert len(polygons) == 2 and compute_polygon_iou(polygons, expected) > 0.99
    annotations = EdgeAnnotations.from_annotations([{"segmentation": polygons, "category_id": 0}])
    assert (annotations.to_masks(64, 64).to_bitmasks().tensor[0].numpy() != expected).sum() < 10
    assert trace_polygons(np.full((64, 64), -20, np.float32), box, box) == []


def test_trace_polygons_scales_disc_to_ellipse_of_box():
    y, x = np.mgrid[:64, :64] - 31.5
    logits = np.where(np.hypot(x, y) < 32, 20, -20).astype(np.float32)
    (polygon,) = trace_polygons(logits, np.array([0, 0, 64, 64.0]), np.array([10, 20, 110, 70.0]))
    shape = shapely.Polygon(np.reshape(polygon, (-1, 2)))
    assert shape.bounds == pytest.approx((10, 20, 110, 70))
    assert shape.area == pytest.approx(np.pi * 50 * 25, rel=0.03)


def test_cache_survives_a_truncated_line_and_copies_only_used_entries(tmp_path):
    cache = MaskCache(tmp_path / "first")
    for key in "abc":
        cache.add_masks(key, [BoxMask([np.arange(6.0)], 0.5)])
    cache.path.write_bytes(cache.path.read_bytes()[:-9])
    MaskCache(tmp_path / "first").add_masks("d", [BoxMask([], 0.0)])
    cache = MaskCache(tmp_path / "second", [tmp_path / "first"])
    assert cache.find_masks("c") is None and cache.find_masks("d") == [([], 0)]
    assert cache.find_masks("a")[0].polygons[0].tolist() == [0, 1, 2, 3, 4, 5]
    cache = MaskCache(tmp_path / "second")
    assert [key for key in "abcd" if cache.find_masks(key)] == ["a", "d"]


@pytest.mark.parametrize("device", DEVICES)
def test_default_sam_segments_ellipses_also_in_bfloat16(device):
    sam = Sam(DEFAULT_SAM_MODEL, device)
    sample = build_box_image(320, 200, [[20, 30, 120, 150], [200, 50, 60, 40]])
    assert min(compute_ious(sam, [sample])) > 0.9
    corners = torch.tensor([[[301.0, 303, 411, 517]]], device=device)
    expected = sam.model.get_prompt_embeddings(input_boxes=corners)[0]
    with sam.autocast(enabled=True):
        assert torch.equal(sam.model.get_prompt_embeddings(input_boxes=corners)[0], expected)


def test_first_generation_sam_loads_from_a_directory(tmp_path):
    from transformers import SamConfig, SamModel

    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "mlp_dim": 16}
    config = SamConfig(
        vision_config=vision | {"image_size": 128},
        prompt_encoder_config={"image_size": 128},
        mask_decoder_config={"mlp_dim": 16},
    )
    SamModel(config).save_pretrained(tmp_path)
    sam = Sam(str(tmp_path), "cpu")
    assert sam.keeps_aspect_ratio and sam.input_size == 128
    image, _ = build_box_image(90, 60, [[5, 5, 40, 40]] * 5)
    ((index, masks),) = segment_images(sam, [image])
    assert index == 0 and len(masks) == 5


def test_other_model_or_missing_extra_is_a_user_error(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="model_type is 'bert'"):
        Sam(str(tmp_path), "cpu")
    with pytest.raises(UserError, match=r"Cannot load the SAM .*missing"):
        Sam(str(tmp_path / "missing"), "cpu")
    monkeypatch.setattr("mp_polarmask.annotation.sam.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install transformers"):
        Sam(DEFAULT_SAM_MODEL, "cpu")
