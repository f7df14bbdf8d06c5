"""Validates the arguments that several functions share, and converts them to config overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Integral
from typing import Any, TypedDict

import torch

from ..checkpoint.model_loading import ModelArtifact, load_model_artifact
from ..config.auto_values import SCORE_THRESH_TEST, TEST_SIZES
from ..data.datasets.options import DATA_FIELDS, FLAG_FIELDS, ReaderOptions
from ..errors import UserError

type PathLike = str | os.PathLike[str]
type Paths = PathLike | Sequence[PathLike]
type Overrides = Mapping[str, Any] | Sequence[Any]  # {KEY: VALUE}, or [KEY, VALUE, ...]

_MIN_IMAGE_SIZE = 32  # pixels


class ReaderArguments(TypedDict, total=False):
    """How to read ambiguous labels. Each is the flag of the same name.

    Attributes:
        shapes: "as-drawn" makes each value of a mask image, or each box, an object. With
            "connected", a mask's values are classes, and each connected region is an object.
        unpaired: whether images without a label file are "background", or are left out ("skip").
        mask_values: comma-separated items: plain, soft, class-instance, background=N, ignore=N.
        class_attribute: the VIA attribute that holds the class, or "none".
        boxes: whether SAM makes a mask for an object with only a box ("segment"), or it is an
            ignore region ("ignore").
    """

    shapes: str
    unpaired: str
    mask_values: str
    class_attribute: str
    boxes: str


def list_paths(paths: Paths | None) -> list[str]:
    """Convert None, one path or several to a list."""
    if isinstance(paths, (str, os.PathLike)):
        return [os.fspath(paths)]
    return [] if paths is None else [os.fspath(path) for path in paths]


def get_reader_fields(arguments: ReaderArguments, with_defaults: bool = False) -> dict[str, Any]:
    """Return the `ReaderOptions` fields that `arguments` set, and optionally all the defaults."""
    if unknown_names := sorted(arguments.keys() - set(FLAG_FIELDS)):
        raise TypeError(f"Unexpected keyword arguments: {', '.join(unknown_names)}")
    defaults = {name: getattr(ReaderOptions, name) for name in DATA_FIELDS if with_defaults}
    return defaults | {name: value for name, value in arguments.items() if value}


class OverrideBuilder:
    """Merges a user's KEY VALUE overrides with the keys that other arguments stand for."""

    def __init__(self, overrides: Overrides) -> None:
        if not isinstance(overrides, Mapping):
            if isinstance(overrides, str) or len(overrides) % 2:
                text = overrides if isinstance(overrides, str) else " ".join(map(str, overrides))
                raise UserError(f"Overrides come in KEY VALUE pairs: {text}")
            overrides = dict(zip(overrides[::2], overrides[1::2]))
        self.values = dict(overrides)
        self.defaults: dict[str, Any] = {}  # These yield to `values` without an error.

    def set_value(self, flag: str, key: str, value: Any) -> None:
        """Set `key` unless `value` is None. Raise `UserError` if an override disagrees."""
        if value is not None and str(self.values.setdefault(key, value)) != str(value):
            raise UserError(f"{flag} conflicts with {key} {self.values[key]}. Give only one.")

    def set_integer(self, flag: str, key: str, value: int | None, min_value: int = 1) -> None:
        if value is None:
            return
        if not isinstance(value, Integral) or value < min_value:
            raise UserError(f"{flag} takes an integer of at least {min_value}, not {value!r}.")
        self.set_value(flag, key, int(value))

    def set_image_size(self, keys: Sequence[str], image_size: int | None) -> None:
        for key in keys:
            self.set_integer("--image-size", key, image_size, _MIN_IMAGE_SIZE)

    def set_device(self, device: str | torch.device | None) -> None:
        if device is None:
            return
        gpu_count = torch.cuda.device_count()
        match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
        if not match or (match[0] != "cpu" and int(match[1] or 0) >= gpu_count):
            names = ["cpu", "cuda"] if gpu_count else ["cpu"]
            names += [f"cuda:{index}" for index in range(gpu_count)]
            raise UserError(f"--device {device} is not available. Available: {', '.join(names)}.")
        self.set_value("--device", "MODEL.DEVICE", match[0])

    def set_reader_options(self, arguments: ReaderArguments, resets_others: bool = False) -> None:
        for name, value in get_reader_fields({}, resets_others).items():
            self.defaults[f"DATASETS.{name.upper()}"] = value
        for name, value in get_reader_fields(arguments).items():
            self.set_value(f"--{name.replace('_', '-')}", f"DATASETS.{name.upper()}", value)

    def build_list(self) -> list[Any]:
        """Return `[KEY, VALUE, ...]`."""
        return list(chain.from_iterable((self.defaults | self.values).items()))


def load_model(
    model: PathLike | None,
    threshold: float | None,
    image_size: int | None,
    device: str | torch.device | None,
    overrides: Overrides,
) -> ModelArtifact:
    """Load a model with the arguments of `predict_files`."""
    builder = OverrideBuilder(overrides)
    builder.set_value("--threshold", SCORE_THRESH_TEST, threshold)
    builder.set_image_size(TEST_SIZES, image_size)
    builder.set_device(device)
    source = None if model is None else os.fspath(model)
    artifact = load_model_artifact(source, threshold, builder.build_list())
    if image_size is not None and artifact.cfg.INPUT.CROP_ZOOM > 0:
        raise UserError(
            "--image-size does not apply to a model that was trained on crops, which scales every "
            f"image by {artifact.cfg.INPUT.CROP_ZOOM}. To predict at another scale, use --tile."
        )
    return artifact
