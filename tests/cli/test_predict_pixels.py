"""`predict` on lookup tables, channels and transparency, with a stored run's weights."""

import csv
from functools import partial

import numpy as np
import pytest
import tifffile
from helpers import copy_stored_run, run_cli
from PIL import Image

from mp_polarmask import Predictor
from mp_polarmask.data.input_images import TRANSPARENT_FILL
from mp_polarmask.outputs.measures import INTENSITIES, measure_intensities
from mp_polarmask.structures.mask_crop import MaskCrop


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    return copy_stored_run(2, "plain", tmp_path_factory.mktemp("stored"))


def test_tables_have_stored_intensities_and_one_row_per_multichannel_image(stored_run, tmp_path):
    gray = np.full((64, 80), 200, np.uint8)
    (directory := tmp_path / "images").mkdir()
    colormap = np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(directory / "lut.tif", gray, imagej=True, colormap=colormap)
    tifffile.imwrite(directory / "inverted.tif", gray, photometric="miniswhite")
    tifffile.imwrite(directory / "last.tif", np.dstack([gray, gray // 2]))
    composite = np.stack([gray, gray // 2])
    tifffile.imwrite(directory / "composite.tif", composite, imagej=True, metadata={"axes": "CYX"})
    (directory / "maxval.pgm").write_bytes(b"P5 80 64 4095\n" + b"\x03\xe8" * gray.size)
    outputs = ["--results", tmp_path / "results.csv", "--threshold", 0]
    limit = ["--opts", "TEST.DETECTIONS_PER_IMAGE", 2]
    assert run_cli("predict", "--model", stored_run, "--input", directory, *outputs, *limit) == 0
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        columns = ("file_name", *INTENSITIES)
        rows = {tuple(row[column] for column in columns) for row in csv.DictReader(file)}
    assert rows == {
        ("lut.tif", "200.0", "200.0", "200.0"),
        ("inverted.tif", "200.0", "200.0", "200.0"),
        ("last.tif", "200.0", "100.0", ""),
        ("composite.tif", "200.0", "100.0", ""),
        ("maxval.pgm", "1000.0", "1000.0", "1000.0"),
    }


@pytest.mark.parametrize("mask_format", ["bitmask", "rle", "polygon"])
def test_transparent_silhouette_is_not_detected(stored_run, mask_format):
    bgr = np.array(Image.open(stored_run / "photo.png"))[..., ::-1]
    is_object = Predictor(stored_run)(bgr)["instances"].pred_masks.any(0).cpu().numpy()
    silhouettes = np.where(is_object, TRANSPARENT_FILL, 0).astype(np.uint8)
    unfiltered = Predictor(stored_run, threshold=0.05)(silhouettes)["instances"].to("cpu")
    is_visible = [is_object[mask].mean() <= 0.5 for mask in unfiltered.pred_masks.numpy()]
    assert not all(is_visible)
    expected_scores = unfiltered.scores[is_visible].tolist()
    predictor = Predictor(stored_run, threshold=0.05, masks=mask_format)
    bgra = np.dstack([bgr * is_object[..., None], np.uint8(255) * ~is_object])
    predict_labelled = partial(predictor.predict_labelled_image, object_sizes=None)
    for predict in (predictor, predictor.sequence(), predict_labelled):
        assert predict(bgra)["instances"].scores.tolist() == pytest.approx(expected_scores)


def test_transparent_pixels_are_not_drawn(stored_run, tmp_path):
    image = Image.open(stored_run / "photo.png")
    image.putalpha(0)
    image.save(tmp_path / "hidden.png")
    arguments = ["--input", tmp_path / "hidden.png", "--output", tmp_path / "output"]
    assert run_cli("predict", "--model", stored_run, *arguments) == 0
    assert (np.array(Image.open(tmp_path / "output/hidden.png")) == TRANSPARENT_FILL).all()


def test_masked_values_are_not_measured():
    values = np.ma.masked_equal([[[10], [30], [999]]], 999)
    means = measure_intensities(MaskCrop(0, 0, np.ones((1, 3), bool)), values)
    assert list(means.values()) == [20, 20, 20]
