import shutil

import numpy as np
import pytest
from detectron2.data import DatasetCatalog
from helpers import create_coco_dataset, make_box_polygon, save_json
from PIL import Image

from mp_polarmask import UserError, get_config
from mp_polarmask.data import register_data
from mp_polarmask.data.split import SplitAssignment, split_records


def make_record(number, name=None, category=0):
    annotations = [{"category_id": category, "iscrowd": 0}]
    name = f"/images/{name or number}.jpg"
    return {"file_name": name, "digest": str(number), "annotations": annotations}


def select_val_digests(records, assignment=None, fraction=0.15):
    train, val = split_records(records, fraction, assignment or SplitAssignment())
    assert len(train) + len(val) == len(records)
    return {record["digest"] for record in val}


def test_split_is_stable_when_images_are_added_or_renamed():
    initial = select_val_digests([make_record(index) for index in range(400)])
    extended = select_val_digests(
        [make_record(index, f"new_{index}") for index in reversed(range(500))]
    )
    assert 45 < len(initial) < 75 and initial == {key for key in extended if int(key) < 400}


def test_reencoded_images_keep_their_stored_split():
    splits = split_records([make_record(index) for index in range(100)], 0.15, SplitAssignment())
    resized_records = [make_record(f"{index}*", f"resized/{index}") for index in range(100)]
    assert select_val_digests(resized_records, SplitAssignment().merge_records(*splits)) == {
        f"{record['digest']}*" for record in splits[1]
    }


def test_duplicates_are_in_the_same_split():
    copies = [
        make_record(f"{index}{suffix}", f"p{index}_jpg.rf.{suffix}{index}")
        for index in range(100)
        for suffix in "abc"
    ]
    identical_records = [
        make_record(index, f"{suffix}{index}") for index in range(100) for suffix in "ab"
    ]
    for records, get_source in [
        (copies, lambda record: record["digest"][:-1]),
        (identical_records, lambda record: record["digest"]),
    ]:
        train, val = (
            set(map(get_source, split)) for split in split_records(records, 0.15, SplitAssignment())
        )
        assert val and not train & val


@pytest.mark.parametrize("start", range(0, 200, 10))
def test_tiny_set_trains_every_class_and_keeps_its_split_when_extended(start):
    records = [make_record(start + index, category=min(index, 2)) for index in range(5)]
    train, val = split_records(records, 0.15, SplitAssignment())
    assert val and {record["annotations"][0]["category_id"] for record in train} == {0, 1, 2}
    extended = records + [make_record(1000 + index, category=index % 3) for index in range(30)]
    extended_digests = select_val_digests(
        extended, SplitAssignment().merge_records(train, val), fraction=0.5
    )
    assert {record["digest"] for record in val} == extended_digests & {
        record["digest"] for record in records
    }


@pytest.mark.parametrize("start", range(0, 1000, 200))
@pytest.mark.parametrize(("image_count", "min_count"), [(2, 1), (10, 3), (20, 6), (40, 10)])
def test_small_set_holds_out_a_minimum(start, image_count, min_count):
    records = [make_record(start + index) for index in range(image_count)]
    assert min_count <= len(select_val_digests(records)) < image_count


def test_stored_split_is_extended_only_up_to_max_fraction():
    train = [make_record(index) for index in range(5)]
    val = [make_record(5)]
    new_records = [make_record(index) for index in range(6, 16)]
    held_digests = select_val_digests(
        train + val + new_records, SplitAssignment().merge_records(train, val), fraction=1e-6
    )
    assert "5" in held_digests and len(held_digests) == 4


@pytest.mark.parametrize(("settings", "expected"), [([], 3), (["DATASETS.VAL_FRACTION", 1e-6], 1)])
def test_minimum_does_not_override_a_user_set_fraction(tmp_path, settings, expected):
    labels = save_json(tmp_path / "labels.json", create_coco_dataset(tmp_path, 10))
    cfg = get_config("finetune_R_18", ["DATASETS.TRAIN_JSON", labels, *settings])
    register_data(cfg, training=True)
    assert len(DatasetCatalog.get(cfg.DATASETS.TEST[0])) == expected


def register_val_paths(tmp_path, train, val, *overrides):
    files = ["DATASETS.TRAIN_JSON", save_json(tmp_path / "train.json", train)]
    files += ["DATASETS.VAL_JSON", save_json(tmp_path / "val.json", val)]
    cfg = get_config("finetune_R_18", [*files, *overrides])
    register_data(cfg, training=True)
    return [record["file_name"] for record in DatasetCatalog.get(cfg.DATASETS.TEST[0])]


def make_single_image_coco(name):
    return {
        "images": [{"id": 1, "file_name": name}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "segmentation": [make_box_polygon(1, 1, 9, 9)]}
        ],
        "categories": [{"id": 1, "name": "cat"}],
    }


def test_overlap_is_reported_by_content(tmp_path, caplog):
    coco = create_coco_dataset(tmp_path)
    Image.open(tmp_path / "2.png").save(tmp_path / "copy.tif")
    Image.fromarray(np.eye(30, 40, dtype=np.uint8)).save(tmp_path / "new.png")
    register_val_paths(tmp_path, coco, make_single_image_coco("new.png"))
    assert "overlap" not in caplog.text
    register_val_paths(tmp_path, coco, make_single_image_coco("copy.tif"))
    assert "overlap: 1 of 1" in caplog.text and "copy.tif" in caplog.text


def test_path_suffix_never_resolves_to_image_of_other_split(tmp_path):
    for split in ("train", "val", "flat"):
        (tmp_path / split).mkdir()
        create_coco_dataset(tmp_path / split)
    documents = [make_single_image_coco(name) for name in ("train/1.png", "val/1.png")]
    key = "DATASETS.TRAIN_IMAGES"
    assert register_val_paths(tmp_path, *documents, key, tmp_path / "train") == [
        str(tmp_path / "val/1.png")
    ]
    with pytest.raises(UserError, match="both resolve to"):
        register_val_paths(tmp_path, *documents, key, tmp_path / "flat")
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(UserError, match="missing images"):
        register_val_paths(tmp_path, *documents, key, tmp_path / "train")
