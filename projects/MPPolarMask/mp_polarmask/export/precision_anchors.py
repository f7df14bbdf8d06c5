"""Keeps an exported graph's geometry in float32 when OpenVINO defaults to bfloat16.

On a processor with bfloat16, OpenVINO's CPU plugin lowers every node to it, except those from which
a path leads to an output without crossing a matrix product, a convolution or a resize. An ONNX file
cannot carry a precision hint. With 8 significant bits, the coordinates and indices that the graph
computes for resampling and refinement would be wrong from 256 pixels on.

So each input of such a layer gets a second path to an output, which adds zero to it.
"""

import numpy as np
import onnx

from .graph_editing import NodeList, is_dense_node

LOWERED_OPERATORS = frozenset({"Conv", "Gemm", "MatMul", "Resize"})
_ANCHOR_OUTPUT = "scores"


def add_precision_anchors(graph: onnx.GraphProto) -> None:
    """Anchor the dense network's input, and the inputs of the lowered layers outside it."""
    constants = {weight.name for weight in graph.initializer}
    anchors = dict.fromkeys(["batch"])
    for node in graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
        elif node.op_type in LOWERED_OPERATORS and not is_dense_node(node):
            anchors |= dict.fromkeys(name for name in node.input if name not in constants)

    result = NodeList("anchors", list(graph.node))
    unanchored = f"anchors/{_ANCHOR_OUTPUT}"
    for node in result.nodes:
        for names in (node.input, node.output):
            names[:] = [unanchored if name == _ANCHOR_OUTPUT else name for name in names]
    flat_shape, start, end = (result.add_constant([value]) for value in (-1, 0, 1))
    samples = [
        result.add_node("Slice", result.add_node("Reshape", name, flat_shape), start, end)
        for name in anchors
    ]
    norm = result.add_node("ReduceL1", result.add_node("Concat", *samples, axis=0))
    # False for any value, NaN included, but not a constant that a runtime could fold.
    is_negative = result.add_node("Less", norm, result.add_constant(0, np.float32))
    zero = result.add_node("Cast", is_negative, to=onnx.TensorProto.FLOAT)
    result.add_node("Add", unanchored, zero, output=_ANCHOR_OUTPUT)
    result.replace_graph_nodes(graph)
