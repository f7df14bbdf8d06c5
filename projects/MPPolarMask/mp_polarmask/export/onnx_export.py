"""Traces each stage from the model's code, and connects the stages by their tensor names.

A single trace is impossible: PyTorch cannot trace a convolution on a data-dependent size.
"""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import onnx
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.export import Dim

from ..checkpoint.model_loading import ModelArtifact
from ..checkpoint.onnx_metadata import build_onnx_metadata
from ..data.bit_depth import IntensityNormalizer
from ..errors import UserError
from ..garbage_collection import disable_garbage_collection
from ..inference.torch_backend import build_inference_model
from ..modeling.candidate_selection import TopKLimits
from ..modeling.meta_arch import MPPolarMask
from .operator_types import replace_unsupported_types
from .precision_anchors import add_precision_anchors
from .traceable_modules import (
    DETECTION_AXES,
    DenseStage,
    DetectionStage,
    NamedTensors,
    PaddingStage,
    ResizeStage,
    SelectionStage,
)

_OPSET_VERSION = 18
# A ViT has several attention windows along each axis of it. The tracer would make a 1 a constant.
_EXAMPLE_IMAGE_SHAPE = (540, 1080, 3)


def check_exportable(cfg: CfgNode) -> None:
    if any(cfg.MODEL.RESNETS.DEFORM_ON_PER_STAGE):
        raise UserError("Deformable convolution (DCN) cannot be exported: ONNX Runtime lacks it.")


@disable_garbage_collection()
def export_onnx_model(artifact: ModelArtifact) -> onnx.ModelProto:
    """Export a model with its preprocessing, postprocessing, score threshold and metadata.

    Returns:
        An ONNX model for one `(H, W, 3)` uint8 RGB image of any size. See docs/export.md.
    """
    cfg = artifact.cfg
    check_exportable(cfg)
    model = build_inference_model(artifact)
    threshold = torch.tensor(float(model.decoder.score_threshold))
    onnx_model = _compose_stages(list(_trace_stages(cfg, model, threshold)), threshold)
    replace_unsupported_types(onnx_model)
    add_precision_anchors(onnx_model.graph)
    normalizer = IntensityNormalizer.from_config(cfg)
    metadata = {
        "pixel_range": normalizer.fixed_range or normalizer.trained_range or (),
        "class_names": artifact.class_names,
        "category_ids": artifact.category_ids,
    } | build_onnx_metadata(cfg, model)
    properties = {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(onnx_model, properties)
    return onnx_model


def _trace_stages(cfg: CfgNode, model: MPPolarMask, threshold: Tensor) -> Iterator[onnx.ModelProto]:
    image = torch.zeros(_EXAMPLE_IMAGE_SHAPE, dtype=torch.uint8)
    image_axes = {0: "height", 1: "width"}
    yield _trace_stage("resizing", ResizeStage(cfg), {"image": image}, {"image": image_axes})[0]

    pixels = image.float()
    stage, outputs = _trace_stage(
        "padding", PaddingStage(model), {"pixels": pixels}, {"pixels": image_axes}
    )
    yield stage

    batch_axes = {2: model.size_multiple * Dim("rows"), 3: model.size_multiple * Dim("columns")}
    stage, features = _trace_stage("dense", DenseStage(model), outputs, {"batch": batch_axes})
    yield stage

    limits = TopKLimits.from_config(cfg)
    inputs = {"pixels": pixels, "threshold": threshold} | features
    dynamic_shapes = {"pixels": dict.fromkeys((0, 1), Dim.DYNAMIC)}
    for name, tensor in features.items():
        dynamic_shapes[name] = dict.fromkeys((1, 2) if tensor.dim() == 4 else (1,), Dim.DYNAMIC)
    detection = DetectionStage(model, limits, features)
    stage, detections = _trace_stage("detection", detection, inputs, dynamic_shapes)
    yield stage

    inputs = {"image_size": torch.ones(2), "zoom": torch.ones(2), "threshold": threshold}
    for name, tensor in detections.items():
        inputs[name] = torch.cat([tensor, tensor], DETECTION_AXES[name])  # so that no length is 1
    dynamic_shapes = {name: {axis: Dim.DYNAMIC} for name, axis in DETECTION_AXES.items()}
    selection = SelectionStage(
        limits.max_detections, model.mask_head.stride if model.mask_head else 0
    )
    yield _trace_stage("selection", selection, inputs, dynamic_shapes)[0]


class _ListAdapter(nn.Module):
    """Gives every stage one signature, so that `dynamic_shapes` can be a list."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.stage(*inputs).values())


def _trace_stage(
    name: str, stage: nn.Module, inputs: NamedTensors, dynamic_shapes: Mapping[str, Any]
) -> tuple[onnx.ModelProto, NamedTensors]:
    """Export one stage.

    Args:
        name: the prefix of its nodes and internal tensors. Inputs and outputs get no prefix.
        stage: a module that takes the values of `inputs` in order, and returns named tensors.
        inputs: example inputs.
        dynamic_shapes: the dynamic axes of each input that has any, in `torch.export`'s format.

    Returns:
        The stage's ONNX model, and its contiguous outputs for `inputs`.
    """
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    outputs = {key: tensor.contiguous() for key, tensor in stage(*inputs.values()).items()}
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _ListAdapter(stage).eval(),
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=([dynamic_shapes.get(key) for key in inputs],),
            opset_version=_OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    onnx_model = onnx.compose.add_prefix(
        program.model_proto, f"{name}/", rename_inputs=False, rename_outputs=False
    )
    return onnx_model, outputs


def _compose_stages(stages: Sequence[onnx.ModelProto], threshold: Tensor) -> onnx.ModelProto:
    """The tensors between the stages keep their types, so that the graph can be cut at them."""
    graphs = [stage.graph for stage in stages]
    constant = onnx.numpy_helper.from_array(threshold.numpy(), "threshold")
    graph = onnx.helper.make_graph(
        nodes=[
            onnx.helper.make_node("Constant", [], ["threshold"], value=constant),
            *(node for graph in graphs for node in graph.node),
        ],
        name="mp_polarmask",
        inputs=graphs[0].input,
        outputs=graphs[-1].output,
        initializer=[weight for graph in graphs for weight in graph.initializer],
        value_info=[
            *(output for graph in graphs[:-1] for output in graph.output),
            onnx.helper.make_tensor_value_info("threshold", constant.data_type, []),
        ],
    )
    # The tracer's metadata has local file paths, and its dimension names collide between stages.
    for proto in [*graph.node, *graph.value_info, *graph.input, *graph.output]:
        del proto.metadata_props[:]
    for value in [*graph.value_info, *graph.output]:
        for dimension in value.type.tensor_type.shape.dim:
            dimension.ClearField("dim_param")
    opset = onnx.helper.make_opsetid("", _OPSET_VERSION)
    return onnx.helper.make_model(graph, opset_imports=[opset], ir_version=stages[0].ir_version)
