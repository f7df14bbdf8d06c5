import base64
import io
import json
import shutil
import zipfile

import numpy as np
import pycocotools.mask as mask_utils
import pytest
from dataset_checks import (
    count_classes,
    count_problems,
    list_actual_instances,
    list_expected_instances,
    list_records,
    read_dataset,
)
from detectron2.data import DatasetCatalog
from helpers import create_coco_dataset, make_box_polygon, read_json, run_cli, save_json
from PIL import Image
from write_formats import (
    CLASS_NAMES,
    HEIGHT,
    WIDTH,
    WRITERS,
    generate_samples,
    write_coco,
    write_file,
    write_labelme,
    write_masks,
    write_yolo,
)

from mp_polarmask import UserError, get_config
from mp_polarmask.data import register_data
from mp_polarmask.data.annotations import EdgeAnnotations
from mp_polarmask.data.datasets import ReaderOptions, archives, read_labels

SAMPLES = generate_samples(0, 3)
OBJECT_COUNT = sum(len(sample.instances) for sample in SAMPLES)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    return directory / "mp-polarmask"


def register_splits(*settings):
    cfg = get_config("finetune_R_18", settings)
    register_data(cfg, training=True)
    names = (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)
    splits = [{record["file_name"] for record in DatasetCatalog.get(name)} for name in names]
    return cfg.MODEL.MP_POLARMASK.CLASS_NAMES, *splits


def encode_png(array):
    content = io.BytesIO()
    Image.fromarray(array).save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def test_lvis_names_images_by_url(tmp_path):
    write_coco(tmp_path, SAMPLES, "annotations/lvis_v1_train.json", "train2017/{}.jpg")
    content = read_json(tmp_path / "annotations/lvis_v1_train.json")
    for image in content["images"]:
        image["coco_url"] = f"http://host/train2017/{image.pop('file_name')}"
    write_file(tmp_path / "annotations/lvis_v1_train.json", content)
    assert list_actual_instances(read_dataset(tmp_path)) == list_expected_instances(SAMPLES)


def test_holes_and_parts_survive_yolo_and_labelme(tmp_path):
    ring = [*make_box_polygon(2, 2, 22, 22), 2, 2, *make_box_polygon(8, 8, 16, 16), 8, 8]
    parts = [make_box_polygon(30, 4, 40, 14), make_box_polygon(44, 4, 50, 14)]
    bridged_parts = [*parts[0], *parts[0][:2], *parts[1], *parts[1][:2]]
    rows = [(np.reshape(p, (-1, 2)) / (WIDTH, HEIGHT)).ravel() for p in (ring, bridged_parts)]
    write_file(tmp_path / "yolo/a.txt", "".join(f"0 {' '.join(map(str, r))} \n\n" for r in rows))
    shapes = [
        {"label": "0", "points": np.reshape(polygon, (-1, 2)).tolist(), "group_id": group_id}
        for polygon, group_id in zip([ring, *parts], [None, 0, 0])
    ]
    write_file(tmp_path / "labelme/a.json", {"shapes": shapes, "imagePath": "..\\old\\name.jpg"})
    rles = [mask_utils.merge(mask_utils.frPyObjects(p, HEIGHT, WIDTH)) for p in ([ring], parts)]
    expected = sorted(("0", (mask_utils.decode(rle) > 0).tobytes()) for rle in rles)
    for name in ("yolo", "labelme"):
        write_file(tmp_path / name / "a.png", SAMPLES[0].pixels)
        assert list_actual_instances(read_dataset(tmp_path / name)) == [expected]


def test_split_directories_are_registered(tmp_path):
    for seed, split in enumerate(["train", "valid", "test"]):
        write_labelme(tmp_path / split, generate_samples(seed, 3))
    _, train, val = register_splits("DATASETS.TRAIN_JSON", tmp_path)
    assert len(train) == len(val) == 3
    assert all("/train/" in name for name in train) and all("/valid/" in name for name in val)


def test_sources_are_joined_by_class_name(tmp_path):
    write_yolo(tmp_path / "a", SAMPLES)
    write_labelme(tmp_path / "b", generate_samples(1, 3))
    write_yolo(tmp_path / "c", generate_samples(2, 3), class_file="data.yaml")
    more = [[str(tmp_path / name), ""] for name in ("b", "c/data.yaml")]
    names, train, val = register_splits(
        "DATASETS.TRAIN_JSON", tmp_path / "a", "DATASETS.MORE_TRAIN", more
    )
    assert sorted(names) == sorted(CLASS_NAMES) and len(train | val) == 9


