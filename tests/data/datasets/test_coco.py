"""Reads COCO files with the variations and errors that annotation tools produce."""

import copy
import json
import unicodedata

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from helpers import create_coco_dataset, get_gt_masks, make_box_polygon, make_box_rle, save_json
from PIL import Image

from mp_polarmask import UserError, get_config
from mp_polarmask.cli import main
from mp_polarmask.data import register_data
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.datasets.segmentations import MAX_VERTICES


@pytest.fixture
def coco(tmp_path):
    return create_coco_dataset(tmp_path)


def register_coco(tmp_path, train, val=None, overrides=()):
    settings = [
        "DATASETS.TRAIN_JSON",
        save_json(tmp_path / "train.json", train),
        "DATASETS.VAL_FRACTION",
        0,
        *overrides,
    ]
    settings += ["DATASETS.VAL_JSON", save_json(tmp_path / "val.json", val)] if val else []
    cfg = get_config("finetune_R_18", settings)
    register_data(cfg, training=True)
    return cfg


def load_targets(name):
    """Return the class names, masks and boxes of each image in the registered data set."""
    targets = []
    for record in DatasetCatalog.get(name):
        labels = EdgeAnnotations.from_annotations(record["annotations"]).to_model_input(30, 40)
        masks = get_gt_masks(labels)
        classes = labels["instances"].gt_classes
        names = [MetadataCatalog.get(name).thing_classes[i] for i in classes]
        targets.append((names, masks.tolist(), [item["bbox"] for item in record["annotations"]]))
    return targets


def map_ids(coco, key, change):
    for entry in coco["images" if key == "image_id" else "categories"]:
        entry["id"] = change(entry["id"])
    for entry in coco["annotations"]:
        entry[key] = change(entry[key])


def apply_to_entries(coco, section, change):
    for entry in coco[section]:
        change(entry)


def convert_to_rle(coco):
    for entry, is_compressed in zip(coco["annotations"], (True, False)):
        x, y, width, height = entry["bbox"]
        mask = np.zeros((30, 40), np.uint8, order="F")
        mask[y : y + height, x : x + width] = 1
        run_starts = np.flatnonzero(np.diff(mask.ravel("F"))) + 1
        counts = (
            mask_utils.encode(mask)["counts"].decode()
            if is_compressed
            else np.diff([0, *run_starts, 1200]).tolist()
        )
        entry["segmentation"] = {"size": [30, 40], "counts": counts}


EQUIVALENT_CHANGES = {
    "category ids from 0": lambda coco: map_ids(coco, "category_id", lambda i: i - 1),
    "category ids reversed, with gaps": lambda coco: map_ids(
        coco, "category_id", lambda i: 90 - 7 * i
    ),
    "image ids from 0": lambda coco: map_ids(coco, "image_id", lambda i: i - 1),
    "text ids": lambda coco: [
        map_ids(coco, key, lambda i: f"x{i}") for key in ("image_id", "category_id")
    ],
    "quoted ids": lambda coco: apply_to_entries(
        coco, "annotations", lambda entry: entry.update(image_id=str(entry["image_id"]))
    ),
    "unused parent category": lambda coco: coco["categories"].insert(0, {"id": 0, "name": "dog"}),
    "repeated annotation ids": lambda coco: apply_to_entries(
        coco, "annotations", lambda entry: entry.update(id=0)
    ),
    "no info": lambda coco: coco.pop("info"),
    "only masks": lambda coco: apply_to_entries(
        coco, "annotations", lambda entry: [entry.pop(k) for k in ("area", "iscrowd", "bbox", "id")]
    ),
    "no sizes": lambda coco: apply_to_entries(
        coco, "images", lambda image: [image.pop("width"), image.pop("height")]
    ),
    "wrong boxes": lambda coco: apply_to_entries(
        coco, "annotations", lambda entry: entry.update(bbox=[0, 0, 1, 1])
    ),
    "directory prefix": lambda coco: apply_to_entries(
        coco, "images", lambda image: image.update(file_name=f"C:\\my data\\{image['file_name']}")
    ),
    "rle beside polygons": convert_to_rle,
    "flat polygon": lambda coco: apply_to_entries(
        coco, "annotations", lambda entry: entry.update(segmentation=entry["segmentation"][0])
    ),
    "subpixel box without a mask": lambda coco: coco["annotations"].append(
        {"image_id": 1, "category_id": 1, "segmentation": [], "bbox": [5, 5, 0.4, 0.4]}
    ),
    "degenerate parts": lambda coco: coco["annotations"][0]["segmentation"].extend(
        [[1, 1], [1, 1, 2, 2, 3, 3]]
    ),
}


