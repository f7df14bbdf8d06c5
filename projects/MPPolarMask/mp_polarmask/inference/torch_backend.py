"""Runs a model in PyTorch, with fused batch norms and in half precision where that is faster."""

import copy
import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.model_loading import ModelArtifact
from ..config import clone_mutable_config, get_option
from ..errors import NonFiniteError, UserError
from ..modeling.candidate_selection import TopKLimits
from ..modeling.conv_bn_fusion import fuse_batch_norms
from ..modeling.instance_decoder import Features
from ..modeling.meta_arch import MPPolarMask
from ..modeling.postprocessing import ImageSize, ModelInput
from ..modeling.precision import should_use_bfloat16
from .backend import ModelOutput
from .cuda_graphs import CudaGraphCache

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_FALLBACK_LOCK = threading.Lock()  # As an attribute, it would make the backend unpicklable.

logger = logging.getLogger(__name__)


class TorchBackend:
    """An `InferenceBackend` for checkpoints. After an overflow, it stays in float32."""

    def __init__(self, artifact: ModelArtifact, precision: str | None, cuda_graphs: bool) -> None:
        device = torch.device(artifact.cfg.MODEL.DEVICE)
        if cuda_graphs and device.type != "cuda":
            raise UserError(f"CUDA graphs need a GPU, but the device is {device}.")
        self._uses_cuda_graphs = cuda_graphs
        self._float32_model = build_inference_model(artifact)
        self._float32_model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.precision = precision or _select_precision(self._float32_model, device)
        dtype = get_option("precision", self.precision, _DTYPES)
        model = self._float32_model
        if dtype != torch.float32:
            model = copy.deepcopy(model)
        self.device = model.to(device).device
        for module in model.get_half_precision_modules():
            module.to(dtype)
        self._set_model(model)

    @property
    def model(self) -> MPPolarMask:
        return self._model_and_extractor[0]

    def predict(
        self, batch: list[ModelInput], limits: TopKLimits, mask_format: str
    ) -> list[ModelOutput]:
        model, extract_features = self._model_and_extractor
        try:
            features = extract_features(model.batch_images(batch))
            return model.predict(batch, limits, mask_format, features)
        except NonFiniteError:
            if model is self._float32_model:
                raise
        self._restore_float32()
        return self.predict(batch, limits, mask_format)

    def compute_embedding_map(self, model_input: ModelInput) -> Tensor:
        model = self.model
        embedding_map = model.extract_features(model.batch_images([model_input])).phi_map
        assert embedding_map is not None
        if model is self._float32_model or embedding_map.isfinite().all():
            return embedding_map
        self._restore_float32()
        return self.compute_embedding_map(model_input)

    def get_padded_size(self, model_input: ModelInput) -> ImageSize:
        return self.model.compute_padded_size([model_input["image"]])

    def _set_model(self, model: MPPolarMask) -> None:
        extract_features: Callable[[Tensor], Features] = model.extract_features
        if self._uses_cuda_graphs:
            extract_features = CudaGraphCache(model.extract_features, self.device)
        # One attribute, so that another thread never reads a mismatched pair.
        self._model_and_extractor = model, extract_features

    def _restore_float32(self) -> None:
        """Switch to the float32 model, unless the thread of another tile has done so."""
        with _FALLBACK_LOCK:
            if self.model is not self._float32_model:
                logger.warning("This model overflows in half precision: using float32 from now on.")
                self.precision = "float32"
                self._set_model(self._float32_model.to(self.device))


def build_inference_model(artifact: ModelArtifact) -> MPPolarMask:
    """Build the model on the CPU in float32, without gradients and with fused batch norms."""
    cfg = clone_mutable_config(artifact.cfg)
    cfg.MODEL.DEVICE = "cpu"
    model = replace(artifact, cfg=cfg).build_model().requires_grad_(False)
    fuse_batch_norms(model.backbone)
    return model


def _select_precision(model: MPPolarMask, device: torch.device) -> str:
    if device.type == "cuda":
        return "float16"
    return "bfloat16" if device.type == "cpu" and should_use_bfloat16(model) else "float32"
