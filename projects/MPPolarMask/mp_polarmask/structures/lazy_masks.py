"""Predicted masks that are decoded from RLE on access."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..ops import PackedEdges, trace_rle
from .rle import RleList

_MAX_DENSE_BYTES = 8 << 30


@dataclass
class LazyMasks:
    """A substitute for a bool `(N, H, W)` tensor that is too large to allocate.

    `masks[i]` decodes one mask, and `masks[i, top:bottom, left:right]` only that region. A slice,
    index array or bool array selects masks without decoding them.
    """

    rles: RleList
    image_size: tuple[int, int]  # height, width
    device: torch.device
    dtype = torch.bool
    ndim = 3

    @classmethod
    def cat(cls, masks_list: Sequence["LazyMasks"]) -> "LazyMasks":
        return replace(masks_list[0], rles=RleList.cat([masks.rles for masks in masks_list]))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), *self.image_size])

    def __len__(self) -> int:
        return len(self.rles)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, item: Any) -> Any:
        index, *pixel_indices = item if isinstance(item, tuple) else (item,)
        if isinstance(index, slice) or np.ndim(index.cpu() if torch.is_tensor(index) else index):
            subset = replace(self, rles=self.rles[index])
            return subset.to_dense()[:, *pixel_indices] if pixel_indices else subset
        mask = replace(self, rles=RleList([self.rles[int(index)]]))
        match pixel_indices:
            case [slice(step=None) as rows, slice(step=None) as columns]:
                height, width = self.image_size
                return mask._decode_region(range(height)[rows], range(width)[columns])[0]
        return mask.to_dense()[0, *pixel_indices]

    def to(self, device: torch.device | str) -> "LazyMasks":
        return replace(self, device=torch.device(device))

    def cpu(self) -> "LazyMasks":
        return self.to("cpu")

    def to_dense(self) -> Tensor:
        """Decode all masks into a bool `(N, H, W)` tensor.

        Raises:
            UserError: if it would exceed 8 GiB.
        """
        if self.shape.numel() > _MAX_DENSE_BYTES:
            raise UserError(
                f"A tensor of these {len(self)} masks would need {self.shape.numel() >> 30} GiB. "
                'Index them one by one, or predict with masks="rle".'
            )
        height, width = self.image_size
        return self._decode_region(range(height), range(width))

    def numpy(self) -> np.ndarray:
        return self.cpu().to_dense().numpy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def _decode_region(self, rows: range, columns: range) -> Tensor:
        edges = [trace_rle(rle["counts"], *rle["size"]) for rle in self.rles]
        offsets = torch.tensor([0, *map(len, edges)]).cumsum(0)
        packed_edges = PackedEdges(torch.cat([torch.zeros(0, 4), *edges]), offsets).to(self.device)
        box = [columns.start, rows.start, columns.stop, rows.stop]
        boxes = packed_edges.edges.new_tensor(box).expand(len(self), 4)
        instance_indices = torch.arange(len(self), device=self.device)
        return packed_edges.rasterize_rois(instance_indices, boxes, len(rows), len(columns))
