"""A training batch that a loader worker has collated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from .ground_truth import GroundTruth


@dataclass
class TrainingBatch:
    """The images and labels of a batch, in a fixed number of tensors.

    A list of mapper outputs has about ten tensors per image, which the training process would have
    to receive, pack and pin one by one.
    """

    images: Tensor  # (B, H, W, 3), padded with zeros
    image_sizes: list[tuple[int, int]]  # height and width before padding
    targets: GroundTruth

    @classmethod
    def from_inputs(cls, batched_inputs: Sequence[dict[str, Any]]) -> Self:
        """Collate the outputs of a `PolarDatasetMapper`."""
        images = [inputs["image"].permute(1, 2, 0) for inputs in batched_inputs]
        image_sizes = [(image.shape[0], image.shape[1]) for image in images]
        max_height, max_width = map(max, zip(*image_sizes))
        padded = torch.zeros(len(images), max_height, max_width, 3, dtype=images[0].dtype)
        for destination, image in zip(padded, images):
            destination[: image.shape[0], : image.shape[1]] = image
        return cls(padded, image_sizes, GroundTruth.from_inputs(batched_inputs))

    def pin_memory(self) -> Self:
        """Pin the images. `DataLoader` calls this in its pinning thread."""
        return replace(self, images=self.images.pin_memory())
