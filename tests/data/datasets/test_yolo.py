import numpy as np
import pytest
from dataset_checks import (
    count_classes,
    count_problems,
    count_split_images,
    list_actual_instances,
    list_expected_instances,
    list_records,
    read_dataset,
)
from write_formats import CLASS_NAMES, generate_samples, write_file, write_yolo

from mp_polarmask import UserError

SAMPLES = generate_samples(0, 10)
NAMES = f"names: [{', '.join(CLASS_NAMES)}]"
SQUARE = "0 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"


def read_boxes(root, rows, config="names: [a]", **options):
    write_file(root / "images/a.png", np.zeros((100, 100), np.uint8))
    write_file(root / "labels/a.txt", "\n".join(rows))
    write_file(root / "data.yaml", f"train: images\n{config}")
    ((_, record),) = list_records(read_dataset(root, **options))
    return [item["bbox"] for item in record["annotations"]]


@pytest.mark.parametrize("suffix", ["", " 0.9", " 7", " 1", " 0.9 1", " 0.9 12", "\t # note"])
def test_confidence_track_id_and_duplicates_are_dropped(tmp_path, suffix):
    assert read_boxes(tmp_path, [SQUARE + suffix] * 2) == [[25, 25, 50, 50]]


@pytest.mark.parametrize("row", ["0 0.5 0.5 0.75 1 0.25 1", "0 0.25 0.5 0.75 0.5 0.5 1.0"])
def test_last_vertex_on_the_bottom_edge_is_no_track_id(tmp_path, row):
    assert read_boxes(tmp_path, [row]) == [[25, 50, 50, 50]]


@pytest.mark.parametrize("suffix", ["", " 0.9", " 0.9 3"])
def test_detection_rows_are_boxes(tmp_path, suffix):
    rows = [f"0 0.5 0.5 0.5 0.5{suffix}"]
    with pytest.raises(UserError, match=r"only boxes.*--shapes as-drawn"):
        read_boxes(tmp_path, rows)
    assert read_boxes(tmp_path, rows, shapes="as-drawn") == [[25, 25, 50, 50]]


@pytest.mark.parametrize("keypoint_count", [2, 4, 17])
@pytest.mark.parametrize("visibility", [[], [1], [2], [0.93]])
def test_pose_rows_are_refused(tmp_path, keypoint_count, visibility):
    rng = np.random.default_rng(keypoint_count)
    rows = []
    for _ in range(3):
        center, size = rng.uniform(0.5, 0.8, 2), rng.uniform(0.1, 0.3, 2)
        points = center + size * rng.uniform(-0.5, 0.5, (keypoint_count, 2))
        values = [
            0,
            *center,
            *size,
            *(value for point in points for value in (*point, *visibility)),
        ]
        rows.append(" ".join(f"{value:g}" for value in values))
    with pytest.raises(UserError, match="keypoints"):
        read_boxes(tmp_path, rows)


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8, 20, 32])
def test_polygons_of_equal_length_are_no_poses(tmp_path, vertex_count):
    rng = np.random.default_rng(vertex_count)
    for index in range(30):
        angles = rng.uniform(0, 7) + np.arange(vertex_count) * 2 * np.pi / vertex_count
        circle = np.c_[np.cos(angles), np.sin(angles)]
        points = rng.uniform(0.3, 0.7, 2) + rng.uniform(0.02, 0.3) * circle
        assert read_boxes(tmp_path / str(index), [" ".join(map(str, [0, *points.ravel()]))])


@pytest.mark.parametrize(
    ("row", "config", "message"),
    [
        ("2" + SQUARE[1:], "nc: 2", "line 1 has class 2"),
        ("1" + SQUARE[1:], "names: [a]", "line 1 has class 1"),
        (SQUARE, "nc: 1\nnames: [a, b]", "`nc` is 1"),
        (SQUARE, "nc: 1\nkpt_shape: [2, 2]", "keypoints"),
        ("0 5 5 20 5 9 9", "nc: 1", "line 1: coordinates must be fractions"),
    ],
)
def test_invalid_rows_are_refused(tmp_path, row, config, message):
    with pytest.raises(UserError, match=message):
        read_boxes(tmp_path, [row], config)


