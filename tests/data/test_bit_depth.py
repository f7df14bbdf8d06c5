"""Intensity normalization ignores a camera's offset, gain and defects."""

import cv2
import numpy as np
import pytest

from mp_polarmask import UserError, get_config
from mp_polarmask.data.bit_depth import IntensityNormalizer

convert_to_uint8 = IntensityNormalizer().convert_to_uint8


def generate_field(cell_count=8, size=96, noise=0.005):
    """Return `[size, size, 1]` floats: cells of brightness 1 and radius 6 on a background of 0."""
    rng = np.random.default_rng(0)
    field = np.zeros((size, size))
    for center in rng.integers(20, size - 10, (cell_count, 2)).tolist():
        cv2.circle(field, center, 6, 1, cv2.FILLED)
    return (field + rng.normal(0, noise, field.shape))[..., None]


def assert_close(actual, expected, tolerance):
    assert abs(actual.astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize(
    ("dtype", "offset", "gain"),
    [
        (np.uint16, 100, 1000),
        (np.uint16, 600, 1000),
        (np.uint16, 20000, 700),
        (np.uint16, 2000, 60000),
        (np.int16, -1000, 3000),
        (np.int64, 10**10, 10**6),
        (np.float32, -2.5, 9),
        (np.float64, 0, 1e-4),
    ],
)
def test_offset_and_gain_do_not_change_result(dtype, offset, gain):
    field = generate_field()
    expected = convert_to_uint8(field)
    assert_close(convert_to_uint8((offset + gain * field).astype(dtype)), expected, 1)
    assert expected[field < 0.5].max() < 10 and expected[field > 0.5].min() > 110


@pytest.mark.parametrize(("cell_count", "size"), [(8, 96), (3, 400)], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("region", "value"),
    [
        (np.s_[2:9, 2:9], 29000 + np.arange(49).reshape(7, 7, 1)),
        (np.s_[:, 2:6], 65535),
        (np.s_[5, 5], 0),
        (np.s_[:12], 0),
        (np.s_[:12], -3.4e38),
        (np.s_[:12], np.nan),
    ],
    ids=[
        "bright spot",
        "saturated columns",
        "dead pixel",
        "border",
        "no-data border",
        "nan border",
    ],
)
def test_defects_do_not_change_other_pixels(cell_count, size, region, value):
    clean = (20000 + 900 * generate_field(cell_count, size)).astype(np.float32)
    defective = clean.copy()
    defective[region] = value
    is_clean = defective == clean
    assert_close(convert_to_uint8(defective)[is_clean], convert_to_uint8(clean)[is_clean], 3)


@pytest.mark.parametrize("polarity", [1, -1], ids=["fluorescence", "bright field"])
@pytest.mark.parametrize("size", [400, 1500])
def test_sparse_field_has_contrast_of_dense_field(polarity, size):
    fields = [generate_field(), generate_field(1, size)]
    medians = [
        [np.median(convert_to_uint8(polarity * field)[mask]) for mask in (field < 0.5, field > 0.5)]
        for field in fields
    ]
    assert medians[1] == pytest.approx(medians[0], abs=4)


def test_empty_field_stays_flat_and_dark():
    pixels = convert_to_uint8((500 + 3000 * generate_field(0)).astype(np.uint16))
    assert pixels.std() < 9 and pixels.mean() < 25


@pytest.mark.parametrize("value", [0, 700, 1e20, np.nan])
def test_constant_image_is_black(value):
    assert not convert_to_uint8(np.full((4, 1, 3), value, np.float32)).any()


def test_color_ratios_are_preserved():
    field = generate_field()
    pixels = convert_to_uint8((100 + 3000 * field * [1, 0.5, 0.2]).astype(np.uint16))
    color = pixels[field[..., 0] > 0.5].mean(0) - pixels[field[..., 0] < 0.5].mean(0)
    assert color / color[0] == pytest.approx([1, 0.5, 0.2], abs=0.01)


@pytest.mark.parametrize("factor", [np.uint16(257), np.float32(1 / 255), 1 / 255])
def test_standard_conversion_of_8_bit_image_is_inverted_exactly(factor):
    pixels = (20 + 60 * generate_field(noise=0.03)).astype(np.uint8)
    assert np.array_equal(convert_to_uint8(pixels * factor), pixels)


def test_pixel_range_replaces_estimate():
    cfg = get_config("finetune_R_18", ["INPUT.PIXEL_RANGE", "(100, 1120)"])
    pixels = np.array([[[0], [500], [4000]]], np.uint16)
    actual = IntensityNormalizer.from_config(cfg).convert_to_uint8(pixels)
    assert actual.ravel().tolist() == [0, 100, 255]


@pytest.mark.parametrize(("key", "value"), [("PIXEL_RANGE", "(5, 5)"), ("NORMALIZATION", "minmax")])
def test_invalid_setting_is_rejected(key, value):
    with pytest.raises(UserError, match=key):
        IntensityNormalizer.from_config(get_config("finetune_R_18", [f"INPUT.{key}", value]))