def test_stored_class_names_keep_their_order_and_spelling(tmp_path):
    write_labelme(tmp_path, SAMPLES)
    stored_names = ["no ", "cre\u0300me bru\u0302le\u0301e", "cat"]
    settings = ["DATASETS.TRAIN_JSON", tmp_path, "MODEL.MP_POLARMASK.CLASS_NAMES", stored_names]
    assert register_splits(*settings)[0] == stored_names


def test_config_keys_reach_the_readers(tmp_path):
    write_masks(tmp_path, SAMPLES)
    write_file(tmp_path / "images/new.png", generate_samples(1, 1)[0].pixels)
    settings = ["DATASETS.UNPAIRED", "background", "DATASETS.MASK_VALUES", "plain,ignore=1"]
    register_splits("DATASETS.TRAIN_JSON", tmp_path, "DATASETS.VAL_FRACTION", 0, *settings)
    records = DatasetCatalog.get("mp_polarmask_train")
    crowd_counts = [sum(item["iscrowd"] for item in record["annotations"]) for record in records]
    assert sorted(crowd_counts) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("via", "via_region_data.json"),
        ("cvat", "annotations.xml"),
        ("label studio", "project.json"),
    ],
)
def test_project_file_may_be_named(tmp_path, layout, name):
    WRITERS[layout](tmp_path, SAMPLES)
    assert list_actual_instances(read_dataset(tmp_path / name)) == list_expected_instances(SAMPLES)


def test_labelme_shape_types(tmp_path):
    shapes = [
        ("rectangle", "a", [[30, 20], [10, 10]]),
        ("rectangle", "_background_", [[12, 12], [14, 15]]),
        ("circle", "b", [[45, 25], [45, 35]]),
        ("mask", "c", [[3, 30], [7, 34]]),
        ("rotation", "d", [[20, 25], [25, 30], [20, 35], [15, 30]]),
        ("point", "e", [[1, 1]]),
        ("polygon", "__ignore__", [[0, 0], [9, 0], [0, 9]]),
    ]
    mask = encode_png(np.eye(5) > 0)
    content = {
        "shapes": [
            {"shape_type": shape_type, "label": label, "points": points, "mask": mask}
            for shape_type, label, points in shapes
        ],
        "imagePath": "gone.png",
        "imageData": encode_png(np.zeros((40, 64), np.uint8)),
    }
    ((labels, record),) = list_records(read_dataset(save_json(tmp_path / "a.json", content)))
    items = record["annotations"]
    areas = [mask.sum() for mask in EdgeAnnotations.from_annotations(items).to_masks(40, 64)]
    assert areas[:4] == pytest.approx([194, 314, 5, 50], rel=0.02)
    assert list(labels.categories.values()) == list("abcd") and items[4]["iscrowd"]
    assert items[2]["bbox"] == [3, 30, 5, 5]


def add_box(root, layout):
    """Add a box of the class `cat` at x 16, y 8, with the size 32 x 16."""
    if layout == "yolo":
        path = root / "labels/img_0.txt"
        write_file(path, path.read_text() + "0 0.5 0.5 0.5 0.5")
    elif layout == "cvat":
        element = '<box label="cat" xtl="16" ytl="8" xbr="48" ybr="24"/></image>'
        path = root / "annotations.xml"
        write_file(path, path.read_text("utf-8").replace("</image>", element, 1))
    elif layout == "coco":
        content = read_json(root / "labels.json")
        content["annotations"].append({"image_id": 0, "category_id": 0, "bbox": [16, 8, 32, 16]})
        write_file(root / "labels.json", content)
    else:
        content = read_json(root / "img_0.json")
        shape = {"shape_type": "rectangle", "label": "cat", "points": [[16, 8], [48, 24]]}
        write_file(root / "img_0.json", content | {"shapes": [*content["shapes"], shape]})


@pytest.mark.parametrize("layout", ["coco", "yolo", "labelme", "cvat"])
def test_boxes_among_outlines_are_counted_ignore_regions(tmp_path, layout):
    WRITERS[layout](tmp_path, SAMPLES)
    add_box(tmp_path, layout)
    item = list_records(read_labels(tmp_path, ReaderOptions()))[0][1]["annotations"][-1]
    assert item["is_box"] and item["bbox"] == [16, 8, 32, 16] and not item["iscrowd"]
    dataset = read_dataset(tmp_path)
    assert list_records(dataset)[0][1]["annotations"][-1]["iscrowd"]
    assert count_problems(dataset)["ignored_box"] == 1
    assert count_classes(dataset).total() == OBJECT_COUNT
    assert count_classes(read_dataset(tmp_path, shapes="as-drawn")).total() == OBJECT_COUNT + 1


