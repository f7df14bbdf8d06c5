"""Commands read every input file, and overwrite only the files that they generated."""

import csv
import shutil

import pillow_heif
import pytest
import torch
from helpers import read_json, run_cli
from PIL import Image

from mp_polarmask.inference.pipeline import PredictionJob


def test_predict_reads_directories_recursively_and_skips_its_outputs(
    run_predict, sample_image_path, tmp_path, capsys
):
    (nested_directory := tmp_path / "in/a/b").mkdir(parents=True)
    image = Image.open(sample_image_path)
    pillow_heif.from_pillow(image).save(nested_directory / "x.heic")
    for name in ("y.jp2", "z.AVIF"):
        image.save(nested_directory / name)
    empty_page = Image.new("RGB", image.size)
    empty_page.save(tmp_path / "in/pages.tif", save_all=True, append_images=[image, image])
    (nested_directory / "notes.txt").touch()
    (nested_directory / "loop").symlink_to(tmp_path / "in")
    shutil.copy(sample_image_path, tmp_path / "other.png")
    inputs = ["--input", tmp_path / "in", "--input", tmp_path / "other.png", "--threshold", 0.3]
    tables = ["--results", tmp_path / "r.json", "--results", tmp_path / "r.csv"]
    for _ in range(2):  # The second run must not read the first run's visualizations.
        assert run_predict(*inputs, *tables, "--output", tmp_path / "in/out") == 0
        captured = capsys.readouterr()
        assert "Images: 7." in captured.out and "1 .txt" in captured.err
    assert run_predict(*inputs, *tables) == 0 and "7 drawn by predict" in capsys.readouterr().err
    results = read_json(tmp_path / "r.json")
    pages = {
        (result["frame"], result["image_id"])
        for result in results
        if result["file_name"] == "in/pages.tif"
    }
    assert pages == {(1, 5), (2, 6)}
    assert len(list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))) == len(results)
    assert all((tmp_path / "in/out" / name).exists() for name in ("a/b/x.png", "pages_frame2.png"))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["predict", "--output", "{directory}"], "val_0001.png"),
        (["predict", "--results", "{file}"], "notes.csv"),
        (["predict", "--results", "{file}"], "list.json"),
        (["predict", "--dataset", "{file}"], "labels.json"),
        (["inspect", "--draw-worst", "{file}"], "photo.png"),
        (["train", "--eval-only", "OUTPUT_DIR", "{directory}"], "inference/ground_truth.json"),
    ],
)
def test_commands_replace_only_unmodified_generated_files(
    trained_run, shapes_directory, sample_image_path, tmp_path, arguments, name
):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    inputs_by_command = {
        "predict": ["--model", trained_run, "--input", sample_image_path],
        "inspect": [shapes_directory / "val.json"],
        "train": ["--config-file", trained_run / "config.yaml"],
    }
    input_argv = [arguments[0], *inputs_by_command[arguments[0]]]
    output_argv = [argument.format(directory=tmp_path, file=path) for argument in arguments[1:]]
    path.write_text("[]")
    assert run_cli(*input_argv, *output_argv) == 1 and path.read_text() == "[]"
    assert run_cli(*input_argv, "--overwrite", *output_argv) == 0 and path.read_bytes() != b"[]"
    assert run_cli(*input_argv, *output_argv) == 0
    path.write_text("edited since")
    assert run_cli(*input_argv, *output_argv) == 1 and path.read_text() == "edited since"


def test_export_and_inspect_do_not_overwrite_user_files(
    trained_run, shapes_directory, sample_image_path, tmp_path
):
    (tmp_path / "m.onnx").write_text("user content")
    assert run_cli("export", "--model", trained_run, "--output", tmp_path / "m.onnx") == 1
    images = ["--images", shapes_directory / "images", "--overwrite"]
    assert (
        run_cli(
            "inspect", shapes_directory / "val.json", *images, "--draw-worst", sample_image_path
        )
        == 1
    )


def test_failed_predict_keeps_previous_results(
    run_predict, shapes_directory, tmp_path, monkeypatch
):
    results_path = tmp_path / "r.json"
    partial_path = tmp_path / "r.partial.json"
    argv = [
        "--input",
        shapes_directory / "images/val_*",
        "--results",
        results_path,
        "--threshold",
        0.2,
    ]
    assert run_predict(*argv) == 0
    previous_content = results_path.read_bytes()
    assert (
        run_predict("--input", tmp_path / "typo", "--results", results_path) == 1
        and not partial_path.exists()
    )

    process_task = PredictionJob.process_task

    def interrupt_third_task(job, *arguments):
        if job.image_count == 2:
            raise KeyboardInterrupt
        process_task(job, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(PredictionJob, "process_task", interrupt_third_task)
        assert run_predict(*argv) == 130
    assert results_path.read_bytes() == previous_content
    assert {result["image_id"] for result in read_json(partial_path)} == {1, 2}
    assert run_predict(*argv) == 0 and not partial_path.exists()


def test_dataset_output_shifts_category_ids_to_start_at_1(
    run_predict, trained_run, sample_image_path, tmp_path
):
    torch.save(
        torch.load(trained_run / "model_final.pth") | {"category_ids": [0, 1, 5]},
        tmp_path / "w.pth",
    )
    model = ["--opts", "MODEL.MP_POLARMASK.CATEGORY_IDS", "[]", "MODEL.WEIGHTS", tmp_path / "w.pth"]
    assert (
        run_predict(
            "--input",
            sample_image_path,
            "--dataset",
            tmp_path / "d.json",
            "--threshold",
            0.1,
            *model,
        )
        == 0
    )
    content = read_json(tmp_path / "d.json")
    names = {category["id"]: category["name"] for category in content["categories"]}
    assert list(names) == [1, 2, 6] and content["annotations"]
    assert all(
        names[annotation["category_id"]] == annotation["category_name"]
        for annotation in content["annotations"]
    )
