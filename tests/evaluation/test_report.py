import csv
import io
import shutil
from contextlib import redirect_stdout
from html.parser import HTMLParser

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from helpers import make_box_rle, read_json, run_cli, save_json
from pycocotools.cocoeval import COCOeval

from mp_polarmask.evaluation.evaluator import compute_average_precisions
from mp_polarmask.evaluation.matching import match_detections
from mp_polarmask.evaluation.partitioning import build_coco_index
from mp_polarmask.evaluation.report.error_analysis import build_report, compute_error_breakdown

CAT, DOG, FOX = 1, 2, 7
CLASS_NAMES = {CAT: "cat", DOG: "dog", FOX: "fox"}
HEIGHT, WIDTH = 30, 200


def make_annotation(category_id, left, width=10, image_id=0, **fields):
    """Return a COCO annotation or detection of a rectangle that is 10 pixels high."""
    mask = make_box_rle(left, 0, left + width, 10, size=(HEIGHT, WIDTH))
    return {
        "image_id": image_id,
        "category_id": category_id,
        "segmentation": mask,
        "bbox": mask_utils.toBbox(mask).tolist(),
    } | fields


def build_ground_truth(annotations, image_count=1):
    return build_coco_index(
        {
            "info": {},
            "images": [
                {"id": image_id, "file_name": f"{image_id}.png", "height": HEIGHT, "width": WIDTH}
                for image_id in range(image_count)
            ],
            "categories": [{"id": key, "name": name} for key, name in CLASS_NAMES.items()],
            "annotations": [
                {"id": index, "iscrowd": 0, "area": float(mask_utils.area(item["segmentation"]))}
                | item
                for index, item in enumerate(annotations, 1)
            ],
        }
    )


def test_report_matches_worked_example():
    annotations = [make_annotation(CAT, left) for left in (0, 20, 40, 60)]
    annotations += [make_annotation(DOG, 80), make_annotation(CAT, 100, width=40, iscrowd=1)]
    coco_gt = build_ground_truth(annotations)
    detections = [
        make_annotation(CAT, 160, score=0.95),  # on the background, above every true positive
        make_annotation(CAT, 0, width=12, score=0.9),  # a true positive, 20% too large
        make_annotation(CAT, 110, score=0.85),  # in the crowd region
        make_annotation(CAT, 1, score=0.8),  # a duplicate
        make_annotation(DOG, 20, score=0.7),  # the wrong class
        make_annotation(CAT, 46, score=0.6),  # a localization error: IoU 0.25
        make_annotation(DOG, 80, score=0.55),  # a true positive
        make_annotation(CAT, 60, score=0.1),  # a true positive below the threshold
    ]
    report = build_report(coco_gt, match_detections(coco_gt, detections), 0.5)
    counts = {row["kind"]: row["count"] for row in report["errors"]}
    assert counts == {"missed": 1, "false": 1, "duplicate": 1, "wrong_class": 1, "poor_outline": 1}
    assert {(row["true"], row["predicted"]): row["count"] for row in report["confusion"]} == {
        ("cat", "cat"): 1,
        ("dog", "dog"): 1,
        ("cat", "dog"): 1,
        (None, "cat"): 3,
        ("cat", None): 2,
    }
    keys = ["objects", "precision", "recall", "count_error", "area_error"]
    cat, dog, fox = ([row[key] for key in keys] for row in report["classes"])
    assert cat == pytest.approx([4, 25, 25, 0, 20])
    assert dog == [1, 50, 100, 100, 0]
    assert fox == [0, None, None, None, None]
    # Cats: 26 of the 101 recall thresholds have precision 1/2, and 25 have 2/5. Dogs: all have 1/2.
    ap50 = 100 * ((26 / 2 + 25 * 2 / 5) / 101 + 1 / 2) / 2
    ap50_without_background = 100 * ((26 + 25 / 2) / 101 + 1 / 2) / 2
    assert report["summary"]["AP50"] == pytest.approx(ap50)
    assert report["errors"][1]["AP50_lost"] == pytest.approx(ap50_without_background - ap50)
    assert [(row["predicted"], row["labelled"]) for row in report["likely_mistakes"]] == [
        ("cat", None),
        ("dog", "cat"),
    ]
    assert [(row["not_found"], row["wrong"]) for row in report["worst_images"]] == [(3, 4)]


