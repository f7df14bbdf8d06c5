"""Rewrites the nodes whose input type is not in TensorRT's operator support matrix."""

from collections.abc import Callable

import onnx
from onnx import NodeProto, TensorProto

from .graph_editing import NodeList, infer_element_types


def replace_unsupported_types(model: onnx.ModelProto) -> None:
    """Replace each such node of `model`, in place, by nodes with the same result."""
    element_types = infer_element_types(model)
    result = NodeList("retyped")
    for node in model.graph.node:
        input_type = element_types[node.input[0]] if node.input else TensorProto.UNDEFINED
        if rewrite := _REWRITES.get((node.op_type, input_type)):
            rewrite(node, result)
        else:
            result.nodes.append(node)
    result.replace_graph_nodes(model.graph)


def _cast_input(node: NodeProto, result: NodeList) -> None:
    node.input[0] = result.add_node("Cast", node.input[0], to=TensorProto.FLOAT)
    result.nodes.append(node)


def _rewrite_clip(node: NodeProto, result: NodeList) -> None:
    values, *limits = node.input
    for op_type, limit in zip(("Max", "Min"), limits):
        if limit:
            values = result.add_node(op_type, values, limit)
    result.add_node("Identity", values, output=node.output[0])


def _rewrite_equal(node: NodeProto, result: NodeList) -> None:
    result.add_node("Not", result.add_node("Xor", *node.input), output=node.output[0])


def _rewrite_cumsum(node: NodeProto, result: NodeList) -> None:
    """Sum in float32, which rounds totals above 2**24, and add the sum of the rounding errors."""
    values, axis = node.input

    def add_float_cumsum(integers: str) -> str:
        floats = result.add_node("Cast", integers, to=TensorProto.FLOAT)
        sums = result.add_node("CumSum", floats, axis)
        return result.add_node("Cast", sums, to=TensorProto.INT64)

    start, end = (result.add_constant([index]) for index in (0, -1))
    axes = result.add_node("Reshape", axis, result.add_constant([1]))
    estimates = add_float_cumsum(values)
    padded = result.add_node("Pad", estimates, result.add_constant([1, 0]), "", axes)
    previous = result.add_node("Slice", padded, start, end, axes)
    increments = result.add_node("Sub", estimates, previous)
    corrections = add_float_cumsum(result.add_node("Sub", values, increments))
    result.add_node("Add", estimates, corrections, output=node.output[0])


_REWRITES: dict[tuple[str, int], Callable[[NodeProto, NodeList], None]] = {
    ("Clip", TensorProto.INT64): _rewrite_clip,
    ("CumSum", TensorProto.INT64): _rewrite_cumsum,
    ("Equal", TensorProto.BOOL): _rewrite_equal,
    ("NonZero", TensorProto.BOOL): _cast_input,
    ("Shape", TensorProto.UINT8): _cast_input,
}
