"""The interface through which `Predictor` runs a model in PyTorch or from an ONNX file."""

from typing import Protocol

import torch
from detectron2.structures import Instances
from torch import Tensor

from ..modeling.candidate_selection import TopKLimits
from ..modeling.postprocessing import ImageSize, ModelInput

ModelOutput = dict[str, Instances]  # Detectron2's output for one image: {"instances": ...}


class InferenceBackend(Protocol):
    """Runs a model on inputs in Detectron2's format. Threads may share one backend on a CPU.

    An input has `image`, a `(3, H, W)` tensor at the test size and in the channel order of
    INPUT.FORMAT. It also has the output's `height` and `width`, or a tile's `placement`.

    Attributes:
        device: the device of the results.
        precision: the dtype of the network's layers: "float32", "float16" or "bfloat16".
    """

    device: torch.device
    precision: str

    def predict(
        self, batch: list[ModelInput], limits: TopKLimits, mask_format: str
    ) -> list[ModelOutput]:
        """Return the detections of each input, with masks in one of `MASK_FORMATS`."""
        ...

    def compute_embedding_map(self, model_input: ModelInput) -> Tensor:
        """Return the embedding mask head's dense output Φ, of shape `(1, D + 1, h, w)`."""
        ...

    def get_padded_size(self, model_input: ModelInput) -> ImageSize:
        """Return a height and width that are equal for the inputs that may share a batch."""
        ...
