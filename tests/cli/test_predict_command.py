"""The `predict` subcommand's handling of inputs, and its result files."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_utils
import torch
from PIL import Image
from pycocotools.coco import COCO


def copy_to_paths(source_path, *paths):
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        shutil.copy(source_path, path)


def test_demo_script_with_a_config_and_rays(trained_run, sample_image_path, tmp_path):
    script = Path(__file__).parents[2] / "projects/MPPolarMask/demo.py"
    model = [
        "--config-file",
        trained_run / "config.yaml",
        "--opts",
        "MODEL.WEIGHTS",
        trained_run / "model_final.pth",
    ]
    process = subprocess.run(
        [
            sys.executable,
            script,
            "--input",
            sample_image_path,
            "--output",
            tmp_path,
            "--rays",
            *model,
        ],
        capture_output=True,
        check=True,
    )
    assert process.stderr == b""
    assert not np.array_equal(
        Image.open(tmp_path / sample_image_path.name), Image.open(sample_image_path)
    )


def test_predict_reports_unreadable_image_and_processes_the_others(
    run_predict, sample_image_path, tmp_path, capsys
):
    copy_to_paths(sample_image_path, tmp_path / "a/x.png", tmp_path / "b/x.png")
    (tmp_path / "a/bad.jpg").write_text("no image")
    inputs = ["--input", tmp_path / "a", tmp_path / "b/*.png"]
    outputs = ["--output", tmp_path / "out", "--results", tmp_path / "r.json"]
    assert run_predict(*inputs, *outputs) == 1
    assert "bad.jpg" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["x.png", "x_2.png"]
    assert {
        result["file_name"] for result in json.loads((tmp_path / "r.partial.json").read_text())
    } == {"a/x.png", "b/x.png"}


def test_predict_never_overwrites_inputs(
    run_predict, shapes_directory, sample_image_path, tmp_path
):
    copy_to_paths(sample_image_path, tmp_path / "x.png", tmp_path / "x_2.png")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/x.png").symlink_to(tmp_path / "x.png")
    for output in (tmp_path, tmp_path / "out"):
        assert run_predict("--input", tmp_path / "x.png", "--output", output) == 0
    assert (
        (tmp_path / "x.png").read_bytes()
        == (tmp_path / "x_2.png").read_bytes()
        == sample_image_path.read_bytes()
    )
    assert (tmp_path / "x_3.png").exists()
    assert (
        run_predict(
            "--input",
            sample_image_path,
            "--results",
            shutil.copy(shapes_directory / "train.json", tmp_path),
        )
        == 1
    )


def test_result_areas_centers_and_boxes_match_masks(run_predict, sample_image_path, tmp_path):
    options = ["--input", sample_image_path, "--threshold", 0.05, "--pixels-per-unit", 4]
    coverage_counts = []
    for extra in ([], ["--exclusive"]):
        assert run_predict(*options, *extra, "--results", tmp_path / "r.json") == 0
        results = json.loads((tmp_path / "r.json").read_text())
        masks = [mask_utils.decode(result["segmentation"]) for result in results]
        for result, mask in zip(results, masks):
            assert result["area"] == mask.sum() == 16 * result["area_in_units"]
            assert np.allclose(result["center"], np.argwhere(mask).mean(0)[::-1] + 0.5, atol=0.006)
            assert result["bbox"] == mask_utils.toBbox(result["segmentation"]).tolist()
        coverage_counts.append(sum(masks))
    assert (
        coverage_counts[0].max() > coverage_counts[1].max() == 1
        and not coverage_counts[1][coverage_counts[0] == 0].any()
    )


def test_csv_escapes_spreadsheet_formulas(run_predict, trained_run, sample_image_path, tmp_path):
    copy_to_paths(sample_image_path, tmp_path / "=1+1.png")
    torch.save(
        torch.load(trained_run / "model_final.pth") | {"class_names": ["@é"] * 3},
        tmp_path / "w.pth",
    )
    names = ["--opts", "MODEL.MP_POLARMASK.CLASS_NAMES", "[]", "MODEL.WEIGHTS", tmp_path / "w.pth"]
    assert run_predict("--input", tmp_path, "--results", tmp_path / "r.csv", *names) == 0
    with (tmp_path / "r.csv").open(encoding="utf-8-sig") as file:
        assert {(row["file_name"], row["category_name"]) for row in csv.DictReader(file)} == {
            ("'=1+1.png", "'@é")
        }


def test_dataset_output_matches_results_and_is_protected_after_edit(
    run_predict, sample_image_path, tmp_path
):
    arguments = [
        "--input",
        sample_image_path,
        "--dataset",
        tmp_path / "d.json",
        "--results",
        tmp_path / "r.json",
    ]
    assert run_predict(*arguments) == 0
    dataset = COCO(tmp_path / "d.json")
    top_result = json.loads((tmp_path / "r.json").read_text())[0]
    assert (
        mask_utils.iou([dataset.annToRLE(dataset.anns[1])], [top_result["segmentation"]], [0]) > 0.9
    )
    assert run_predict(*arguments) == 0
    assert run_predict("--input", sample_image_path, "--results", tmp_path / "d.json") == 1
    with (tmp_path / "d.json").open("a") as file:
        file.write("\n")
    assert run_predict(*arguments) == 1  # The user has edited the file.
