import logging
from functools import partial

import cv2
import numpy as np
import pytest
from blob_detector import build_blob_tiler, detect_blobs

from mp_polarmask import Predictor
from mp_polarmask.inference.scale_selection import ScaleSelector
from mp_polarmask.inference.tiling import ScaledImage
from mp_polarmask.modeling.postprocessing import Placement

SMALL_OBJECTS = (30, 60)
CLOSE_UPS = (90, 250)


def draw_discs(size, radius, centers=()):
    image = np.zeros((size, size, 3), np.uint8)
    for center in centers:
        cv2.circle(image, center, radius, (255,) * 3, -1)
    return image


def list_grid_points(size, step):
    return np.mgrid[step // 2 : size : step, step // 2 : size : step].T.reshape(-1, 2).tolist()


def build_selector(object_sizes):
    """Return a selector, and the list of the inputs that its network gets."""
    tiler = build_blob_tiler(object_sizes)
    inputs = []
    tiler.predict = lambda batch, *_: inputs.extend(batch) or detect_blobs(batch)
    return ScaleSelector(tiler), inputs


@pytest.mark.parametrize(
    ("object_sizes", "size", "radius", "centers", "is_tiled", "pass_count"),
    [
        (SMALL_OBJECTS, 320, 15, [(99, 99)], False, 0),
        (SMALL_OBJECTS, 512, 15, list_grid_points(512, 90), True, 4),
        (SMALL_OBJECTS, 2048, 15, list_grid_points(2048, 90), True, 5),
        (SMALL_OBJECTS, 2048, 12, [(1700, 900)], True, 5),
        (SMALL_OBJECTS, 2048, 15, [], True, 5),
        (SMALL_OBJECTS, 2048, 150, [(400, 400), (1200, 900)], False, 5),
        (CLOSE_UPS, 2048, 400, [(900, 900)], False, 1),
        (CLOSE_UPS, 1024, 40, [(250, 250), (750, 750), (500, 100)], False, 5),
        (CLOSE_UPS, 2048, 45, [], False, 5),
        (CLOSE_UPS, 1024, 45, list_grid_points(1024, 150), True, 5),
        (CLOSE_UPS, 2048, 45, list_grid_points(2048, 150), True, 5),
    ],
)
def test_select_scale_follows_documented_rule(
    object_sizes, size, radius, centers, is_tiled, pass_count
):
    selector, inputs = build_selector(object_sizes)
    image = ScaledImage(draw_discs(size, radius, centers), False)
    expected = 1 if is_tiled else None
    labelled = selector.select_scale(image, object_sizes=[2 * radius] * len(centers))
    assert labelled.scale_factor == expected and not inputs
    assert selector.select_scale(image).scale_factor == expected
    assert len(inputs) == pass_count


@pytest.mark.parametrize(
    ("discs", "is_tiled"),
    [([(20, 6)], True), ([(20, 5)], False), ([(20, 6), (170, 1)], False), ([], False)],
    ids=["many", "few", "oversized", "none"],
)
def test_close_up_model_tiles_twice_the_size_only_with_many_objects(trained_run, discs, is_tiled):
    image = np.zeros((512, 512, 3), np.uint8)
    object_sizes = []
    for radius, count in discs:
        centers = [(40 + 80 * index, 40) for index in range(count)] if radius < 99 else [(256, 300)]
        image |= draw_discs(512, radius, centers)
        object_sizes += [2 * radius] * count
    predictor = Predictor(trained_run, masks="rle")
    predictor.scale_selector, tile_inputs = build_selector(CLOSE_UPS)
    resized_inputs = []

    def predict_resized(batch, *_):
        resized_inputs.extend(batch)
        placement = Placement.from_input(batch[0])
        return detect_blobs([batch[0] | {"placement": placement}])

    predictor.network.predict = predict_resized
    for predict, pass_count in [
        (predictor, 1),
        (predictor.sequence(), 1),
        (partial(predictor.predict_labelled_image, object_sizes=object_sizes), int(not is_tiled)),
    ]:
        tile_inputs.clear()
        resized_inputs.clear()
        assert len(predict(image)["instances"]) == len(object_sizes)
        assert bool(tile_inputs) == is_tiled and len(resized_inputs) == pass_count


@pytest.mark.parametrize(
    ("radius", "tile_score", "expected"), [(25, 0.89, 1), (25, 0.8, None), (20, 0.8, 1)]
)
def test_select_scale_resizes_if_large_objects_score_lower_in_tiles(radius, tile_score, expected):
    def predict(batch, *_):
        results = detect_blobs(batch)
        for model_input, result in zip(batch, results):
            if model_input["placement"].resized_size != (256, 256):
                result["instances"].scores.fill_(tile_score)
        return results

    tiler = build_blob_tiler(SMALL_OBJECTS)
    tiler.predict = predict
    image = ScaledImage(draw_discs(1024, radius, list_grid_points(1024, 90)), False)
    assert ScaleSelector(tiler).select_scale(image).scale_factor == expected


def test_select_scale_logs_each_decision_once(caplog):
    caplog.set_level(logging.INFO, "mp_polarmask")
    selector, _ = build_selector(SMALL_OBJECTS)
    for index, (size, radius) in enumerate([(300, 15), (900, 15), (999, 15), *[(999, 150)] * 2]):
        image = ScaledImage(draw_discs(size, radius, [(200, 200)]), False)
        selector.select_scale(image, f"{index}.png")
    tiled, resized = dict.fromkeys(caplog.records)
    assert "1.png (900 x 900" in tiled.message and "is tiled" in tiled.message
    assert "--tile off" in tiled.message
    assert "3.png" in resized.message and "--tile 256" in resized.message


def test_sequence_selects_scale_until_first_object(trained_run):
    predictor = Predictor(trained_run, masks="rle")
    predictor.scale_selector, inputs = build_selector(SMALL_OBJECTS)
    predict_frame = predictor.sequence()
    frames = [draw_discs(600, 9)] * 3 + [draw_discs(600, 9, [(150, 150)])] * 9
    assert [len(predict_frame(frame)["instances"]) for frame in frames] == [0] * 3 + [1] * 9
    assert sum(item["placement"].resized_size == (256, 256) for item in inputs) == 2


def test_bundled_model_resizes_ordinary_image_without_sample_tiles():
    selector = Predictor().scale_selector
    selector.tiler.predict = None
    image = ScaledImage(np.zeros((683, 1024, 3), np.uint8), False)
    assert selector.select_scale(image).scale_factor is None
