"""`annotate`, and training and evaluation on boxes."""

from functools import partial
from types import SimpleNamespace

import pytest
import yaml
from detectron2.data import DatasetCatalog
from fake_sam import FakeSam, compute_polygon_iou, draw_ellipses, write_box_dataset
from helpers import TINY_CONFIG, make_box_polygon, make_box_rle, read_json, run_cli, save_json
from PIL import Image

from mp_polarmask import UserError, annotate_boxes, evaluate_model, get_config, inspect_dataset
from mp_polarmask.checkpoint.run_directory import RunDirectory
from mp_polarmask.data import register_data
from mp_polarmask.evaluation.evaluator import compute_average_precisions, load_ground_truth


@pytest.fixture
def sam(monkeypatch):
    sam = FakeSam()
    monkeypatch.setattr("mp_polarmask.data.box_masks.Sam", lambda name, device: sam)
    return sam


def remove_sam_extra(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr("mp_polarmask.annotation.sam.find_spec", lambda name: None)


def register_boxes(path, *overrides, config="finetune_mobile"):
    """Return the config, and the annotations of the training set."""
    settings = ["DATASETS.TRAIN_JSON", path, "DATASETS.VAL_FRACTION", 0]
    cfg = get_config(config, [*settings, "OUTPUT_DIR", path.parent / "run", *overrides])
    register_data(cfg, training=True)
    records = DatasetCatalog.get(cfg.DATASETS.TRAIN[0])
    return cfg, [item for record in records for item in record["annotations"]]


def write_mixed_dataset(directory):
    path, content, _ = write_box_dataset(directory, count=1)
    content["annotations"][1]["segmentation"] = [make_box_polygon(56, 20, 86, 44)]
    save_json(path, content)
    return path


def write_yolo_dataset(directory):
    """Each split has one image, with a box and a polygon."""
    for index, split in enumerate(["train", "valid"]):
        for name in ("images", "labels"):
            (directory / split / name).mkdir(parents=True)
        pixels, masks = draw_ellipses(100, 80, [[10, 20, 40, 40]], [1 - index / 10])
        Image.fromarray(pixels).save(directory / split / "images/a.png")
        rows = "2 0.3 0.5 0.4 0.5\n1 0.6 0.1 0.9 0.1 0.9 0.6\n"
        (directory / split / "labels/a.txt").write_text(rows)
    text = "train: train/images\nval: valid/images\nnames: [unused, cat, dog]"
    (directory / "data.yaml").write_text(text)
    return masks[0]


def test_annotate_adds_masks_and_keeps_the_rest_of_a_coco_file(sam, tmp_path, capsys):
    path, content, masks = write_box_dataset(tmp_path)
    rle = make_box_rle(1, 2, 9, 8, size=(64, 96))
    common = {"image_id": 10, "category_id": 7, "bbox": [1, 2, 8, 6], "area": 47.5, "iscrowd": 0}
    existing = [
        common | {"id": 1, "segmentation": [make_box_polygon(1.25, 2, 9, 8)], "track": "x"},
        common | {"id": 2, "segmentation": rle},
        common | {"id": 3, "segmentation": rle, "iscrowd": 1},
    ]
    content["annotations"] += existing
    content["categories"].append({"id": 9, "name": "unused", "supercategory": "other"})
    content["images"][0]["license"] = 4
    save_json(path, content | {"licenses": [{"id": 4}]})
    source_bytes = path.read_bytes()
    output = tmp_path / "out/masks.json"
    assert run_cli("annotate", "--data", path, "--output", output) == 0
    assert "6 new model-labelled masks, 3 existing masks" in capsys.readouterr().out
    assert path.read_bytes() == source_bytes and sam.encoded_count == 3
    actual = read_json(output)
    assert actual["categories"] == content["categories"] and actual["licenses"] == [{"id": 4}]
    assert actual["images"] == [image | {"width": 96, "height": 64} for image in content["images"]]
    entries = {entry["id"]: entry for entry in actual["annotations"]}
    assert [entries[key] for key in (1, 2, 3)] == existing
    for source, mask, iou in zip(content["annotations"], masks, [1, 0.2] * 3):
        entry = entries[source["id"]]
        assert entry.items() >= (source | {"model_labelled": True, "iscrowd": 0}).items()
        assert entry["predicted_iou"] == iou
        assert entry["area"] == pytest.approx(mask.sum(), 0.03)
        assert compute_polygon_iou(entry["segmentation"], mask) > 0.96
    assert {file.name for file in output.parent.iterdir()} == {".mp-polarmask-files", "masks.json"}

    result = annotate_boxes(output, tmp_path / "out/again.json")
    assert (result.new_mask_count, result.poor_mask_count) == (0, 3)
    assert read_json(result.output) == actual


def test_empty_thin_and_protruding_boxes_all_get_a_mask(sam, tmp_path):
    path, content, _ = write_box_dataset(tmp_path, count=1)
    boxes = [[60, 50, 20, 10], [20, 20, 1, 12], [-20, -20, 65, 200]]
    content["annotations"] = [{"image_id": 10, "bbox": box} for box in boxes]
    save_json(path, content)
    empty, thin, protruding = read_json(annotate_boxes(path, tmp_path / "a.json").output)[
        "annotations"
    ]
    assert empty["predicted_iou"] == 0 and empty["area"] == 200
    assert thin["area"] == 12 and protruding["area"] == pytest.approx(1414, 0.03)


def test_annotate_reads_pascal_voc(sam, tmp_path):
    pixels, (mask,) = draw_ellipses(96, 64, [[10, 8, 40, 50]])
    for name in ("Annotations", "JPEGImages"):
        (tmp_path / name).mkdir()
    Image.fromarray(pixels).save(tmp_path / "JPEGImages/a.png")
    box = "<xmin>10</xmin><ymin>8</ymin><xmax>50</xmax><ymax>58</ymax>"
    text = f"<annotation><object><name>cat</name><bndbox>{box}</bndbox></object></annotation>"
    (tmp_path / "Annotations/a.xml").write_text(text)
    for _ in range(2):  # The first output is not read as labels.
        (entry,) = read_json(annotate_boxes(tmp_path, tmp_path / "a.json").output)["annotations"]
        assert compute_polygon_iou(entry["segmentation"], mask) > 0.96
    size = "<size><width>192</width><height>128</height></size>"
    (tmp_path / "Annotations/a.xml").write_text(text.replace("<object>", f"{size}<object>"))
    with pytest.raises(UserError, match="is 96 x 64, not 192 x 128"):
        annotate_boxes(tmp_path, tmp_path / "a.json")


@pytest.mark.parametrize("dataset_name", ["data.yaml", "labelme"])
def test_mixed_yolo_set_keeps_its_splits_in_each_output(sam, tmp_path, dataset_name):
    mask = write_yolo_dataset(tmp_path / "yolo")
    result = annotate_boxes(
        tmp_path / "yolo",
        tmp_path / "masks.json",
        dataset=tmp_path / "out" / dataset_name,
        contact_sheet=tmp_path / "sheet.png",
    )
    for path in result.written_paths[:2]:
        report = inspect_dataset(path, images=tmp_path / "yolo" if path == result.output else None)
        assert report.report["splits"] == {"train": 1, "val": 1}
        assert report.report["classes"] == {"cat": 2, "dog": 2}
    copy = annotate_boxes(result.written_paths[1], tmp_path / "copy.json")
    box, polygon = read_json(copy.output)["annotations"][:2]
    assert copy.new_mask_count == 0 and compute_polygon_iou(box["segmentation"], mask) > 0.96
    assert polygon["segmentation"] == [pytest.approx([60, 8, 90, 8, 90, 48])]
    if dataset_name == "data.yaml":
        assert (tmp_path / "out/labels/val/a.txt").read_text().startswith("2 ")
    else:
        shapes = read_json(tmp_path / "out/labelme/val/a.json")["shapes"]
        assert shapes[0]["description"].endswith("IoU of 0.90") and not shapes[1]["description"]
    assert (255, 255, 0) in {
        rgba[:3] for _, rgba in Image.open(tmp_path / "sheet.png").getcolors(2**20)
    }


def test_annotate_resumes_after_an_interruption_and_redoes_changed_images(sam, tmp_path):
    path, content, _ = write_box_dataset(tmp_path, count=4)
    arguments = ["annotate", "--data", path, "--output", tmp_path / "masks.json"]
    sam.max_encoded_count = 3
    assert run_cli(*arguments) == 130 and not (tmp_path / "masks.json").exists()
    content["annotations"][0]["bbox"][0] += 1
    save_json(path, content)
    Image.new("RGB", (96, 64)).save(tmp_path / "images/1.png")
    sam.max_encoded_count = 99
    assert run_cli(*arguments) == 0 and sam.encoded_count == 3 + 3
    ious = [entry["predicted_iou"] for entry in read_json(tmp_path / "masks.json")["annotations"]]
    assert ious == [1, 0.2, 0, 0, 1, 0.2, 1, 0.2]


def test_annotate_checks_its_outputs_before_it_segments(sam, tmp_path):
    path, _, _ = write_box_dataset(tmp_path / "coco")
    write_yolo_dataset(tmp_path / "yolo")
    (tmp_path / "notes.json").write_text("mine")
    output = tmp_path / "a.json"
    image_path = tmp_path / "coco/images/0.png"
    for message, data, arguments in [
        ("overwrite an input", path, {"output": path, "overwrite": True}),
        ("overwrite an input", path.parent, {"output": path, "overwrite": True}),
        ("overwrite an input", path, {"contact_sheet": image_path, "overwrite": True}),
        (
            "an input",
            tmp_path / "yolo",
            {"dataset": tmp_path / "yolo/data.yaml", "overwrite": True},
        ),
        ("did not write it", path, {"output": tmp_path / "notes.json"}),
        ("takes a .json", path, {"output": tmp_path / "out"}),
        ("takes a .yaml", path, {"dataset": tmp_path / "b.json"}),
        ("conflicts", path, {"boxes": "ignore"}),
    ]:
        with pytest.raises(UserError, match=message):
            annotate_boxes(data, **{"output": output} | arguments)
    assert sam.encoded_count == 0


def test_training_data_is_the_same_from_boxes_and_from_annotate(sam, tmp_path):
    path, content, masks = write_box_dataset(tmp_path)
    output = annotate_boxes(path, tmp_path / "masks.json").output
    for source in (path, output):
        _, annotations = register_boxes(source)
        assert [item["iscrowd"] for item in annotations] == [0, 1] * 3
        assert [item["bbox"] for item in annotations] == [e["bbox"] for e in content["annotations"]]
        assert compute_polygon_iou(annotations[0]["segmentation"], masks[0]) > 0.96
        assert annotations[1]["segmentation"][0].tolist() == make_box_polygon(56, 20, 86, 44)
    assert not any(item["iscrowd"] for item in register_boxes(path, "DATASETS.SAM_MIN_IOU", 0.1)[1])
    with pytest.raises(UserError, match="All training masks are poor"):
        register_boxes(path, "DATASETS.SAM_MIN_IOU", 1.1)
    assert sam.encoded_count == 2 * 3


def test_processes_shard_the_images_and_exchange_their_masks(sam, tmp_path, monkeypatch):
    path, _, masks = write_box_dataset(tmp_path)
    shards = [[], []]

    def gather_shards(rank, shard):
        shards[rank] = shard
        return shards

    for rank, encoded_count in [(1, 1), (0, 3)]:
        comm = SimpleNamespace(
            get_rank=partial(int, rank),
            get_world_size=lambda: 2,
            all_gather=partial(gather_shards, rank),
        )
        monkeypatch.setattr("mp_polarmask.data.box_masks.comm", comm)
        _, annotations = register_boxes(path, "DATASETS.SAM_MIN_IOU", 0)
        assert sam.encoded_count == encoded_count
    for item, mask in zip(annotations, masks, strict=True):
        assert compute_polygon_iou(item["segmentation"], mask) > 0.96


def test_box_ap_counts_the_true_boxes_of_poor_masks(sam, tmp_path):
    path, _, _ = write_box_dataset(tmp_path)
    val_path, _, _ = write_box_dataset(tmp_path, "val", count=1, first_index=3)
    cfg, _ = register_boxes(path, "DATASETS.VAL_JSON", val_path)
    coco_gt = load_ground_truth(cfg.DATASETS.TEST[0])
    detections = [
        item | {"score": 1, "segmentation": coco_gt.annToRLE(item)}
        for item in coco_gt.anns.values()
    ]
    assert compute_average_precisions(coco_gt, detections[:1], "segm", 100)["AP"] > 99.9
    assert round(compute_average_precisions(coco_gt, detections[:1], "bbox", 100)["AP"]) == 50
    assert compute_average_precisions(coco_gt, detections, "bbox", 100)["AP"] > 99.9


def test_run_on_boxes_resumes_and_evaluates_from_its_cache(sam, tmp_path, capsys, monkeypatch):
    path, _, _ = write_box_dataset(tmp_path)
    val_path, _, _ = write_box_dataset(tmp_path, "val", count=1, first_index=3)
    (tmp_path / "tiny.yaml").write_text(TINY_CONFIG)
    data = ["--data", path, "--val-data", val_path, "--config-file", tmp_path / "tiny.yaml"]
    assert run_cli("train", *data, "--output", tmp_path / "run", "SOLVER.MAX_ITER", 1) == 0
    output = capsys.readouterr()
    assert "Segmenting the boxes of 4 images" in output.err
    assert "Model-labelled masks in the ground truth: 2" in output.out
    assert RunDirectory(tmp_path / "run").read_metrics()[-1]["model_labelled/masks"] == 2

    remove_sam_extra(monkeypatch)
    run = (tmp_path / "run").rename(tmp_path / "moved")
    assert run_cli("train", "--resume", "--output", run, "SOLVER.MAX_ITER", 2) == 0
    summary = evaluate_model(run, output_directory=tmp_path / "report")["summary"]
    assert summary["model_labelled"] == 2 and "box_AP" in summary
    page = (tmp_path / "report/report.html").read_text()
    assert "Model-labelled masks in the ground truth: 2" in page and "<dt>Box AP" in page
    assert not (tmp_path / "run").exists()


def test_evaluation_segments_only_the_validation_split(sam, tmp_path):
    write_yolo_dataset(tmp_path)
    cfg = get_config("finetune_mobile", ["DATASETS.TRAIN_JSON", tmp_path, "OUTPUT_DIR", tmp_path])
    register_data(cfg, training=True, needs_masks=False)
    assert sam.encoded_count == 0
    register_data(cfg, training=False)
    assert sam.encoded_count == 1


def test_without_the_extra_a_mixed_set_trains_and_boxes_alone_fail(tmp_path, monkeypatch, caplog):
    remove_sam_extra(monkeypatch)
    cfg, annotations = register_boxes(write_mixed_dataset(tmp_path))
    assert [item["iscrowd"] for item in annotations] == [1, 0] and cfg.DATASETS.BOXES == "ignore"
    assert "pip install transformers" in caplog.text
    path, _, _ = write_box_dataset(tmp_path)
    with pytest.raises(UserError, match="pip install transformers"):
        register_boxes(path)
    with pytest.raises(UserError, match="pip install transformers"):
        annotate_boxes(path, tmp_path / "masks.json")


def test_run_stored_without_the_boxes_key_keeps_its_ignore_regions(sam, tmp_path):
    path = write_mixed_dataset(tmp_path)
    cfg, annotations = register_boxes(path)
    assert [item["iscrowd"] for item in annotations] == [0, 0]
    run = RunDirectory(tmp_path / "run")
    run.write_config(cfg)
    tree = yaml.safe_load(run.config.read_bytes())
    assert tree["DATASETS"].pop("BOXES") == "segment"
    run.config.write_text(yaml.safe_dump(tree))
    assert [item["iscrowd"] for item in register_boxes(path, config=run.config)[1]] == [1, 0]


def test_box_supervision_keeps_boxes_unsegmented(sam, tmp_path):
    _, annotations = register_boxes(write_mixed_dataset(tmp_path), "DATASETS.BOX_SUPERVISION", True)
    assert annotations[0]["is_box"] and not annotations[0]["iscrowd"] and sam.encoded_count == 0


def test_inspect_counts_boxes_without_measuring_their_rectangles(tmp_path):
    path, _, _ = write_box_dataset(tmp_path)
    result = inspect_dataset(path)
    assert result.is_trainable and "SAM makes their masks" in str(result)
    assert (result.report["instances"], result.report["measured_instances"]) == (6, 0)
    assert not inspect_dataset(path, boxes="ignore").is_trainable