@pytest.mark.parametrize("seed", range(3))
def test_match_counts_and_aps_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)

    def sample_annotation():
        return make_annotation(
            left=int(rng.integers(60)),
            width=int(rng.integers(8, 30)),
            image_id=int(rng.integers(5)),
            category_id=int(rng.choice([CAT, DOG, FOX])),
        )

    annotations = [sample_annotation() | {"iscrowd": int(rng.random() < 0.1)} for _ in range(60)]
    coco_gt = build_ground_truth(annotations, image_count=6)
    detections = [sample_annotation() | {"score": rng.random()} for _ in range(200)]
    matches = match_detections(coco_gt, detections)
    aps = compute_average_precisions(coco_gt, detections, "segm", 100)
    with redirect_stdout(io.StringIO()):
        reference = COCOeval(coco_gt, coco_gt.loadRes(list(map(dict, detections))), "segm")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    assert [aps["AP"], aps["AP50"]] == pytest.approx(100 * reference.stats[:2])
    all_areas = reference.params.areaRng[0]
    entries = [entry for entry in reference.evalImgs if entry and entry["aRng"] == all_areas]
    gt_ids = np.concatenate([entry["dtMatches"][0][entry["dtIgnore"][0] == 0] for entry in entries])
    metrics = matches.compute_metrics()
    assert metrics["detections"] == len(gt_ids)
    assert metrics["correct"] == (gt_ids > 0).sum()
    assert all(row["AP50_lost"] > -1e-9 for row in compute_error_breakdown(matches, matches))


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.urls += [value for key, value in attrs if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_evaluate_command_reproduces_training_report(trained_run, tmp_path):
    assert run_cli("evaluate", "--model", trained_run, "--output", tmp_path) == 0
    expected = read_json(trained_run / "report/report.json")["summary"]
    assert expected["AP"] > 10
    assert read_json(tmp_path / "report.json")["summary"] == pytest.approx(expected, abs=0.5)


def test_report_escapes_names_and_counts_unknown_class_as_missed(
    trained_run, shapes_directory, tmp_path
):
    class_name = "=<script>苹果 & 'x'"
    file_name = '<b id="a">.png'
    dataset = read_json(shapes_directory / "val.json")
    shutil.copytree(shapes_directory / "images", tmp_path / "images")
    dataset["categories"][0]["name"] = class_name
    image_id = next(item["image_id"] for item in dataset["annotations"] if item["category_id"] == 1)
    image = dataset["images"][image_id - 1]
    (tmp_path / "images" / image["file_name"]).rename(tmp_path / "images" / file_name)
    image["file_name"] = file_name
    json_path = save_json(tmp_path / "a.json", dataset)
    arguments = ["evaluate", "--model", trained_run, "--data", json_path, "--output", tmp_path]
    assert run_cli(*arguments) == 0

    page = ParsedPage(tmp_path / "report.html")
    assert class_name in page.text and file_name in page.text
    assert "script" not in page.tags
    assert page.urls and all(url.startswith("data:image/jpeg") for url in page.urls)
    assert str(tmp_path) not in page.text
    csv_path = tmp_path / "classes.csv"
    with csv_path.open(encoding="utf-8-sig") as file:
        row = list(csv.DictReader(file))[-1]
    assert (row["class"], float(row["recall"])) == (f"'{class_name}", 0)

    # A file that the user has edited is not replaced.
    csv_path.write_text("my notes")
    assert run_cli(*arguments) == 1
    assert csv_path.read_text() == "my notes"
