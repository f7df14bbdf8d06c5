"""Builds and reads the ONNX metadata that lets an exported file predict without its run."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import onnx
import safetensors.torch
from detectron2.config import CfgNode
from google.protobuf.message import DecodeError

from ..config import apply_overrides, read_config
from ..config.auto_values import (
    DETECTIONS_PER_IMAGE,
    NORMALIZATION,
    SCORE_THRESH_TEST,
    TEST_SIZES,
    TRAIN_SIZES,
    TRAINED_SCALE,
    get_config_value,
    set_config_value,
    set_fallback_values,
)
from ..config.defaults import FORMAT_VERSION, build_model_defaults
from ..config.finetuning import RESNET_CONFIG_NAME
from ..config.node import flatten_settings
from ..errors import UserError
from ..modeling.state_dict_migration import migrate_state_dict
from .migrations import VERSION_1_EXPORT_SETTINGS, migrate_export_settings
from .serialization import Checkpoint

# The config keys that inference reads outside the network. None of them holds a local path.
_STORED_KEYS = (
    DETECTIONS_PER_IMAGE,
    "MODEL.PIXEL_STD",
    *TEST_SIZES,
    *TRAIN_SIZES,
    *TRAINED_SCALE,
    *(f"INPUT.{key}" for key in ("FORMAT", "CROP_ZOOM", "PIXEL_RANGE", "TRAINED_RANGE")),
    NORMALIZATION,
    *(key for key, _ in flatten_settings(build_model_defaults(), "MODEL.MP_POLARMASK.")),
)
_OVERRIDABLE_KEYS: tuple[str, ...] = (
    *TEST_SIZES,
    "INPUT.PIXEL_RANGE",
    NORMALIZATION,
    "MODEL.DEVICE",
    SCORE_THRESH_TEST,
)


class OnnxMetadata(TypedDict):
    """The entries that restore a model's config and decoder. Each is stored as a JSON string.

    The exporter adds "class_names", "category_ids" and "pixel_range".
    """

    format_version: int
    settings: dict[str, Any]  # values by dotted config key
    strides: list[int]  # the input size divisibility, then the stride of each pyramid level
    outliner: str  # the weights of the instance decoder, as base64-encoded safetensors


def build_onnx_metadata(cfg: CfgNode, model: Any) -> OnnxMetadata:
    """Return the metadata for the `MPPolarMask` `model`.

    The graph also contains the instance decoder's weights, but graph optimization alters them.
    """
    state_dict = model.instance_decoder.layers.state_dict()
    weights = {key: tensor.contiguous() for key, tensor in state_dict.items()}
    return {
        "format_version": FORMAT_VERSION,
        "settings": {key: get_config_value(cfg, key) for key in _STORED_KEYS},
        "strides": [model.size_multiple, *model.head.strides],
        "outliner": base64.b64encode(safetensors.torch.save(weights)).decode(),
    }


def read_onnx_model(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise UserError(f"{path} is damaged, or is not an ONNX file.") from error


def read_onnx_metadata(
    onnx_model: onnx.ModelProto, path: Path, overrides: Sequence[Any] = ()
) -> tuple[CfgNode, Checkpoint]:
    """Return the config and checkpoint that the metadata of `onnx_model` describes.

    The checkpoint has `onnx_model` as "graph", and "format_version". From version 2 on, it also has
    "strides", and the instance decoder's weights as "model". `overrides` is `KEY, VALUE, ...`.
    """
    metadata = {entry.key: entry.value for entry in onnx_model.metadata_props}
    if "class_names" not in metadata:
        raise UserError(f"{path} has no MP-PolarMask metadata. Export its run again.")
    cfg = read_config(RESNET_CONFIG_NAME)
    set_fallback_values(cfg)
    try:
        checkpoint = _load_metadata(metadata, cfg, path)
    except UserError:  # a subclass of ValueError
        raise
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} has damaged metadata. Export its run again.") from error
    checkpoint["graph"] = onnx_model
    overridable_keys = _OVERRIDABLE_KEYS
    if checkpoint["format_version"] == 1:
        overridable_keys = tuple(key for key in _OVERRIDABLE_KEYS if key not in TEST_SIZES)
    if fixed_keys := [key for key in overrides[::2] if key not in overridable_keys]:
        raise UserError(f"{fixed_keys[0]} is fixed in an exported file. Give it to `export`.")
    cfg.MODEL.WEIGHTS = str(path)
    cfg.MODEL.DEVICE = "cpu"
    apply_overrides(cfg, overrides)
    set_fallback_values(cfg)
    return cfg, checkpoint


def _load_metadata(metadata: dict[str, str], cfg: CfgNode, path: Path) -> Checkpoint:
    """Assign the file's settings and classes to `cfg`, and return its other entries."""
    version = int(metadata.get("format_version", 1))
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this MP-PolarMask reads up to "
            f"{FORMAT_VERSION}. Upgrade MP-PolarMask to open it."
        )
    is_version_1 = version == 1
    stored_settings = (
        VERSION_1_EXPORT_SETTINGS if is_version_1 else json.loads(metadata["settings"])
    )
    settings = migrate_export_settings(stored_settings, version)
    for key in _STORED_KEYS:
        value = settings[key]
        set_config_value(
            cfg, key, tuple(value) if isinstance(get_config_value(cfg, key), tuple) else value
        )
    model_cfg = cfg.MODEL.MP_POLARMASK
    model_cfg.CLASS_NAMES = json.loads(metadata["class_names"])
    model_cfg.CATEGORY_IDS = json.loads(metadata["category_ids"])
    model_cfg.NUM_CLASSES = len(model_cfg.CLASS_NAMES)
    if is_version_1:
        return {"format_version": version, "model": {}}
    return {
        "format_version": version,
        "model": migrate_state_dict(
            safetensors.torch.load(base64.b64decode(json.loads(metadata["outliner"])))
        ),
        "strides": json.loads(metadata["strides"]),
    }


def set_static_input_size(onnx_model: onnx.ModelProto, width: int, height: int) -> None:
    """Make the input shape static, in place. Runtimes infer all other shapes from it."""
    height_dimension, width_dimension, _ = onnx_model.graph.input[0].type.tensor_type.shape.dim
    height_dimension.dim_value = height
    width_dimension.dim_value = width