@pytest.mark.parametrize("change", EQUIVALENT_CHANGES.values(), ids=EQUIVALENT_CHANGES)
def test_equivalent_documents_give_equal_targets(tmp_path, coco, change):
    expected = load_targets(register_coco(tmp_path, coco).DATASETS.TRAIN[0])
    changed = copy.deepcopy(coco)
    change(changed)
    assert load_targets(register_coco(tmp_path, changed).DATASETS.TRAIN[0]) == expected
    assert load_targets(register_coco(tmp_path, coco, changed).DATASETS.TEST[0]) == expected


def test_inspect_accepts_unicode_names_and_byte_order_mark(tmp_path, coco, capsys):
    (tmp_path / "1.png").rename(tmp_path / unicodedata.normalize("NFD", "crème brûlée.png"))
    coco["images"][0]["file_name"] = "crème brûlée.png"
    (tmp_path / "a.json").write_text(json.dumps(coco, ensure_ascii=False), encoding="utf-8-sig")
    assert main(["inspect", str(tmp_path / "a.json"), "--images", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["images"] == 3
    assert report["classes"] == {"dog": 2, "cat": 1}
    assert all("few" in problem["kind"] for problem in report["problems"])


def write_truncated_jpeg(path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 40, 3), np.uint8)).save(
        path, "JPEG"
    )
    path.write_bytes(path.read_bytes()[:-300])


FATAL_CHANGES = {
    "no segmentation: 3 .'dog' in 1.png at x 5, y 5": lambda coco, _: apply_to_entries(
        coco, "annotations", lambda entry: entry.update(segmentation=[])
    ),
    "missing images: 1 .'2.png'": lambda _, directory: (directory / "2.png").unlink(),
    "cannot be decoded: 1 .*2.png": lambda _, directory: write_truncated_jpeg(directory / "2.png"),
    "1.png is 40 x 30, not 41 x 30": lambda coco, _: coco["images"][0].update(width=41),
    "names category 9": lambda coco, _: coco["annotations"][0].update(category_id=9),
    "image id 1": lambda coco, _: coco["images"][1].update(id=1),
    "lead to one image": lambda coco, _: coco["images"][1].update(file_name="other/1.png"),
    "between 0 and 1": lambda coco, _: apply_to_entries(
        coco,
        "annotations",
        lambda entry: entry.update(segmentation=[make_box_polygon(0.1, 0.1, 0.9, 1)]),
    ),
    "odd number": lambda coco, _: coco["annotations"][0]["segmentation"][0].pop(),
    "RLE counts": lambda coco, _: coco["annotations"][0].update(
        segmentation={"size": [30, 40], "counts": [5, 5]}
    ),
    "its mask is 4 x 3": lambda coco, _: coco["annotations"][0].update(
        segmentation={"size": [3, 4], "counts": [2, 10]}
    ),
    "100,000 vertices": lambda coco, _: coco["annotations"][0].update(
        segmentation=[make_box_polygon(1, 1, 5, 5) * MAX_VERTICES]
    ),
    "80,000,000": lambda coco, _: coco["images"][0].update(width=10**5, height=10**5),
    'no "images" list': lambda coco, _: coco.pop("images"),
}


@pytest.mark.parametrize("message", FATAL_CHANGES)
def test_fatal_problem_is_named_in_error(tmp_path, coco, message):
    FATAL_CHANGES[message](coco, tmp_path)
    with pytest.raises(UserError, match=f"train.json.*{message}"):
        register_coco(tmp_path, coco, overrides=["DATASETS.BOXES", "ignore"])


