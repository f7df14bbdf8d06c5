"""Runs an ONNX file's dense network in a runtime, and decodes its outputs in PyTorch.

The graph's decoding is for other programs: the compiled kernels are faster than its operators.
"""

import copy
import threading
from collections import Counter
from functools import lru_cache, partial

import numpy as np
import onnx
import torch
from detectron2.layers import ShapeSpec
from onnx.utils import Extractor
from torch import Tensor

from ..checkpoint.model_loading import ModelArtifact
from ..checkpoint.onnx_metadata import set_static_input_size
from ..checkpoint.serialization import load_weights_strictly
from ..config import get_option
from ..modeling.candidate_selection import TopKLimits
from ..modeling.feature_tensors import FEATURE_NAMES, compute_locations, unflatten_features
from ..modeling.instance_decoder import Features, InstanceDecoder
from ..modeling.postprocessing import ImageSize, ModelInput
from ..ops import release_openmp_threads
from .backend import ModelOutput
from .onnx_runtimes import CompiledGraph, create_runtime

_CALLS_BEFORE_STATIC_GRAPH = 20  # Compiling a graph takes about as long as that many images.
_MAX_STATIC_GRAPHS = 4
_UINT8_INPUT = "bytes"


class OnnxBackend:
    """An `InferenceBackend` for ONNX files of format version 2 or later."""

    def __init__(self, artifact: ModelArtifact, runtime: str | None, precision: str | None) -> None:
        onnx_model = artifact.checkpoint["graph"]
        size_divisibility, *strides = artifact.checkpoint["strides"]
        self.device = torch.device("cpu")
        self._runtime = create_runtime(runtime)
        # bfloat16 layers between int8 layers are many times slower than float32 layers.
        is_quantized = any(node.op_type == "QuantizeLinear" for node in onnx_model.graph.node)
        default_precision = "float32" if is_quantized else self._runtime.precisions[0]
        self.precision = precision or default_precision
        supported_precisions = dict.fromkeys(self._runtime.precisions)
        get_option("On this runtime and processor, precision", self.precision, supported_precisions)
        self._decoder = _build_decoder(artifact, strides, getattr(torch, self.precision))
        self._dense_model = _extract_dense_model(onnx_model)
        self._get_locations = lru_cache(_MAX_STATIC_GRAPHS)(
            partial(compute_locations, size_divisibility=size_divisibility, strides=strides)
        )
        self._dynamic_graph = self._compile_graph(None)
        self._static_graphs: dict[ImageSize, CompiledGraph] = {}
        self._call_counts: Counter[ImageSize] = Counter()
        self._compile_lock = threading.Lock()

    def predict(
        self, batch: list[ModelInput], limits: TopKLimits, mask_format: str
    ) -> list[ModelOutput]:
        predictions = []
        for model_input in batch:
            features = self._extract_features(model_input)
            predictions += self._decoder.predict_instances(
                features, [model_input], limits, mask_format
            )
        return predictions

    def compute_embedding_map(self, model_input: ModelInput) -> Tensor:
        embedding_map = self._extract_features(model_input).phi_map
        assert embedding_map is not None
        return embedding_map.clone()

    def get_padded_size(self, model_input: ModelInput) -> ImageSize:
        return model_input["image"].shape[1:]  # The graph does the padding.

    def _extract_features(self, model_input: ModelInput) -> Features:
        """The result shares the runtime's buffers, and is valid until this thread's next call."""
        pixels = np.ascontiguousarray(model_input["image"].permute(1, 2, 0).numpy())
        size = self.get_padded_size(model_input)
        release_openmp_threads()
        outputs = self._select_graph(size)({_UINT8_INPUT: pixels})
        tensors = {name: torch.from_numpy(array) for name, array in outputs.items()}
        return unflatten_features(tensors, self._get_locations(size))

    def _select_graph(self, size: ImageSize) -> CompiledGraph:
        """The first few sizes that recur, as in a video, get a faster graph of static shape."""
        with self._compile_lock:
            if size not in self._static_graphs and len(self._static_graphs) < _MAX_STATIC_GRAPHS:
                self._call_counts[size] += 1
                if self._call_counts[size] > _CALLS_BEFORE_STATIC_GRAPH:
                    self._static_graphs[size] = self._compile_graph(size)
        return self._static_graphs.get(size, self._dynamic_graph)

    def _compile_graph(self, static_size: ImageSize | None) -> CompiledGraph:
        dense_model = copy.deepcopy(self._dense_model)
        if static_size:
            height, width = static_size
            set_static_input_size(dense_model, width, height)
        return self._runtime.compile_model(dense_model.SerializeToString(), self.precision)


def _build_decoder(
    artifact: ModelArtifact, strides: list[int], dtype: torch.dtype
) -> InstanceDecoder:
    """Build the instance decoder from the settings and weights in the file's metadata."""
    decoder = InstanceDecoder.from_config(
        artifact.cfg, [ShapeSpec(1, stride=stride) for stride in strides]
    )
    layers = decoder.layers.eval().requires_grad_(False)
    load_weights_strictly(layers, artifact.checkpoint, artifact.cfg.MODEL.WEIGHTS)
    layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if decoder.refiner:
        for module in decoder.refiner.get_half_precision_modules():
            module.to(dtype)
    return decoder


def _extract_dense_model(onnx_model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the subgraph from the resized `(H, W, 3)` image, as uint8, to the dense features."""
    tensor_names = [value.name for value in onnx_model.graph.value_info]
    output_names = [name for name in tensor_names if name in FEATURE_NAMES]
    dense_model = Extractor(onnx_model).extract_model(["pixels"], output_names)
    (graph_input,) = dense_model.graph.input
    cast = onnx.helper.make_node("Cast", [_UINT8_INPUT], ["pixels"], to=onnx.TensorProto.FLOAT)
    dense_model.graph.node.insert(0, cast)
    graph_input.name = _UINT8_INPUT
    graph_input.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    return dense_model
