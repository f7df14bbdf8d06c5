"""Helpers for the passes that rewrite an ONNX graph."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx


@dataclass
class NodeList:
    """Nodes in topological order. New nodes and tensors get unique names with `prefix`."""

    prefix: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    def add_node(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Append a node with one output, and return that output's name."""
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        output = output or f"{name}_output"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def add_constant(self, values: Any, dtype: Any = np.int64) -> str:
        value = onnx.numpy_helper.from_array(np.array(values, dtype))
        return self.add_node("Constant", value=value)

    def replace_graph_nodes(self, graph: onnx.GraphProto) -> None:
        replacement = onnx.GraphProto(node=self.nodes)
        del graph.node[:]
        graph.node.extend(replacement.node)


def infer_element_types(model: onnx.ModelProto) -> dict[str, int]:
    """Return the `TensorProto` data type of every tensor, by name."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {weight.name: weight.data_type for weight in graph.initializer}


def is_dense_node(node: onnx.NodeProto) -> bool:
    """Whether `node` is in the dense network: the backbone, or a head that runs on feature maps."""
    return node.name.startswith("dense/")
