"""Writes checkpoint files atomically, and reads them without executing code from the file."""

import io
import json
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
import safetensors.torch
import torch
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from torch import nn

from ..atomic_write import write_bytes_atomically
from ..config import FORMAT_VERSION
from ..config.auto_values import (
    CROP_ZOOM,
    NORMALIZATION,
    SCORE_THRESH_PREDICT,
    TEST_SIZES,
    TOKEN_STRIDE,
    TRAINED_RANGE,
    TRAINED_SCALE,
    get_config_value,
)
from ..data.perceptual_hash import HASH_BYTES
from ..data.split import SplitAssignment
from ..errors import UserError
from ..modeling.state_dict_migration import migrate_state_dict
from ..structures.state_dict import describe_mismatch

if TYPE_CHECKING:
    import onnx

_METADATA_KEY = "mp_polarmask"  # of a .safetensors file


class SerializedSplit(TypedDict):
    """A split assignment as tensors, which a weights-only load accepts."""

    train: torch.Tensor  # (N,) int64 image keys
    val: torch.Tensor  # (M,) int64 image keys
    train_hashes: NotRequired[torch.Tensor]  # (K, HASH_BYTES) uint8; absent in older checkpoints


class Checkpoint(TypedDict, total=False):
    """The content of a weights file. Every loaded checkpoint has "model"."""

    model: dict[str, torch.Tensor]

    # In the checkpoints that training writes:
    format_version: int
    class_names: list[str]
    category_ids: list[int]
    settings: dict[str, Any]  # values by dotted config key
    history: SerializedSplit

    # Only in model_last.pth:
    optimizer: dict[str, Any]
    iteration: int  # the last completed step, counted from 0
    is_finished: bool  # whether the final weights have been validated

    # In a packed model: the hub name of the ViT whose frozen weights are left out.
    frozen_vit: str

    # In Detectron2's model zoo files:
    __author__: str
    matching_heuristics: bool

    # Only for an ONNX file, whose "model" is the weights of the instance decoder:
    graph: "onnx.ModelProto"
    strides: list[int]  # the input size divisibility, then the stride of each pyramid level


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles only NumPy arrays and dictionaries, the content of Detectron2's .pkl files."""

    _ALLOWED_GLOBALS = frozenset(
        {
            "_codecs.encode",
            "collections.OrderedDict",
            "numpy.dtype",
            "numpy.ndarray",
            "numpy.core.multiarray._reconstruct",
            "numpy.core.multiarray.scalar",
            "numpy.core.numeric._frombuffer",
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        if f"{module.replace('._core', '.core')}.{name}" not in self._ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"loading it would execute {module}.{name}")
        return super().find_class(module, name)


def read_checkpoint(name: str | Path) -> Checkpoint:
    """Read a .pth, .pkl or .safetensors file from the path or URL `name`, onto the CPU."""
    path = Path(PathManager.get_local_path(str(name)) if "://" in str(name) else name)
    if not path.is_file():
        raise UserError(f"The weights file {name} does not exist.")
    try:
        if path.suffix == ".safetensors":
            content: Any = _read_safetensors(path)
        elif path.suffix == ".pkl":
            content = _ArrayUnpickler(io.BytesIO(path.read_bytes()), encoding="latin1").load()
            if "model" not in content:
                blobs = content.get("blobs", content)
                weights = {
                    key: blob for key, blob in blobs.items() if not key.endswith("_momentum")
                }
                content = {"model": weights, "__author__": "Caffe2", "matching_heuristics": True}
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        checkpoint: Checkpoint = (
            content if "model" in content else {"model": content.get("state_dict", content)}
        )
        checkpoint["model"] = {
            key: torch.as_tensor(value) for key, value in checkpoint["model"].items()
        }
        checkpoint["model"] = migrate_state_dict(checkpoint["model"])
    except Exception as error:  # Damaged bytes can make an unpickler raise anything.
        reason = str(error)
        if isinstance(error, pickle.UnpicklingError) and path.suffix != ".pkl":
            # PyTorch's message advises an unsafe load.
            reason = "it contains data other than tensors and basic Python types"
        raise UserError(f"{name} is damaged, or is no plain checkpoint: {reason}") from error
    if checkpoint.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{name} was written by a newer MP-PolarMask. Upgrade to open it.")
    return checkpoint


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safetensors.safe_open(path, "pt") as file:
        fields = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
    return fields | {"model": safetensors.torch.load_file(path)}


def write_packed_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a .safetensors file with float16 weights, and the other fields as JSON metadata."""
    weights = {key: tensor.half().contiguous() for key, tensor in checkpoint["model"].items()}
    fields = {key: value for key, value in checkpoint.items() if key != "model"}
    content = safetensors.torch.save(weights, {_METADATA_KEY: json.dumps(fields)})
    write_bytes_atomically(path, content)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically, in the current format. Reject non-finite weights."""
    if not all(tensor.isfinite().all() for tensor in checkpoint["model"].values()):
        raise UserError(
            f"The weights are not finite, so {path} was not written. Lower SOLVER.BASE_LR."
        )
    # Serialize in memory, because torch.save replaces the OSError of a full disk by another error.
    content = io.BytesIO()
    torch.save(checkpoint | {"format_version": FORMAT_VERSION}, content)
    write_bytes_atomically(path, content.getbuffer())


def build_checkpoint_metadata(
    cfg: CfgNode, split_assignment: SplitAssignment, threshold: float | None
) -> Checkpoint:
    """Return the classes, inference settings and split that are stored with a step's weights.

    `threshold` is the score threshold that their validation selected, or None if there was none.
    """
    model_cfg = cfg.MODEL.MP_POLARMASK
    keys = (*TEST_SIZES, *TRAINED_SCALE, CROP_ZOOM, TOKEN_STRIDE, NORMALIZATION, TRAINED_RANGE)
    settings = {key: get_config_value(cfg, key) for key in keys}
    if threshold is not None:
        settings[SCORE_THRESH_PREDICT] = threshold
    return {
        "class_names": list(model_cfg.CLASS_NAMES),
        "category_ids": list(model_cfg.CATEGORY_IDS),
        "settings": settings,
        "history": serialize_split(split_assignment),
    }


def serialize_split(split_assignment: SplitAssignment) -> SerializedSplit:
    hashes = np.frombuffer(b"".join(sorted(split_assignment.train_hashes)), np.uint8)
    return {
        "train": torch.tensor(sorted(split_assignment.train), dtype=torch.long),
        "val": torch.tensor(sorted(split_assignment.val), dtype=torch.long),
        "train_hashes": torch.tensor(hashes.reshape(-1, HASH_BYTES)),
    }


def deserialize_split(serialized: SerializedSplit) -> SplitAssignment:
    hashes = serialized["train_hashes"].numpy() if "train_hashes" in serialized else ()
    return SplitAssignment(
        set(serialized["train"].tolist()),
        set(serialized["val"].tolist()),
        train_hashes={row.tobytes() for row in hashes},
    )


def load_weights_strictly(model: nn.Module, checkpoint: Checkpoint, name: str | Path) -> None:
    """Load the weights into `model`. A key or shape mismatch is a `UserError` that cites `name`."""
    if error_message := describe_mismatch(checkpoint["model"], model.state_dict(), str(name)):
        raise UserError(error_message)
    model.load_state_dict(checkpoint["model"])
