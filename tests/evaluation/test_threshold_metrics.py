import pytest
from helpers import make_box_rle, read_json, run_cli

from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.evaluation.partitioning import build_coco_index
from mp_polarmask.evaluation.threshold_metrics import compute_threshold_metrics

HEIGHT, WIDTH = 10, 100


def make_annotation(left, right, **fields):
    """Return a COCO annotation or detection that covers the columns `left` to `right`."""
    mask = make_box_rle(left, 0, right, HEIGHT, size=(HEIGHT, WIDTH))
    return {"image_id": 1, "category_id": 1, "segmentation": mask} | fields


def build_ground_truth(annotations):
    return build_coco_index(
        {
            "images": [{"id": 1, "height": HEIGHT, "width": WIDTH}],
            "annotations": [item | {"id": index} for index, item in enumerate(annotations, 1)],
            "categories": [{"id": 1, "name": "pie"}],
        }
    )


def test_threshold_metrics_match_worked_example():
    coco_gt = build_ground_truth(
        [make_annotation(0, 10), make_annotation(20, 30), make_annotation(80, 99, iscrowd=1)]
    )
    detections = [
        make_annotation(0, 13, score=0.9),  # 30% too large
        make_annotation(85, 90, score=0.85),  # in the crowd region
        make_annotation(20, 29, score=0.8),  # 10% too small
        make_annotation(0, 10, score=0.4),  # a duplicate
        make_annotation(50, 60, score=0.3),  # on the background
    ]
    metrics = compute_threshold_metrics(coco_gt, detections)
    assert metrics["best_f1"] == {"F1": 100, "threshold": 0.6}
    assert metrics["area_error"]["pie"] == pytest.approx(20)
    assert metrics["area_bias"]["pie"] == pytest.approx(10)


@pytest.mark.parametrize("score_gap", [0, 2e-5])
def test_best_f1_threshold_does_not_split_tied_scores(score_gap):
    annotations = [make_annotation(left, left + 5) for left in (0, 10, 20, 30)]
    scores = [0.9, 0.50004, 0.50004 - score_gap, 0.2]
    detections = [annotation | {"score": score} for annotation, score in zip(annotations, scores)]
    metrics = compute_threshold_metrics(build_ground_truth(annotations[:2]), detections)
    assert metrics["best_f1"] == {"F1": 80, "threshold": 0.35}


def test_validation_and_evaluate_command_report_equal_metrics(trained_run, tmp_path, capsys):
    assert run_cli("evaluate", "--model", trained_run, "--output", tmp_path) == 0
    assert "Accumulating" not in capsys.readouterr().out
    metrics = RunDirectory(trained_run).read_metrics()[-1]
    for report in map(read_json, [trained_run / "report/report.json", tmp_path / "report.json"]):
        assert report["summary"]["F1"] == metrics["best_f1/F1"]
        assert report["summary"]["AP"] == pytest.approx(metrics["segm/AP"], abs=1e-9)
        for row in report["classes"]:
            assert row["area_bias"] == pytest.approx(metrics[f"area_bias/{row['class']}"])
