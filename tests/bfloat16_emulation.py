"""Emulates, in float32, how OpenVINO's CPU plugin lowers an ONNX graph to bfloat16.

It follows `Graph::EnforceInferencePrecision`: a node keeps float32 only if a path leads from it to
an output without crossing a convolution, a matrix product or a resize. The plugin's further
exceptions, which depend on its version, only keep more nodes in float32.
"""

import copy

import onnx
import onnxruntime

from mp_polarmask.export.graph_editing import NodeList, infer_element_types

BFLOAT16_OPERATORS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Resize"}


def find_lowered_nodes(graph):
    float32_tensors = {output.name for output in graph.output}
    lowered_names = set()
    for node in reversed(graph.node):
        if node.op_type in BFLOAT16_OPERATORS or float32_tensors.isdisjoint(node.output):
            lowered_names.add(node.name)
        else:
            float32_tensors.update(node.input)
    return lowered_names


def compile_in_bfloat16(model):
    """Return a function from an RGB image to the outputs by name."""
    model = copy.deepcopy(model)
    element_types = infer_element_types(model)
    lowered_names = find_lowered_nodes(model.graph)
    constants = {weight.name for weight in model.graph.initializer}
    result = NodeList("rounding")

    def is_rounded(name):
        return name not in constants and element_types.get(name) == onnx.TensorProto.FLOAT

    def add_rounding(name, output=""):
        rounded = result.add_node("Cast", name, to=onnx.TensorProto.BFLOAT16)
        return result.add_node("Cast", rounded, output=output, to=onnx.TensorProto.FLOAT)

    for node in model.graph.node:
        if constants.issuperset(node.input):
            constants.update(node.output)
        if node.name not in lowered_names:
            result.nodes.append(node)
            continue
        node.input[:] = [add_rounding(name) if is_rounded(name) else name for name in node.input]
        outputs = list(filter(is_rounded, node.output))
        node.output[:] = [f"{name}/exact" if name in outputs else name for name in node.output]
        result.nodes.append(node)
        for name in outputs:
            add_rounding(f"{name}/exact", name)
    result.replace_graph_nodes(model.graph)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return lambda image: dict(zip(names, session.run(None, {"image": image})))
