import os
from itertools import chain

import numpy as np
import pycocotools.mask as mask_utils
import pytest
import torch
from helpers import TINY_CONFIG, TINY_MASK_HEAD_CONFIG, read_json, run_cli, save_json
from make_shapes import write_split
from PIL import Image

from mp_polarmask.cli import main


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # The xdist workers share the CPU cores.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Run the slowest file first, so that the other xdist workers do not wait for it."""
    items.sort(key=lambda item: item.path.name != "test_export.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def four_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """A directory with train.json, val.json, their images of concave shapes, and tiny.yaml."""
    directory = tmp_path_factory.mktemp("shapes")
    write_split(directory, "train", "concave", count=60, size=96, seed=0)
    write_split(directory, "val", "concave", count=6, size=96, seed=1)
    (directory / "tiny.yaml").write_text(TINY_CONFIG)
    return directory


@pytest.fixture(scope="session")
def train_argv(shapes_directory):
    """The CLI arguments that train the tiny model on the shapes dataset."""
    options = {
        "--config-file": shapes_directory / "tiny.yaml",
        "--data": shapes_directory / "train.json",
        "--train-images": shapes_directory / "images",
        "--val-data": shapes_directory / "val.json",
    }
    return ["train", *map(str, chain.from_iterable(options.items()))]


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, train_argv):
    """The directory of a finished run that detects the shapes. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("runs") / "run"
    overrides = ["SOLVER.MAX_ITER", "250", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", str(directory)]
    assert main([*train_argv, *overrides]) == 0
    return directory


@pytest.fixture(scope="session")
def worms_directory(tmp_path_factory):
    """A directory with a worms dataset and `run`, a finished run with the embedding mask head."""
    directory = tmp_path_factory.mktemp("worms")
    write_split(directory, "train", "worms", count=30, size=96, seed=0)
    write_split(directory, "val", "worms", count=4, size=96, seed=1)
    (directory / "tiny.yaml").write_text(TINY_MASK_HEAD_CONFIG)
    data = ["--data", directory / "train.json", "--val-data", directory / "val.json"]
    overrides = ["SOLVER.MAX_ITER", 150, "MODEL.DEVICE", "cpu", "OUTPUT_DIR", directory / "run"]
    assert run_cli("train", "--config-file", directory / "tiny.yaml", *data, *overrides) == 0
    return directory


@pytest.fixture(scope="session")
def sample_image_path(shapes_directory):
    return shapes_directory / "images/val_0001.png"


@pytest.fixture
def run_predict(trained_run):
    """A function that runs `predict` with the trained model, and returns the exit status."""
    return lambda *arguments: run_cli("predict", "--model", trained_run, *arguments)


@pytest.fixture(scope="session")
def dense_image_directory(shapes_directory, tmp_path_factory):
    """A directory with crowd.png, a 12 x 12 mosaic of the training images with far more than 100
    objects, and its annotations in crowd.json."""
    directory = tmp_path_factory.mktemp("crowd")
    dataset = read_json(shapes_directory / "train.json")
    mosaic = Image.new("RGB", (12 * 96, 12 * 96))
    annotations = []
    for index in range(144):
        image_info = dataset["images"][index % 60]
        top, left = 96 * np.array(divmod(index, 12))
        mosaic.paste(Image.open(shapes_directory / "images" / image_info["file_name"]), (left, top))
        for source in dataset["annotations"]:
            if source["image_id"] == image_info["id"]:
                mask = np.zeros(mosaic.size, np.uint8, order="F")
                mask[top : top + 96, left : left + 96] = mask_utils.decode(source["segmentation"])
                rle = {"size": mosaic.size, "counts": mask_utils.encode(mask)["counts"].decode()}
                annotations.append(
                    {"image_id": 1, "category_id": source["category_id"], "segmentation": rle}
                )
    mosaic.save(directory / "crowd.png", compress_level=1)
    images = [{"id": 1, "file_name": "crowd.png"}]
    save_json(directory / "crowd.json", dataset | {"images": images, "annotations": annotations})
    return directory
