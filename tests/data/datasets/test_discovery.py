import json
import shutil
import unicodedata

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
from mp_polarmask.data.datasets import pairing
from mp_polarmask.data.datasets.naming import parse_split_name
from mp_polarmask.inference.inputs import find_inputs
from mp_polarmask.outputs.output_files import OutputFiles

SAMPLES = generate_samples(0, 6)  # img_0 to img_5
OTHER_SAMPLES = generate_samples(4, 6)  # the same names
EXPECTED = list_expected_instances(SAMPLES)
EXPECTED_MASKS = list_expected_instances(SAMPLES, has_classes=False)


def register_outputs(directory, kind):
    """Record the files in `directory` as a command's output."""
    for path in [path for path in directory.rglob("*") if path.is_file()]:
        with OutputFiles(kind, overwrite=True).write_atomically(path) as temporary_path:
            shutil.copy(path, temporary_path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("run_directory", ["output/run", "."])
def test_run_directory_is_not_input(tmp_path, version, run_directory):
    root = tmp_path / "set"
    write_masks(root, SAMPLES)
    run = copy_stored_run(version, "plain", tmp_path)
    (run / "photo.png").unlink()
    shutil.copytree(run, root / run_directory, dirs_exist_ok=True)
    dataset = read_dataset(root)
    assert list_actual_instances(dataset) == EXPECTED_MASKS and not count_problems(dataset)


def test_predictions_are_input_only_if_named_or_corrected(tmp_path):
    write_yolo(tmp_path, SAMPLES)
    write_file(tmp_path / "shown/img_0.png", SAMPLES[0].pixels)
    register_outputs(tmp_path / "shown", "drawing")
    write_labelme(tmp_path / "to_correct", OTHER_SAMPLES)
    register_outputs(tmp_path / "to_correct", "labels")
    dataset = read_dataset(tmp_path)
    assert list_actual_instances(dataset) == EXPECTED
    assert count_problems(dataset) == {"uncorrected_predictions": 1}
    assert len(list_records(read_dataset(tmp_path / "to_correct"))) == 6
    write_file(tmp_path / "to_correct/img_0.json", {"shapes": []})
    assert len(list_records(read_dataset(tmp_path))) == 12


def test_predicted_coco_file_beside_the_labels_is_not_input(tmp_path):
    root = tmp_path / "set"
    write_coco(root, OTHER_SAMPLES, "predicted.json", "../new/{}.png")
    register_outputs(root, "labels")
    write_coco(root, SAMPLES)
    dataset = read_dataset(root)
    assert list_actual_instances(dataset) == EXPECTED
    assert count_problems(dataset) == {"uncorrected_predictions": 1}


def test_predict_takes_dataset_copies_unless_their_originals_are_inputs(tmp_path):
    write_labelme(tmp_path / "to_correct", SAMPLES[:5])
    register_outputs(tmp_path / "to_correct", "labels")
    write_file(tmp_path / "to_correct/new.png", SAMPLES[5].pixels)
    assert len(find_inputs([str(tmp_path / "to_correct")])) == 6
    write_file(tmp_path / "img_0.png", SAMPLES[0].pixels)
    assert len(find_inputs([str(tmp_path)])) == 6


def test_inspect_lists_every_file(tmp_path, capsys):
    write_masks(tmp_path, SAMPLES[:1])
    for name in ("README.md", ".git/config", "notes.json"):
        write_file(tmp_path / name, "{}")
    write_file(tmp_path / "images/new.png", SAMPLES[1].pixels)
    assert run_cli("inspect", tmp_path) == 0
    assert "Files: 1 image; 1 label file (masks: 1); 4 ignored files (" in capsys.readouterr().out
    assert run_cli("inspect", tmp_path, "--json") == 0
    assert json.loads(capsys.readouterr().out)["files"] == {
        "images": ["images/img_0.png"],
        "labels": {"masks": ["masks/img_0.png"]},
        "ignored": {
            "hidden": [".git"],
            "image without labels": ["images/new.png"],
            "neither an image nor labels": ["README.md"],
            "not in a known label format": ["notes.json"],
        },
        "unread": {},
    }


UNREAD_FILES = {
    "batch2/labels.json": ('{"images": [', "not valid JSON"),
    "batch2/annotations.xml": ("", "not valid XML"),
    "labels/gone.txt": ("0 0.1 0.1 0.5 0.1 0.5 0.5", "without an image"),
    "labels/new.txt": ("0;0,1;0,1;0,5;0,1;0,5;0,5", "not in a known label format"),
    "images/new.json": ('{"objects": []}', "not in a known label format"),
    "images/new_seg.npy": ("", "never loaded.*Save masks"),
    "data.yaml": ("names: [a", "not valid YAML"),
}


@pytest.mark.parametrize("name", UNREAD_FILES)
def test_unread_label_file_is_named(tmp_path, name):
    content, reason = UNREAD_FILES[name]
    write_yolo(tmp_path, SAMPLES)
    write_file(tmp_path / "images/new.png", OTHER_SAMPLES[0].pixels)
    write_file(tmp_path / name, content)
    with pytest.raises(UserError, match=reason) as error:
        read_dataset(tmp_path)
    assert name in str(error.value)


def test_cellpose_pickles_beside_exported_masks_are_ignored(tmp_path):
    write_masks(tmp_path, SAMPLES, "{}_cp_masks.png", "{}.tif")
    write_file(tmp_path / "img_0_seg.npy", "")
    assert list_actual_instances(read_dataset(tmp_path)) == EXPECTED_MASKS


@pytest.mark.parametrize("image_count", [2, 6])
def test_different_labels_of_the_same_images_are_refused(tmp_path, image_count):
    write_coco(tmp_path, OTHER_SAMPLES[:image_count], "old/labels.json", "images/{}.png")
    write_masks(tmp_path, SAMPLES)
    with pytest.raises(UserError, match=r"old/labels.json.* mean IoU"):
        read_dataset(tmp_path)


def test_partly_overlapping_sources_are_refused(tmp_path):
    write_coco(tmp_path, SAMPLES[:4], images="images/{}.png")
    write_masks(tmp_path, SAMPLES[3:])
    with pytest.raises(UserError, match="neither has all"):
        read_dataset(tmp_path)


def test_coco_2017_layout(tmp_path):
    for split, samples in [("train2017", SAMPLES[:4]), ("val2017", SAMPLES[4:])]:
        write_coco(tmp_path, samples, f"annotations/instances_{split}.json", split + "/{}.jpg")
        write_coco(
            tmp_path, samples, f"annotations/person_keypoints_{split}.json", split + "/{}.jpg"
        )
        write_masks(tmp_path, samples, f"annotations/panoptic_{split}/{{}}.png", split + "/{}.jpg")
    write_coco(tmp_path, SAMPLES[:1], "annotations/image_info_test2017.json", "test2017/{}.jpg")
    dataset = read_dataset(tmp_path)
    assert list_actual_instances(dataset) == EXPECTED
    assert count_split_images(dataset) == {"train": 4, "val": 2}
    assert count_problems(dataset).keys() <= {"unused_category"}


def test_coco_splits_replace_their_source_file_and_folds_are_refused(tmp_path):
    for name, samples in [("all", SAMPLES), ("train", SAMPLES[:4]), ("my_val", SAMPLES[4:])]:
        write_coco(tmp_path, samples, f"{name}.json")
    assert count_split_images(read_dataset(tmp_path)) == {"train": 4, "val": 2}
    for name, samples in [("fold2_train", SAMPLES[2:]), ("fold2_val", SAMPLES[:2])]:
        write_coco(tmp_path, samples, f"{name}.json")
    with pytest.raises(UserError, match="different splits"):
        read_dataset(tmp_path)


def test_coco_files_with_different_classes_of_the_same_images_are_both_read(tmp_path):
    write_coco(tmp_path, OTHER_SAMPLES, "other.json")
    content = read_json(tmp_path / "other.json")
    content["categories"] = [{"id": index, "name": f"part {index}"} for index in range(3)]
    write_file(tmp_path / "other.json", content)
    write_coco(tmp_path, SAMPLES)
    assert len(count_classes(read_dataset(tmp_path))) == 6


def test_cityscapes_layout(tmp_path):
    for split, samples in [("train", SAMPLES[:3]), ("val", SAMPLES[3:5]), ("test", SAMPLES[5:])]:
        for sample in samples:
            prefix = f"{split}/ulm/{sample.name}"
            write_file(tmp_path / f"leftImg8bit/{prefix}_leftImg8bit.png", sample.pixels)
            ids = np.full(sample.pixels.shape[:2], 7, np.uint16)
            for index, instance in enumerate(sample.instances):
                ids[instance.mask] = 26000 + index
            renderings = {"instanceIds": ids, "instanceTrainIds": ids // 2, "labelIds": ids // 1000}
            for name, pixels in (renderings | {"color": sample.pixels // 128}).items():
                write_file(tmp_path / f"gtFine/{prefix}_gtFine_{name}.png", pixels)
            write_file(tmp_path / f"gtFine/{prefix}_gtFine_polygons.json", {"objects": []})
    dataset = read_dataset(tmp_path)
    assert count_classes(dataset) == {"26": sum(len(sample.instances) for sample in SAMPLES[:5])}
    assert count_split_images(dataset) == {"train": 3, "val": 2} and not count_problems(dataset)


def test_voc_layout_uses_segmentation_lists_and_leaves_out_boxes(tmp_path):
    write_voc(tmp_path, SAMPLES[:5])
    write_file(tmp_path / "JPEGImages/img_5.jpg", SAMPLES[5].pixels)
    box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    for sample in SAMPLES:
        text = f"<annotation><object><name>cat</name>{box}</object></annotation>"
        write_file(tmp_path / f"Annotations/{sample.name}.xml", text)
    lists = {
        "train": "img_0\r\nimg_1\r\n",
        "val": "IMG_2\nimg_3",
        "test": "img_4",
        "trainval": "img_0",
    }
    for name, text in lists.items():
        write_file(tmp_path / f"ImageSets/Segmentation/{name}.txt", text)
    write_file(tmp_path / "ImageSets/Main/val.txt", "\n".join(sample.name for sample in SAMPLES))
    write_file(tmp_path / "ImageSets/Main/cat_val.txt", "2008_000002 -1")
    dataset = read_dataset(tmp_path)
    assert list_actual_instances(dataset) == list_expected_instances(SAMPLES[:4])
    assert count_split_images(dataset) == {"train": 2, "val": 2}


def test_two_kinds_of_instance_masks_are_refused(tmp_path):
    write_masks(tmp_path, SAMPLES)
    write_masks(tmp_path, SAMPLES, "masks_old/{}.png")
    with pytest.raises(UserError, match="different masks of one image"):
        read_dataset(tmp_path)


def test_class_directories_name_the_classes(tmp_path):
    for name in ("cat", "dog"):
        write_masks(tmp_path, SAMPLES, f"masks/{name}/{{}}.png")
    assert count_classes(read_dataset(tmp_path, shapes="as-drawn")).keys() == {"cat", "dog"}


def test_photographs_with_mask_words_in_their_names_are_images(tmp_path):
    write_yolo(tmp_path, SAMPLES, "face_masks/mask_{}.txt", "face_masks/mask_{}.png")
    write_file(tmp_path / "face_masks/mask_9.png", OTHER_SAMPLES[0].pixels)
    write_file(tmp_path / "to_label/mask_img_0.png", OTHER_SAMPLES[1].pixels)
    assert list_actual_instances(read_dataset(tmp_path)) == [[], *EXPECTED]


@pytest.mark.parametrize("writer", [write_coco, write_yolo, write_labelme, write_masks])
def test_images_may_be_elsewhere_and_in_another_letter_case(tmp_path, writer):
    writer(tmp_path / "set", SAMPLES, images="../photos/{}.png")
    for path in list((tmp_path / "photos").iterdir()):
        path.rename(path.with_name(path.name.upper()))
    dataset = read_dataset(tmp_path / "set", image_directory=tmp_path / "photos")
    assert list_actual_instances(dataset) == (EXPECTED_MASKS if writer is write_masks else EXPECTED)
    with pytest.raises(UserError):
        read_dataset(tmp_path / "set")


def test_mask_directory_of_any_name_is_read_with_an_image_directory(tmp_path):
    write_masks(tmp_path, SAMPLES, "y/{}.png", "x/{}.png")
    for path in (tmp_path, tmp_path / "y"):
        dataset = read_dataset(path, image_directory=tmp_path / "x")
        assert list_actual_instances(dataset) == EXPECTED_MASKS


def test_label_file_does_not_take_another_batchs_image(tmp_path):
    write_yolo(tmp_path / "a", SAMPLES)
    write_yolo(tmp_path / "b", OTHER_SAMPLES)
    (tmp_path / "a/images/img_0.png").unlink()
    (tmp_path / "b/labels/img_0.txt").unlink()
    with pytest.raises(UserError, match=r"without an image: 1 \(a/labels/img_0.txt"):
        read_dataset(tmp_path)


def test_two_images_for_one_label_file_are_refused(tmp_path):
    write_yolo(tmp_path, SAMPLES)
    write_file(tmp_path / "images/img_0.jpg", OTHER_SAMPLES[0].pixels)
    with pytest.raises(UserError, match=r"img_0.txt may label"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("images", ["{}/image.png", "scans/{}/image.png"])
def test_pairing_work_is_linear_in_equally_named_files(tmp_path, monkeypatch, images):
    candidate_counts = []
    select_image = pairing.ImageIndex._select_image

    def count_candidates(index, candidates, *arguments):
        candidate_counts.append(len(candidates))
        return select_image(index, candidates, *arguments)

    monkeypatch.setattr(pairing.ImageIndex, "_select_image", count_candidates)
    samples = generate_samples(0, 80)
    write_masks(tmp_path, samples, "{}/image_mask.png", images)
    assert list_actual_instances(read_dataset(tmp_path)) == list_expected_instances(samples, False)
    assert sum(candidate_counts) < 10 * len(samples)


def test_split_names_match_whole_components():
    names = ["Train", "val2017", "valid_images", "stage1_test", "obj_Validation_data"]
    assert list(map(parse_split_name, names)) == ["train", "val", "val", "test", "val"]
    assert not any(map(parse_split_name, ["test_tubes", "val_gardena", "contest", "trainval"]))


def test_class_names_are_normalized(tmp_path):
    write_coco(tmp_path / "a", SAMPLES)
    content = read_json(tmp_path / "a/labels.json")
    for category, name in zip(content["categories"], ["café", "cafe\u0301", "café "]):
        category["name"] = name
    write_file(tmp_path / "a/labels.json", content)
    write_yolo(tmp_path / "b", OTHER_SAMPLES)
    write_file(tmp_path / "b/classes.txt", unicodedata.normalize("NFD", " café\n" * 3))
    assert count_classes(read_dataset(tmp_path)).keys() == {"café"}


@pytest.mark.parametrize(
    ("masks", "images"),
    [
        ("binarymasks/{}.png", "pictures/{}.png"),
        ("labelimages/{}.png", "images/{}.png"),
        ("labelled/{}.png", "raw/{}.png"),
        ("trainannot/{}.png", "train/{}.png"),
        ("seg_masks/{}.png", "seg_images/{}.png"),
        ("masks/{}Mask.png", "images/{}.png"),
        ("{}/mask.png", "{}/image.png"),
    ],
)
def test_compound_names_have_mask_words(tmp_path, masks, images):
    write_masks(tmp_path, SAMPLES, masks, images)
    write_file(tmp_path / "unlabelled/flat.png", np.zeros((8, 8), np.uint8))
    assert list_actual_instances(read_dataset(tmp_path)) == EXPECTED_MASKS


def test_compound_names_have_splits(tmp_path):
    write_masks(tmp_path, SAMPLES, "trainmasks/{}.png", "trainimages/{}.png")
    write_masks(tmp_path, OTHER_SAMPLES[:2], "masksval/{}.png", "imagesval/{}.png")
    assert count_split_images(read_dataset(tmp_path)) == {"train": 6, "val": 2}


@pytest.mark.parametrize("name", ["labels/img_0.npy", "labels/img_0.csv", "images/img_0_mask.mat"])
def test_labels_with_an_unknown_suffix_do_not_make_a_background(tmp_path, name):
    write_yolo(tmp_path, SAMPLES)
    (tmp_path / "labels/img_0.txt").unlink()
    write_file(tmp_path / "images/img_0.npy", "Ultralytics's cache of the image")
    assert count_problems(read_dataset(tmp_path))["assumed_background"] == 1
    write_file(tmp_path / name, "labels")
    with pytest.raises(UserError, match=f"{name}: it is named after an image without labels"):
        read_dataset(tmp_path)


@pytest.mark.parametrize("text", ["nc: 80\nbackbone: []", "kind: Job\n---\nkind: Service"])
def test_other_yaml_files_are_no_label_sets(tmp_path, text):
    write_yolo(tmp_path, SAMPLES, class_file="data.yaml")
    write_file(tmp_path / "other.yaml", text)
    assert list_actual_instances(read_dataset(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "separator", "expected"),
    [("utf-16", ".", "not UTF-8"), ("utf-8", ",", "line 1: could not convert")],
)
def test_a_windows_yolo_file_is_refused_with_its_cause(tmp_path, encoding, separator, expected):
    write_yolo(tmp_path, SAMPLES)
    path = tmp_path / "labels/img_0.txt"
    path.write_text(path.read_text().replace(".", separator), encoding)
    with pytest.raises(UserError, match=expected):
        read_dataset(tmp_path)


def test_coco_images_may_be_both_beside_the_file_and_in_images(tmp_path):
    write_coco(tmp_path, SAMPLES, images="images/{}.png")
    (tmp_path / "images/img_0.png").rename(tmp_path / "img_0.png")
    assert list_actual_instances(read_dataset(tmp_path)) == EXPECTED


def test_a_null_category_name_is_refused(tmp_path):
    write_coco(tmp_path, SAMPLES)
    document = read_json(tmp_path / "labels.json")
    document["categories"][0]["name"] = None
    write_file(tmp_path / "labels.json", document)
    with pytest.raises(UserError, match="category number 1: its name is null"):
        read_dataset(tmp_path)


def test_roboflow_class_masks_are_named_by_their_csv_file(tmp_path):
    write_masks(tmp_path, SAMPLES, "train/{}_mask.png", "train/{}.png")
    for sample in SAMPLES:
        mask = sum((item.class_index + 1) * item.mask for item in sample.instances)
        write_file(tmp_path / f"train/{sample.name}_mask.png", np.uint8(mask))
    names = {i.class_index + 1: i.class_name for sample in SAMPLES for i in sample.instances}
    rows = ["Pixel Value, Class", "0, background", *(f"{k}, {name}" for k, name in names.items())]
    write_file(tmp_path / "train/_classes.csv", "\n".join(rows))
    assert list_actual_instances(read_dataset(tmp_path, shapes="connected")) == EXPECTED


def test_coco_saved_as_txt_is_read(tmp_path):
    write_coco(tmp_path, SAMPLES)
    path = (tmp_path / "labels.json").rename(tmp_path / "labels.json.txt")
    write_file(tmp_path / "notes.txt", "[draft] not JSON")
    assert list_actual_instances(read_dataset(tmp_path)) == EXPECTED
    assert list_actual_instances(read_dataset(path)) == EXPECTED
