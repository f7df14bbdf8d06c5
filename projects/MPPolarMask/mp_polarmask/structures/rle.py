"""Masks in COCO's run-length encoding."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pycocotools.mask as mask_utils
import torch
from torch import Tensor


class RleList(tuple[dict[str, Any], ...]):
    """COCO RLE masks as a field of `Instances`, indexable like the first dimension of a tensor.

    It is a tuple because `Instances.cat` would turn a subclass of `list` into a plain list.
    """

    @classmethod
    def cat(cls, rle_lists: Sequence["RleList"]) -> "RleList":
        return cls(chain(*rle_lists))

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, int):
            return super().__getitem__(item)
        indices = torch.arange(len(self))[item.cpu() if isinstance(item, Tensor) else item]
        return RleList(self[index] for index in indices.reshape(-1).tolist())


def compress_rle(rle: Mapping[str, Any]) -> dict[str, Any]:
    """Return a JSON-serializable compressed RLE, given counts as a list, `bytes` or `str`."""
    height, width = map(int, rle["size"])
    counts = rle["counts"]
    if isinstance(counts, list):
        uncompressed_rle = {"size": [height, width], "counts": counts}
        counts = mask_utils.frPyObjects(uncompressed_rle, height, width)["counts"]
    if not isinstance(counts, (str, bytes)):
        raise ValueError(f"RLE counts must be a string or a list, got {type(counts).__name__}")
    return {
        "size": [height, width],
        "counts": counts if isinstance(counts, str) else counts.decode(),
    }


def convert_mask_to_rle(mask: np.ndarray) -> dict[str, Any]:
    """Encode a binary `(H, W)` mask as a JSON-serializable compressed RLE."""
    return compress_rle(mask_utils.encode(np.asfortranarray(mask, np.uint8)))
