"""A run of format version 2 reads its data as that version did."""

import numpy as np
import pytest
from dataset_checks import count_classes, count_problems, count_split_images, read_dataset
from helpers import copy_stored_run, read_json, run_cli
from write_formats import (
    generate_samples,
    write_coco,
    write_file,
    write_labelme,
    write_masks,
    write_voc,
    write_yolo,
)

from mp_polarmask import UserError
from mp_polarmask.checkpoint.model_loading import load_model_artifact
from mp_polarmask.data.catalog import register_data

SAMPLES = generate_samples(0, 6)  # img_0 to img_5


def read_legacy_dataset(path, **options):
    return read_dataset(path, legacy_reading=True, **options)


def write_unpaired_yolo(root):
    write_yolo(root, SAMPLES, class_file="data.yaml")
    for index in range(3):
        (root / f"images/img_{index}.png").rename(root / f"images/background_{index}.png")


def test_yolo_keeps_its_backgrounds_and_skips_labels_without_an_image(tmp_path):
    write_unpaired_yolo(tmp_path)
    write_file(tmp_path / "unlabelled/new.png", SAMPLES[0].pixels)
    write_file(tmp_path / "settings.json", "{")
    with pytest.raises(UserError):
        read_dataset(tmp_path)
    dataset = read_legacy_dataset(tmp_path)
    assert count_split_images(dataset) == {None: 6}
    assert count_classes(dataset).total() == sum(len(s.instances) for s in SAMPLES[3:])
    assert count_problems(dataset)["legacy_unread"] == 4


def test_labelme_rectangles_are_objects(tmp_path):
    write_labelme(tmp_path, SAMPLES)
    document = read_json(tmp_path / "img_0.json")
    document["shapes"] = [{"label": "book", "shape_type": "rectangle", "points": [[2, 2], [9, 9]]}]
    write_file(tmp_path / "img_0.json", document)
    assert count_classes(read_dataset(tmp_path))["book"] == 0
    assert count_classes(read_legacy_dataset(tmp_path))["book"] == 1


def test_a_binary_mask_is_one_object_unless_that_version_refused_the_set(tmp_path):
    samples = generate_samples(0, 24)
    write_masks(tmp_path, samples)
    write_file(tmp_path / "classes.txt", "cell")

    def write_binary_masks(object_counts):
        for sample, object_count in zip(samples, object_counts):
            mask = np.any([instance.mask for instance in sample.instances[:object_count]], 0)
            write_file(tmp_path / f"masks/{sample.name}.png", mask * np.uint8(255))

    write_binary_masks([2] * 2 + [1] * 22)
    assert count_classes(read_dataset(tmp_path)) == {"cell": 26}
    assert count_classes(read_legacy_dataset(tmp_path)) == {"object": 24}
    write_binary_masks([2] * 24)
    assert count_classes(read_legacy_dataset(tmp_path)) == {"cell": 48}


def test_a_color_class_is_named_by_its_integer(tmp_path):
    write_masks(tmp_path, SAMPLES)
    colors = np.uint8([[255, 0, 0], [0, 1, 2]])
    for sample in SAMPLES:
        mask = sum(i.mask[..., None] * colors[n % 2] for n, i in enumerate(sample.instances))
        write_file(tmp_path / f"masks/{sample.name}.png", mask)
    classes = count_classes(read_legacy_dataset(tmp_path, shapes="connected"))
    assert classes.keys() == {str(0xFF0000), str(0x000102)}


def test_only_the_nearest_format_is_read_and_no_split_list(tmp_path):
    write_coco(tmp_path / "two", SAMPLES[:4])
    write_labelme(tmp_path / "two/old", generate_samples(4, 6))
    assert count_split_images(read_legacy_dataset(tmp_path / "two")) == {None: 4}
    write_voc(tmp_path / "voc", SAMPLES)
    write_file(tmp_path / "voc/ImageSets/Segmentation/test.txt", "img_0")
    assert count_split_images(read_dataset(tmp_path / "voc")) == {None: 5}
    assert count_split_images(read_legacy_dataset(tmp_path / "voc")) == {None: 6}


def test_a_stored_run_reads_only_its_training_data_by_the_legacy_rules(tmp_path, capsys):
    run_directory = copy_stored_run(2, "plain", tmp_path)
    for name in ("stored", "other"):
        write_unpaired_yolo(tmp_path / name)
    config_path = run_directory / "config.yaml"
    config_text = config_path.read_text().replace(
        "/data/shapes/train.json", str(tmp_path / "stored")
    )
    config_path.write_text(config_text)
    cfg = load_model_artifact(run_directory).cfg.clone()
    cfg.defrost()
    register_data(cfg, training=True)
    assert cfg.DATASETS.TRAIN
    for name, expected in [("stored", "does not know"), ("other", "without an image")]:
        arguments = ["--data", tmp_path / name, "--output", tmp_path / "report"]
        assert run_cli("evaluate", "--model", run_directory, *arguments) == 1
        assert expected in capsys.readouterr().err
