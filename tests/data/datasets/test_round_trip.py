"""Seeded property tests: every format and layout gives the same instances, or is refused."""

import shutil

import numpy as np
import pytest
from dataset_checks import (
    count_problems,
    list_actual_instances,
    list_expected_instances,
    list_records,
    read_dataset,
)
from PIL import Image
from write_formats import WRITERS, WRITERS_WITH_CLASSES, generate_samples

from mp_polarmask import UserError

LAYOUTS = list(WRITERS)
SPLIT_NAMES = [("train", "val", "test"), ("Training", "valid", "stage1_test")]
SPLIT_NAMES += [("cells_train", "cells_val", "cells_test")]


def write_batch(layout, root, samples):
    """Return the instances that reading it must give."""
    WRITERS[layout](root, samples)
    return list_expected_instances(samples, layout in WRITERS_WITH_CLASSES)


def assert_complete_inventory(dataset, root):
    report = dataset.inventory.build_report()
    groups = [report.pop("images"), *(paths for item in report.values() for paths in item.values())]
    expected = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    assert sorted(name for group in groups for name in group) == sorted(expected)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_layout_returns_the_instances_on_their_images(tmp_path, monkeypatch, seed, layout):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = tmp_path / "set"
    samples = generate_samples(seed, 4)
    expected = write_batch(layout, root, samples)
    dataset = read_dataset(root)
    assert list_actual_instances(dataset) == expected
    assert count_problems(dataset).keys() <= {"extra_columns", "unused_category"}
    assert_complete_inventory(dataset, root)
    assert not dataset.inventory.build_report()["ignored"]
    for _, record in list_records(dataset):
        pixels = np.asarray(Image.open(record["file_name"]), int)
        sample = min(samples, key=lambda sample: abs(pixels - sample.pixels).mean())
        expected_corners = sorted(item.points.min(0).tolist() for item in sample.instances)
        assert sorted(item["bbox"][:2] for item in record["annotations"]) == expected_corners
    archive = shutil.make_archive(root, "zip", tmp_path, "set")
    assert list_actual_instances(read_dataset(archive)) == expected


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_split_directories_with_equal_file_names_stay_apart(tmp_path, seed, layout):
    expected = {
        split: write_batch(layout, tmp_path / name, generate_samples(seed + 4 * index, 2))
        for index, (split, name) in enumerate(zip(["train", "val", "test"], SPLIT_NAMES[seed % 3]))
    }
    dataset = read_dataset(tmp_path)
    assert_complete_inventory(dataset, tmp_path)
    annotation_sets = dataset.annotation_sets
    for split in ("train", "val"):
        dataset.annotation_sets = [labels for labels in annotation_sets if labels.split == split]
        assert list_actual_instances(dataset) == expected[split]


@pytest.mark.parametrize("seed", range(40))
def test_batches_in_random_formats_with_equal_file_names_are_joined(tmp_path, seed):
    layouts = np.random.default_rng(seed).choice(LAYOUTS, 3)
    expected = []
    for index, (layout, name) in enumerate(zip(layouts, ["flasks", "test_tubes", "val_gardena/2"])):
        expected += write_batch(layout, tmp_path / name, generate_samples(seed + 4 * index, 2))
    dataset = read_dataset(tmp_path)
    assert list_actual_instances(dataset) == sorted(expected), layouts
    assert {labels.split for labels in dataset.annotation_sets} == {None}
    assert_complete_inventory(dataset, tmp_path)


@pytest.mark.parametrize("seed", range(20))
def test_conversion_with_copied_images_is_read_once(tmp_path, seed):
    samples = generate_samples(seed, 3)
    original, conversion = np.random.default_rng(seed).choice(
        ["coco", "labelme", "yolo", "voc", "via", "cvat"], 2, replace=False
    )
    expected = write_batch(original, tmp_path / "original", samples)
    write_batch(conversion, tmp_path / "converted", samples)
    dataset = read_dataset(tmp_path)
    assert list_actual_instances(dataset) == expected
    assert count_problems(dataset)["redundant_labels"] == 1
    assert_complete_inventory(dataset, tmp_path)


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_deleted_file_is_refused_or_reported(tmp_path, seed, layout):
    expected = write_batch(layout, tmp_path, generate_samples(seed, 4))
    report = read_dataset(tmp_path).inventory.build_report()
    image = tmp_path / report["images"][seed % 4]
    image.unlink()
    with pytest.raises(UserError, match=r"without an image|missing images"):
        read_dataset(tmp_path)
    if "coco" not in layout:
        actual = list_actual_instances(read_dataset(tmp_path, unpaired="skip"))
        assert len(actual) == 3 and all(instances in expected for instances in actual)
