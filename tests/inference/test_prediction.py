"""The methods of `Prediction`, with a stored run's weights."""

import io
import pickle
import shutil
import weakref

import cv2
import numpy as np
import pandas as pd
import pytest
from helpers import copy_stored_run, run_cli
from PIL import Image

from mp_polarmask import Predictor, UserError
from mp_polarmask.inference import predictor as predictor_module
from mp_polarmask.outputs.result_writers import open_table


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory):
    return copy_stored_run(2, "plain", tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def predictor(stored_run):
    return Predictor(stored_run, device="cpu")


@pytest.fixture(scope="module")
def image_path(stored_run):
    return stored_run / "photo.png"


@pytest.mark.parametrize("mask_format", ["bitmask", "polygon"])
def test_saved_files_equal_those_of_the_command(stored_run, image_path, tmp_path, mask_format):
    expected, actual = tmp_path / "command", tmp_path / "python"
    options = ["--output", expected, "--labels", expected, "--counts", expected / "counts.csv"]
    options += ["--results", expected / "r.csv", "--results", expected / "r.json"]
    dataset_name = "coco.json" if mask_format == "bitmask" else "data.yaml"
    options += ["--dataset", expected / dataset_name, "--pixels-per-unit", 2]
    assert run_cli("predict", "--model", stored_run, "--input", image_path, *options) == 0
    prediction = Predictor(stored_run, masks=mask_format)(image_path)
    prediction.save_visualization(actual / "photo.png")
    prediction.save_label_image(actual / "photo.tif")
    prediction.save_counts(actual / "counts.csv")
    prediction.save_dataset(actual / dataset_name)
    for name in ("r.json", "r.csv"):
        prediction.save_results(actual / name, pixels_per_unit=2)
    for path in expected.rglob("[!.]*.*"):
        is_calibrated = path.name == "coco.json"  # The command adds `area_in_units` to it.
        if not is_calibrated:
            assert (actual / path.relative_to(expected)).read_bytes() == path.read_bytes(), path
    assert (actual / dataset_name).exists()
    table = prediction.to_dataframe(pixels_per_unit=2)
    assert len(table) == len(prediction["instances"]) > 0
    pd.testing.assert_frame_equal(table, pd.read_csv(expected / "r.csv"))


def test_all_image_forms_give_one_table_and_visualization(predictor, image_path):
    expected = predictor(image_path)
    with Image.open(image_path) as image:
        predictions = predictor([cv2.imread(str(image_path)), image, image_path])
    for prediction in [*predictions, *pickle.loads(pickle.dumps(predictions))]:
        table = prediction.to_dataframe().loc[:, "object_id":]
        pd.testing.assert_frame_equal(table, expected.to_dataframe().drop(columns="file_name"))
        assert prediction.plot_instances() == expected.plot_instances()
    assert np.array_equal(Image.open(io.BytesIO(expected._repr_png_())), expected.plot_instances())
    assert not np.array_equal(expected.plot_instances(), Image.open(image_path))


def test_threshold_and_classes_apply_to_one_call(predictor, stored_run, image_path):
    default_scores = predictor(image_path)["instances"].scores.tolist()
    expected = Predictor(stored_run, threshold=0.05, device="cpu")(image_path)["instances"]
    assert len(expected) > len(default_scores)
    actual = predictor(image_path, threshold=0.05)["instances"]
    assert actual.scores.tolist() == expected.scores.tolist()
    class_index = int(expected.pred_classes[0])
    actual = predictor(image_path, threshold=0.05, classes=predictor.class_names[class_index])
    assert len(actual["instances"]) == (expected.pred_classes == class_index).sum()
    assert predictor(image_path)["instances"].scores.tolist() == default_scores
    with pytest.raises(UserError, match="between 0 and 1, not 50"):
        predictor(image_path, threshold=50)


def test_empty_prediction_has_columns_and_converts(predictor, image_path):
    prediction = predictor(image_path, threshold=1)
    table = prediction.to_dataframe(columns="area")
    assert table.empty
    assert list(table) == ["file_name", "object_id", "category_name", "score", "area"]
    assert len(prediction.to_supervision()) == 0
    assert np.array_equal(prediction.plot_instances(), Image.open(image_path))
    assert repr(prediction) == "<Prediction of photo.png: no objects>"
    with pytest.raises(UserError, match="intensity"):
        prediction.to_dataframe(columns=["colour"])


def test_supervision_detections_match_instances(predictor, image_path):
    prediction = predictor(image_path)
    instances = prediction["instances"]
    for source in (prediction, prediction.filter_instances()):  # bitmasks, then RLEs
        detections = source.to_supervision()
        assert np.array_equal(detections.mask, instances.pred_masks)
        assert np.array_equal(detections.xyxy, instances.pred_boxes.tensor)
        assert list(detections["class_name"]) == list(prediction.to_dataframe().category_name)


def test_save_keeps_inputs_and_untracked_files(predictor, image_path, tmp_path):
    prediction = predictor(input_path := shutil.copy(image_path, tmp_path))
    with pytest.raises(UserError, match="overwrite an input"):
        prediction.save_visualization(input_path, overwrite=True)
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(UserError, match="overwrite=True"):
        prediction.save_results(tmp_path / "mine.csv")
    prediction.save_results(tmp_path / "mine.csv", overwrite=True)
    prediction.save_results(tmp_path / "mine.csv")


def test_prediction_of_a_list_rejects_a_modified_file(predictor, image_path, tmp_path):
    (prediction,) = predictor([input_path := shutil.copy(image_path, tmp_path)])
    Image.new("RGB", (8, 8)).save(input_path)
    with pytest.raises(UserError, match="modified or removed"):
        prediction.plot_instances()


def test_list_of_files_releases_transparency_masks(predictor, tmp_path, monkeypatch):
    Image.new("RGBA", (32, 32)).save(tmp_path / "a.png")
    references = []
    live_counts = []

    def record_mask(instances, is_transparent):
        references.append(weakref.ref(is_transparent))
        return instances

    def iterate_paths():
        yield from [tmp_path / "a.png"] * 4
        live_counts.append(sum(reference() is not None for reference in references))

    monkeypatch.setattr(predictor_module, "remove_transparent_instances", record_mask)
    predictor(iterate_paths())
    assert (len(references), live_counts) == (4, [1])


def test_table_header_is_the_ordered_union_of_columns(tmp_path):
    with open_table(tmp_path / "a.csv") as append_rows:
        append_rows(["file_name", "area"], [["a.png", 1]])
        append_rows(["file_name", "frame", "time", "area"], [["=b.mp4", 0, 0.5, 2]])
    lines = (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()
    assert lines == ["file_name,frame,time,area", "a.png,,,1", "'=b.mp4,0,0.5,2"]
