import csv
from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
import torch
from blob_detector import MIN_BLOB_SIZE, build_blob_tiler
from helpers import DEVICES, copy_stored_run, read_json
from PIL import Image
from skimage.measure import regionprops

from mp_polarmask import Predictor, outlines
from mp_polarmask.errors import UserError
from mp_polarmask.inference import tiling
from mp_polarmask.inference.tiling import ScaledImage, Tile, TileBatch
from mp_polarmask.modeling.candidate_selection import TopKLimits
from mp_polarmask.structures import LazyMasks
from mp_polarmask.structures.mask_crop import compute_mask_areas, render_label_image

WHITE = (255, 255, 255)


@pytest.fixture(scope="module")
def large_image(dense_image_directory):
    return cv2.imread(str(dense_image_directory / "crowd.png"))


def compute_foreground(prediction):
    return render_label_image(prediction["instances"].to("cpu")) > 0


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("seed", range(4))
def test_tiler_returns_each_object_once_and_complete(seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((*rng.integers(1500, 2100, 2), 3), np.uint8)
    cv2.ellipse(image, (750, 700), (500, 200), rng.uniform(0, 180), 0, 360, WHITE, -1)
    cv2.rectangle(image, (20, 1300), (1400, 1312), WHITE, -1)  # across several tiles
    for x, y, radius in rng.integers((0, 0, 6), (*image.shape[1::-1], 60), (900, 3)).tolist():
        margin = radius + 9
        if not image[max(y - margin, 0) : y + margin, max(x - margin, 0) : x + margin].any():
            cv2.circle(image, (x, y), radius, WHITE, -1)
    label_count, gt_labels, stats, _ = cv2.connectedComponentsWithStats(image[..., 0])
    assert label_count > 100
    box_sizes = stats[1:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]]
    is_detectable = np.r_[False, box_sizes.max(1) >= MIN_BLOB_SIZE]  # Label 0 is the background.

    instances = build_blob_tiler()(ScaledImage(image, False), TopKLimits())
    assert sorted(compute_mask_areas(instances)) == sorted(stats[is_detectable, cv2.CC_STAT_AREA])
    assert np.array_equal(render_label_image(instances) > 0, is_detectable[gt_labels])


@pytest.mark.parametrize("device", DEVICES)
def test_tiled_masks_match_masks_of_single_images(trained_run, large_image, device):
    predictor = Predictor(trained_run, masks="rle", device=device, tile=96)
    crops = [large_image[96 * y :, 96 * x :][:96, :96].copy() for y, x in np.ndindex(6, 6)]
    crop_masks = np.reshape(list(map(compute_foreground, predictor(crops))), (6, 6, 96, 96))
    expected = crop_masks.swapaxes(1, 2).reshape(576, 576)
    padded = np.pad(large_image[:576, :576], [(41, 0), (17, 0), (0, 0)], constant_values=60)
    prediction = predictor(padded)
    actual = compute_foreground(prediction)[41:, 17:]
    assert (expected & actual).sum() > 0.8 * (expected | actual).sum() > 5000
    scores = prediction["instances"].scores
    assert (scores.diff() <= 0).all() and scores.device.type == device


def test_tiled_masks_above_memory_limit_are_lazy(trained_run, large_image, monkeypatch):
    predictor = Predictor(trained_run, tile=96)
    image = large_image[:300, :400].copy()
    dense = predictor(image)["instances"]
    monkeypatch.setattr(tiling, "_MAX_DENSE_MASK_BYTES", 0)
    lazy = predictor(image)["instances"].to("cpu")
    assert isinstance(lazy.pred_masks, LazyMasks) and torch.is_tensor(dense.pred_masks)
    assert np.array_equal(lazy[2:].pred_masks, dense.pred_masks[2:].cpu())
    assert np.array_equal(outlines(lazy)[3][0], outlines(dense)[3][0])


@pytest.mark.parametrize("run_name", ["plain", "carving"])
def test_tile_masks_of_version_1_run_are_in_image_coordinates(tmp_path, large_image, run_name):
    run = copy_stored_run(1, run_name, tmp_path)
    tiler = Predictor(run, masks="rle", threshold=0.3).scale_selector.tiler
    assert tiler.training_scale.scale_factor == 1
    image = ScaledImage(large_image[:200, :200], False)
    batch = TileBatch(image, [Tile(96, 64, 192, 160)], TopKLimits())
    (detections,) = tiler.predict_tiles([batch], "bitmask")

    reference = Predictor(run, threshold=0.3)
    unresized_scale = replace(tiler.training_scale, test_sizes=(96, 96))
    reference.scale_selector.tiler.training_scale = unresized_scale
    expected = reference(large_image[64:160, 96:192, ::-1].copy())["instances"].pred_masks
    assert expected.sum() > 500
    assert (detections.instances.pred_masks[:, 64:160, 96:192] != expected).sum() < 5


def test_predictor_rejects_invalid_tile(trained_run):
    with pytest.raises(UserError, match="auto, off"):
        Predictor(trained_run, tile=0)


def test_tiled_results_label_images_and_counts_agree(run_predict, large_image, tmp_path):
    input_directory = tmp_path / "input"
    input_directory.mkdir()
    uint16_image = large_image[:400, :500, ::-1].astype(np.uint16) * 16
    tifffile.imwrite(input_directory / "large.tif", uint16_image)
    empty_page = Image.new("RGB", (96, 96), (60, 60, 60))
    first_page = Image.fromarray(large_image[:96, :96])
    first_page.save(input_directory / "stack.tif", save_all=True, append_images=[empty_page])
    label_directory = input_directory / "labels"
    arguments = ["--input", input_directory, "--labels", label_directory]
    arguments += ["--results", tmp_path / "results.csv", "--results", tmp_path / "results.json"]
    arguments += ["--counts", tmp_path / "counts.csv", "--exclusive", "--tile", 96]
    arguments += ["--threshold", 0.4, "--min-area", 150, "--pixels-per-unit", 2]
    for _ in range(2):  # The second run must not read the label images as inputs.
        assert run_predict(*arguments) == 0

    rows = read_csv(tmp_path / "results.csv")
    assert len(read_json(tmp_path / "results.json")) == len(rows)
    large_image_rows = [row for row in rows if row["file_name"] == "large.tif"]
    regions = regionprops(tifffile.imread(label_directory / "large.tif"), uint16_image)
    assert len(large_image_rows) == len(regions) > 20
    for row, region in zip(large_image_rows, regions):
        assert (int(row["object_id"]), int(row["area"])) == (region.label, region.area)
        assert float(row["perimeter_in_units"]) == pytest.approx(region.perimeter / 2)
        assert float(row["intensity_mean_red"]) == pytest.approx(region.intensity_mean[0])
        assert region.area >= 150
    stack_labels = tifffile.imread(label_directory / "stack.tif")
    assert stack_labels.shape == (2, 96, 96) and stack_labels.dtype == np.uint16
    counts = [int(row["count"]) for row in read_csv(tmp_path / "counts.csv")]
    counts_by_page = np.reshape(counts, (3, 3)).sum(1)
    assert counts_by_page.tolist() == [len(large_image_rows), stack_labels[0].max(), 0]