def test_ignored_boxes_alone_are_refused_with_advice(tmp_path, capsys):
    write_labelme(tmp_path, SAMPLES[:1])
    write_file(tmp_path / "img_0.json", {"shapes": []})
    add_box(tmp_path, "labelme")
    assert run_cli("inspect", tmp_path, "--boxes", "ignore") == 1
    assert "only boxes" in capsys.readouterr().out
    assert run_cli("inspect", tmp_path, "--shapes", "as-drawn") == 0


def test_class_masks_are_refused_with_advice(tmp_path):
    values = [[1, 0], [2, 0], [0, 2], [1, 2], [3, 0], [3, 1]]
    for index, (left_value, right_value) in enumerate(values):
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[5:15, 5:15] = left_value
        mask[5:15, 30:40] = right_value
        write_file(tmp_path / f"{index}_mask.png", mask)
        write_file(tmp_path / f"{index}.jpg", mask)
    with pytest.raises(UserError, match="--shapes connected"):
        read_dataset(tmp_path)
    assert count_classes(read_dataset(tmp_path, shapes="connected")) == {"1": 3, "2": 3, "3": 2}
    write_file(tmp_path / "classes.txt", "background\ncat\ndog\nbird")
    assert count_classes(read_dataset(tmp_path)) == {"cat": 3, "dog": 3, "bird": 2}


def test_jpeg_masks_are_refused(tmp_path):
    write_masks(tmp_path, SAMPLES, "masks/{}.jpg")
    with pytest.raises(UserError, match="Use PNG or TIFF"):
        read_dataset(tmp_path)


def test_zip_is_extracted_once_and_within_limits(tmp_path, cache_directory, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("directory\\a.txt", "text")
    (archives.extract_archive(tmp_path / "a.zip") / "directory/a.txt").write_text("kept")
    assert (archives.extract_archive(tmp_path / "a.zip") / "directory/a.txt").read_text() == "kept"
    for name, message in [("../out.txt", "outside"), ("/out.txt", "outside"), ("b.txt", "limit")]:
        monkeypatch.setattr(archives, "MAX_BYTES", 3 if message == "limit" else 99)
        with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo(name), "text")
        with pytest.raises(UserError, match=message):
            archives.extract_archive(tmp_path / "b.zip")
    assert len(list(cache_directory.iterdir())) == 1


def test_inspect_finds_duplicates_and_rare_classes(tmp_path, capsys):
    content = create_coco_dataset(tmp_path, 8)
    shutil.copy(tmp_path / "1.png", tmp_path / "2.png")
    first, second, third = content["annotations"][:3]
    content["annotations"] += [
        first | {"segmentation": [make_box_polygon(5.5, 5, 21, 20.5)]},
        second | {"category_id": 2},
        *(third | {"segmentation": [make_box_polygon(x, 22, x + 2, 25)]} for x in range(0, 21, 3)),
    ]
    labels = save_json(tmp_path / "a.json", content)
    assert run_cli("inspect", labels, "--images", tmp_path, "--json") == 0
    problems = json.loads(capsys.readouterr().out)["problems"]
    examples = {problem["kind"]: problem["examples"] for problem in problems}
    assert examples["duplicate_object"] == ["'dog' in 1.png at x 5, y 5"]
    assert examples["conflicting_classes"] == ["'cat' and 'dog' in 2.png at x 5, y 5"]
    assert examples["duplicate_image"] == ["2.png and 1.png"]
    assert examples["too_few_to_learn"] == ["'cat' has 4"]
    assert "'dog'" in examples["too_few_to_validate"][0]


def test_masks_in_numbered_directories_pair_by_stem(tmp_path):
    root = tmp_path / "cell_segmentation"
    samples = generate_samples(1, 4)
    for name in "12":
        write_masks(root, samples, f"masks/{name}/{{}}.png", f"imgs/{name}/{{}}.png")
    write_file(root / "notes/1.txt", "# no YOLO file")
    expected = list_expected_instances(2 * samples, has_classes=False)
    for path, image_directory in [(root / "masks", root / "imgs"), (tmp_path, None)]:
        dataset = read_dataset(path, image_directory=image_directory)
        assert list_actual_instances(dataset) == expected
        assert all("/imgs/" in record["file_name"] for _, record in list_records(dataset))


def test_coco_file_takes_no_other_files_images(tmp_path):
    for name in ("day1", "day2"):
        (tmp_path / name).mkdir()
        content = create_coco_dataset(tmp_path / name)
    _, record = list_records(read_dataset(save_json(tmp_path / "day2.json", content)))[0]
    assert "/day2/" in record["file_name"]
    with pytest.raises(UserError, match="Name their directory"):
        read_dataset(save_json(tmp_path / "other.json", content))