def test_inspect_counts_degenerate_polygons_and_draws_worst_objects(tmp_path, coco, capsys):
    coco["images"][0].update(width=200, height=200)
    two_bars = [make_box_polygon(0, 0, 100, 20), make_box_polygon(0, 80, 100, 100)]
    for segmentation in (two_bars, two_bars, [[1, 1, 2, 2, 3, 3]], [[1, 1, 9, float("nan"), 3, 9]]):
        coco["annotations"].append({"image_id": 1, "category_id": 1, "segmentation": segmentation})
    output_path = tmp_path / "worst.png"
    label_path = save_json(tmp_path / "a.json", coco)
    assert main(["inspect", label_path, "--json", "--draw-worst", str(output_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {problem["kind"]: problem["count"] for problem in report["problems"]}["degenerate"] == 2
    assert report["instances"] == 5
    assert report["concave_instances"] == report["with_holes_or_parts"] == 2
    assert report["ceiling"]["polarmask"] < 0.7 < 0.9 < report["ceiling"]["plus"]
    assert report["ceiling"]["carving"] > report["ceiling"]["plus"] and output_path.exists()


def test_food_subset_contains_only_food_classes(monkeypatch):
    pizza, person = (
        MetadataCatalog.get("coco_2017_val").thing_classes.index(n) for n in ("pizza", "person")
    )
    records = [
        {"annotations": [{"category_id": i} for i in ids]} for ids in ([person], [person, pizza])
    ]
    monkeypatch.setitem(DatasetCatalog.data, "coco_2017_val", lambda: records)
    [record] = DatasetCatalog.get("coco_2017_food_val")
    names = MetadataCatalog.get("coco_2017_food_val").thing_classes
    assert [names[item["category_id"]] for item in record["annotations"]] == ["pizza"]
    assert (names[0], names[-1], len(names)) == ("banana", "cake", 10)


def add_crowd_annotations(coco, category, images, **extra):
    for image in images:
        entry = {"image_id": image, "category_id": category, "iscrowd": 1}
        coco["annotations"].append(entry | {"segmentation": make_box_rle(25, 20, 35, 28)} | extra)


def count_objects_and_crowds(cfg):
    items = [
        i for record in DatasetCatalog.get(cfg.DATASETS.TRAIN[0]) for i in record["annotations"]
    ]
    return [sum(item["iscrowd"] == flag for item in items) for flag in (0, 1)]


CROWD_CASES = {
    "CVAT": (
        lambda coco: add_crowd_annotations(coco, 2, [1], attributes={"occluded": False}),
        [4, 0],
    ),
    "Datumaro": (
        lambda coco: [
            add_crowd_annotations(coco, 2, [1]),
            coco.update(licenses=[{"name": "", "id": 0, "url": ""}]),
        ],
        [4, 0],
    ),
    "only masks": (
        lambda coco: [coco["annotations"].clear(), add_crowd_annotations(coco, 1, [1, 2])],
        [2, 0],
    ),
    "mostly masks": (lambda coco: add_crowd_annotations(coco, 1, [1, 2, 3]), [6, 0]),
    "a crowd beside objects": (lambda coco: add_crowd_annotations(coco, 2, [1]), [3, 1]),
    "COCO's crowds": (
        lambda coco: add_crowd_annotations(coco, 1, [1, 2, 3], id=900100000001),
        [3, 3],
    ),
    "a polygon": (
        lambda coco: add_crowd_annotations(
            coco, 2, [1], segmentation=[make_box_polygon(1, 1, 4, 4)], attributes={}
        ),
        [3, 1],
    ),
}


@pytest.mark.parametrize(("change", "expected_counts"), CROWD_CASES.values(), ids=CROWD_CASES)
def test_brush_masks_become_objects_and_crowd_regions_are_kept(
    tmp_path, coco, change, expected_counts
):
    change(coco)
    assert count_objects_and_crowds(register_coco(tmp_path, coco)) == expected_counts


def test_class_without_objects_warns_and_file_without_objects_raises(tmp_path, coco, caplog):
    coco["categories"].append({"id": 3, "name": "herd"})
    add_crowd_annotations(coco, 3, [1])
    crowd_overrides = ["DATASETS.CROWD_MASKS", "crowds"]
    register_coco(tmp_path, coco, overrides=crowd_overrides)
    assert "no objects: 1 ('herd')" in caplog.text
    del coco["annotations"][:3]
    with pytest.raises(UserError, match="without a usable object"):
        register_coco(tmp_path, coco, overrides=crowd_overrides)


@pytest.mark.parametrize("has_ids", [False, True])
def test_missing_categories_get_default_names(tmp_path, coco, has_ids):
    del coco["categories"]
    apply_to_entries(coco, "annotations", lambda entry: has_ids or entry.pop("category_id"))
    cfg = register_coco(tmp_path, coco)
    assert (["1", "2"] if has_ids else ["object"]) == cfg.MODEL.MP_POLARMASK.CLASS_NAMES
    assert count_objects_and_crowds(cfg) == [3, 0]


def test_inspect_reports_unchecked_images(tmp_path, coco, capsys):
    for images in ([], ["--images", str(tmp_path)]):
        assert main(["inspect", save_json(tmp_path / "a.json", coco), *images]) == 0
        assert ("images were not checked" in capsys.readouterr().out) == (not images)


def test_background_only_file_is_merged_with_labelled_file(tmp_path, coco):
    Image.new("RGB", (40, 30), "blue").save(tmp_path / "sky.png")
    sky = save_json(
        tmp_path / "sky.json", {"images": [{"id": 1, "file_name": "sky.png"}], "annotations": []}
    )
    cfg = register_coco(tmp_path, coco, overrides=["DATASETS.MORE_TRAIN", [[sky, ""]]])
    assert len(DatasetCatalog.get(cfg.DATASETS.TRAIN[0])) == 4 and count_objects_and_crowds(
        cfg
    ) == [3, 0]
