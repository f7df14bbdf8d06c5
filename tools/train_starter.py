#!/usr/bin/env python
"""Trains the bundled model, and packs it without the frozen ViT weights, which are on the hub."""

import argparse
import json
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from mp_polarmask import add_mp_polarmask_config, get_config
from mp_polarmask.checkpoint.model_loading import BUNDLED_MODEL_DIRECTORY, load_model_artifact
from mp_polarmask.checkpoint.serialization import write_packed_checkpoint
from mp_polarmask.config.auto_values import (
    DETECTIONS_PER_IMAGE,
    SCORE_THRESH_TEST,
    TEST_SIZES,
    get_config_value,
)
from mp_polarmask.config.node import flatten_settings, to_yaml_value
from mp_polarmask.data.datasets.inventory import list_images
from mp_polarmask.engine.training import train
from mp_polarmask.logger import log_to_console

SETTINGS = {
    "INPUT.MAX_SIZE_TRAIN": 384,
    "INPUT.COPY_PASTE": 0.7,
    "INPUT.RANDOM_FLIP": "horizontal",
    "MODEL.VIT.TRAINED_BLOCKS": 1,  # More would exceed the package's size limit.
    "SOLVER.MAX_ITER": 700,
    "TEST.EVAL_PERIOD": 0,
    "SEED": 1,
}
_BACKGROUND_IMAGE_COUNT = 100
_INFERENCE_KEY_PREFIXES = (
    "MODEL.",
    "INPUT.FORMAT",
    "INPUT.TRAINED_",
    *TEST_SIZES,
    DETECTIONS_PER_IMAGE,
)
_OMITTED_KEYS = ("MODEL.WEIGHTS", "MODEL.DEVICE", "MODEL.BACKBONE.PRETRAINED", SCORE_THRESH_TEST)


def train_starter(
    dataset_directory: Path, background_directory: Path, output_directory: Path
) -> None:
    """Train or resume the run `output_directory / "dino"`, with backgrounds as negative images."""
    image_paths = list_images(background_directory)
    image_paths = image_paths[:: max(len(image_paths) // _BACKGROUND_IMAGE_COUNT, 1)]
    images = [{"id": index, "file_name": path.name} for index, path in enumerate(image_paths)]
    output_directory.mkdir(parents=True, exist_ok=True)
    background_json = output_directory / "backgrounds.json"
    background_json.write_text(json.dumps({"images": images, "annotations": []}))
    settings = SETTINGS | {
        "DATASETS.TRAIN_JSON": dataset_directory / "train.json",
        "DATASETS.MORE_TRAIN": [[str(background_json), str(background_directory)]],
        "DATASETS.VAL_JSON": dataset_directory / "val.json",
        "OUTPUT_DIR": output_directory / "dino",
    }
    train(get_config("finetune_dino", list(chain.from_iterable(settings.items()))), resume=True)


def pack_model(run_directory: Path, destination: Path = BUNDLED_MODEL_DIRECTORY) -> None:
    """Write the run's float16 weights, without the frozen ViT's, and its inference config."""
    artifact = load_model_artifact(run_directory)
    parameters = artifact.build_model().named_parameters()
    frozen_keys = {key for key, parameter in parameters if not parameter.requires_grad}
    weights = {
        key: tensor
        for key, tensor in artifact.checkpoint["model"].items()
        if not (".vit." in key and key in frozen_keys)
    }
    destination.mkdir(parents=True, exist_ok=True)
    write_packed_checkpoint(
        destination / "model_final.safetensors",
        {
            "model": weights,
            "class_names": artifact.class_names,
            "frozen_vit": artifact.cfg.MODEL.VIT.NAME,
        },
    )
    settings = _collect_inference_settings(artifact.cfg)
    text = yaml.safe_dump(settings, default_flow_style=None, width=100)
    (destination / "config.yaml").write_text(f"# Written by tools/train_starter.py.\n{text}")


def _collect_inference_settings(cfg: CfgNode) -> dict[str, Any]:
    """Return the non-default values that inference reads, as nested dicts."""
    defaults = get_cfg()
    add_mp_polarmask_config(defaults)
    settings: dict[str, Any] = {}
    for key, value in flatten_settings(cfg):
        is_used = key.startswith(_INFERENCE_KEY_PREFIXES) and not key.startswith("MODEL.ROI_")
        if is_used and key not in _OMITTED_KEYS and value != get_config_value(defaults, key):
            *sections, leaf = key.split(".")
            node = reduce(lambda node, name: node.setdefault(name, {}), sections, settings)
            node[leaf] = to_yaml_value(value)
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "people", type=Path, help="a directory with train.json, val.json and images"
    )
    parser.add_argument("backgrounds", type=Path, help="a directory of images without people")
    parser.add_argument("--output", type=Path, default=Path("output/starter"))
    arguments = parser.parse_args()
    log_to_console()
    train_starter(arguments.people, arguments.backgrounds, arguments.output)
    pack_model(arguments.output / "dino")


if __name__ == "__main__":
    main()
