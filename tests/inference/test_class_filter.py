import csv

import pytest
from helpers import read_json

from mp_polarmask import Predictor, UserError


@pytest.mark.parametrize("masks", ["bitmask", "rle"])
@pytest.mark.parametrize("tile", ["off", 96])
def test_classes_keeps_exactly_the_named_class(trained_run, sample_image_path, masks, tile):
    predictor = Predictor(trained_run, threshold=0.1, masks=masks, tile=tile)
    instances = predictor(sample_image_path)["instances"]
    is_selected = instances.pred_classes == instances.pred_classes[0]
    assert not is_selected.all()
    name = predictor.class_names[instances.pred_classes[0]]
    for classes in (name, [name]):
        selected = predictor(sample_image_path, classes=classes)["instances"]
        assert selected.scores.tolist() == instances.scores[is_selected].tolist()
    assert not len(predictor(sample_image_path, classes=[])["instances"])


def test_unknown_class_error_suggests_similar_name(trained_run, sample_image_path):
    predictor = Predictor(trained_run)
    name = predictor.class_names[0]
    with pytest.raises(UserError, match=f"'{name}s'. Similar: .'{name}'"):
        predictor(sample_image_path, classes=[f"{name}s"])


def test_predict_classes_filters_results_and_counts(
    run_predict, trained_run, shapes_directory, tmp_path
):
    name = Predictor(trained_run).class_names[1]
    outputs = ["--results", tmp_path / "results.json", "--counts", tmp_path / "counts.csv"]
    assert (
        run_predict("--input", shapes_directory / "images/val_*", "--classes", name, *outputs) == 0
    )
    results = read_json(tmp_path / "results.json")
    rows = list(csv.DictReader((tmp_path / "counts.csv").read_text("utf-8-sig").splitlines()))
    assert {row["category_name"] for row in results + rows} == {name}
    assert sum(int(row["count"]) for row in rows) == len(results) > 0