@pytest.mark.parametrize("class_file", ["data.yaml", "classes.txt"])
def test_many_missing_label_files_need_confirmation(tmp_path, class_file):
    write_yolo(tmp_path, SAMPLES, class_file=class_file)
    for index in range(8):
        (tmp_path / f"labels/img_{index}.txt").unlink()
        if index == 1:
            assert count_problems(read_dataset(tmp_path))["assumed_background"] == 2
    with pytest.raises(UserError, match=r"8 of 10.*--unpaired background"):
        read_dataset(tmp_path)
    assert len(list_records(read_dataset(tmp_path, unpaired="background"))) == 10
    assert len(list_records(read_dataset(tmp_path, unpaired="skip"))) == 2


def test_each_batch_has_its_class_list(tmp_path):
    for batch, names in [("a", "cat\ndog"), ("b", "dog\ncat")]:
        write_file(tmp_path / batch / "images/1.png", SAMPLES[0].pixels)
        write_file(tmp_path / batch / "labels/1.txt", SQUARE)
        write_file(tmp_path / batch / "labels/classes.txt", names)
    assert count_classes(read_dataset(tmp_path)) == {"cat": 1, "dog": 1}
    write_file(tmp_path / "data.yaml", "train: [a/images, b/images]\nnames: [cat, dog]")
    with pytest.raises(UserError, match="'dog' has the id 0"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("source", [".", "data.yaml"])
@pytest.mark.parametrize(
    "entries",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",  # Roboflow's
        "path: C:\\gone\ntrain: C:\\gone\\Train\\Images\nval: /content/set/valid/images",
        "train: train.txt\nval: [valid]",
    ],
)
def test_yaml_entries_give_the_splits(tmp_path, entries, source):
    for split, samples in [("train", SAMPLES[:5]), ("valid", SAMPLES[5:8]), ("test", SAMPLES[8:])]:
        write_yolo(tmp_path / split, samples)
    write_file(tmp_path / "train.txt", "".join(f"./train/images/img_{i}.png\n" for i in range(5)))
    write_file(tmp_path / "data.yaml", f"{entries}\n{NAMES}")
    dataset = read_dataset(tmp_path / source)
    assert list_actual_instances(dataset) == list_expected_instances(SAMPLES[:8])
    assert count_split_images(dataset) == {"train": 5, "val": 3}


def test_yaml_may_name_another_data_set_and_a_missing_split(tmp_path):
    write_yolo(tmp_path / "a/train", SAMPLES[:5])
    write_yolo(tmp_path / "b/train", generate_samples(4, 5))
    text = f"train: [train/images, ../b/train/images]\nval: ../valid/images\n{NAMES}"
    write_file(tmp_path / "a/data.yaml", text)
    assert count_split_images(read_dataset(tmp_path / "a")) == {None: 10}


def test_labels_that_the_yaml_does_not_list_are_refused_unless_it_is_named(tmp_path):
    write_yolo(tmp_path, SAMPLES[:5], class_file="data.yaml")
    write_yolo(tmp_path, SAMPLES[5:], "more/labels/{}.txt", "more/images/{}.png", "more/data.yaml")
    write_file(tmp_path / "more/data.yaml", f"train: images\n{NAMES}")
    assert len(list_records(read_dataset(tmp_path))) == 10
    (tmp_path / "more/data.yaml").unlink()
    with pytest.raises(UserError, match=r"more/labels/img_5.txt: data.yaml does not list"):
        read_dataset(tmp_path)
    assert len(list_records(read_dataset(tmp_path / "data.yaml"))) == 5


def test_yaml_files_that_disagree_are_refused(tmp_path):
    write_yolo(tmp_path, SAMPLES, class_file="data.yaml")
    write_file(tmp_path / "old.yaml", "train: images\nnames: [a, b, c]")
    with pytest.raises(UserError, match="different objects or classes"):
        read_dataset(tmp_path)
