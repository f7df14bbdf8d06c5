"""The intensity normalization that runs of format versions 1 and 2 keep."""

import numpy as np
import pytest

from mp_polarmask.data.bit_depth import IntensityNormalizer


def convert_to_uint8(pixels, trained_range=None):
    normalizer = IntensityNormalizer(is_legacy=True, trained_range=trained_range)
    return normalizer.convert_to_uint8(pixels)


def generate_spots(seed=0, peak=1.0):
    """Return `[96, 96, 1]` floats: Gaussian spots of height `peak` on a noisy background of 0."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:96, :96]
    spots = [np.exp(-((x - a) ** 2 + (y - b) ** 2) / 60) for a, b in rng.uniform(9, 87, (5, 2))]
    return (peak * np.max(spots, 0) + abs(rng.normal(0, 0.003, x.shape)))[..., None]


def simulate_camera(scene, gain=3000):
    return (gain / 6 + gain * scene).astype(np.uint16)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        (np.uint16, 0, 1000),
        (np.uint16, 100, 4000),
        (np.uint16, 0, 16000),
        (np.uint16, 20000, 20700),
        (np.int16, -1000, 2000),
        (np.int32, 10**6, 3 * 10**6),
        (np.float32, -2.5, 7),
        (np.float64, 0, 1e-4),
    ],
)
@pytest.mark.parametrize("tint", [(1,), (1, 0.5, 0.2)])
def test_any_range_is_stretched_despite_hot_pixels(dtype, black, white, tint):
    scene = generate_spots() * tint
    pixels = (black + (white - black) * scene).astype(dtype)
    hot_value = black + 12 * (white - black) if white < 2000 else pixels.max()
    pixels[50, 3] = pixels[70:72, 90:92] = hot_value
    pixels[4, 4] = np.nan if pixels.dtype.kind == "f" else np.iinfo(dtype).max
    assert (abs(convert_to_uint8(pixels) - 255 * scene) > 4).any(2).sum() <= 6


@pytest.mark.parametrize("factor", [1, 4, 16, 257])
def test_scaled_8_bit_values_are_recovered(factor):
    expected = (60 * generate_spots()).astype(np.uint8)
    pixels = expected.astype(np.uint16) * factor
    pixels[5, 5] = 65535
    expected[5, 5] = 255
    assert np.array_equal(convert_to_uint8(pixels), expected)


@pytest.mark.parametrize(
    ("region", "value"),
    [(np.s_[9:15, 9:15], 65535), (np.s_[:, 40:43], 65535), (np.s_[:9], 0), (np.s_[:9], -3.4e38)],
)
@pytest.mark.parametrize("trained_range", [None, (20000, 22000)])
def test_hot_clusters_and_blank_borders_do_not_change_other_pixels(region, value, trained_range):
    clean = (20000 + 900 * generate_spots()).astype(np.float32 if value < 0 else np.uint16)
    corrupted = clean.copy()
    corrupted[region] = value
    actual, expected = (
        convert_to_uint8(pixels, trained_range)[corrupted == clean].astype(int)
        for pixels in (corrupted, clean)
    )
    assert np.allclose(actual, expected, atol=3)


@pytest.mark.parametrize(("peak", "tolerance"), [(0.3, 4), (0.05, 4), (0, 5)])
def test_trained_range_keeps_dim_images_dim(peak, tolerance):
    pixels = simulate_camera(generate_spots(9, peak))
    actual = int(convert_to_uint8(pixels, (500, 3500)).max())
    assert actual == pytest.approx(peak * 255, abs=tolerance)


def test_noise_of_empty_image_is_not_stretched():
    assert convert_to_uint8(simulate_camera(generate_spots(9, peak=0))).max() < 80


@pytest.mark.parametrize("gain", [240, 750, 48000])
def test_image_of_another_camera_ignores_trained_range(gain):
    actual = convert_to_uint8(simulate_camera(generate_spots(), gain), (500, 3500))
    assert np.allclose(actual, 255 * generate_spots(), atol=5)
