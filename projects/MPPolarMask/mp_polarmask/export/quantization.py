"""Quantizes the dense network's convolutions to int8, with ONNX Runtime's static quantization."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from ..inference.onnx_runtimes import NamedArrays, create_runtime
from .graph_editing import is_dense_node


class _CalibrationReader:
    """Implements ONNX Runtime's `CalibrationDataReader`."""

    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._inputs = ({"image": image} for image in images)

    def get_next(self) -> NamedArrays | None:
        return next(self._inputs, None)


def quantize_model(onnx_model: onnx.ModelProto, images: Sequence[np.ndarray]) -> onnx.ModelProto:
    """Return an int8 copy of `onnx_model`, calibrated on `(H, W, 3)` uint8 RGB `images`.

    Depthwise and other grouped convolutions stay in float32: in int8 they lose too much accuracy.
    """
    create_runtime(
        "onnxruntime"
    )  # It checks that the package is installed, and disables telemetry.
    from onnxruntime import quantization

    conv_names = [
        node.name
        for node in onnx_model.graph.node
        if is_dense_node(node) and node.op_type == "Conv" and not _is_grouped(node)
    ]
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "float.onnx")
        output_path = Path(directory, "int8.onnx")
        onnx.save(onnx_model, input_path)
        previous_level = logging.root.manager.disable
        logging.disable(max(previous_level, logging.WARNING))
        try:
            quantization.quantize_static(
                input_path,
                output_path,
                _CalibrationReader(images),
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=conv_names,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                extra_options={"OpTypesToExcludeOutputQuantization": ["Conv"]},
            )
        finally:
            logging.disable(previous_level)
        return onnx.load(output_path)


def _is_grouped(conv: onnx.NodeProto) -> bool:
    return any(attribute.name == "group" and attribute.i > 1 for attribute in conv.attribute)
