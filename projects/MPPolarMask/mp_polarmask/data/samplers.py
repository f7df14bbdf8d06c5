"""Orders the training images so that a batch needs little padding."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch.utils.data import Sampler

_BATCHES_PER_CHUNK = 8
_MIN_CHUNKS_PER_EPOCH = 4  # With fewer, the same images would be batched together in every epoch.
_SIZE_DIVISIBILITY = 32


@dataclass
class ShapeSortedSampler(Sampler[int]):
    """Sorts consecutive chunks of `sampler`'s indices by the padded size of the shortest edge.

    The sort is stable.
    """

    sampler: Iterable[int]
    image_sizes: np.ndarray  # (N, 2)
    batch_size: int
    max_size: int  # the longest edge after resizing

    def __iter__(self) -> Iterator[int]:
        max_chunk_size = len(self.image_sizes) // _MIN_CHUNKS_PER_EPOCH
        chunk_size = max(min(_BATCHES_PER_CHUNK * self.batch_size, max_chunk_size), 1)
        indices = iter(self.sampler)
        is_descending = False
        while chunk := list(islice(indices, chunk_size)):
            # Alternating the direction gives similar shapes to a batch that spans two chunks.
            yield from sorted(chunk, key=self._compute_size_bucket, reverse=is_descending)
            is_descending = not is_descending

    def _compute_size_bucket(self, index: int) -> int:
        shortest_edge, longest_edge = sorted(self.image_sizes[int(index)].tolist())
        return math.ceil(self.max_size * shortest_edge / max(longest_edge, 1) / _SIZE_DIVISIBILITY)
