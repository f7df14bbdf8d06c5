"""Checks an ONNX graph against the input types in TensorRT's operator support matrix."""

from onnx import TensorProto

from mp_polarmask.export.graph_editing import infer_element_types

LAYOUT_OPERATORS = """Cast CastLike Concat Expand Flatten Gather GatherElements GatherND Identity
Reshape Shape Size Slice Split Squeeze Tile Transpose Unsqueeze Where"""
INTEGER_OPERATORS = """Abs Add ArgMax ArgMin ConstantOfShape Div Equal Greater GreaterOrEqual Less
LessOrEqual Max Min Mod Mul Neg Pad Pow Range ReduceMax ReduceMin ReduceProd ReduceSum Relu
ScatterElements ScatterND Sign Sub Sum TopK"""
OPERATORS_BY_TYPE = {
    TensorProto.BOOL: f"{LAYOUT_OPERATORS} And Not Or Xor".split(),
    TensorProto.INT32: f"{LAYOUT_OPERATORS} {INTEGER_OPERATORS}".split(),
    TensorProto.INT64: f"{LAYOUT_OPERATORS} {INTEGER_OPERATORS}".split(),
    TensorProto.UINT8: ["Cast"],
}


def assert_tensorrt_types(model):
    element_types = infer_element_types(model)
    inputs = {
        (node.op_type, element_types[node.input[0]]) for node in model.graph.node if node.input
    }
    unsupported = [
        (op_type, TensorProto.DataType.Name(input_type))
        for op_type, input_type in inputs
        if input_type != TensorProto.FLOAT and op_type not in OPERATORS_BY_TYPE.get(input_type, ())
    ]
    assert not unsupported, unsupported
