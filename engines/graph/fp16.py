"""FP16 graphs. TensorRT's strongly typed networks take their precision from the graph."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engines.graph.proto import set_repeated_field

_FP32_OPERANDS = {"Resize": (1, 2), "Range": (0, 1, 2), "NonMaxSuppression": (3, 4)}
"""The inputs that ONNX does not allow to be FP16."""
_FP16_MAX = float(np.finfo(np.float16).max)


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the same graph in FP16, with FP32 inputs and outputs as before."""
    converted = onnx.ModelProto()
    converted.CopyFrom(model)
    graph = converted.graph
    del graph.value_info[:]
    exempt = {node.input[i] for node in graph.node for i in _FP32_OPERANDS.get(node.op_type, ()) if i < len(node.input)}
    for node in reversed(graph.node):
        if node.op_type != "Shape" and exempt.intersection(node.output):
            exempt.update(node.input)

    for tensor in graph.initializer:
        if tensor.name not in exempt:
            _convert_tensor_to_fp16(tensor)
    for node in graph.node:
        for attribute in () if exempt.intersection(node.output) else node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                _convert_tensor_to_fp16(attribute.t)
            elif node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16

    inputs, outputs = (
        {value.name: f"{value.name}.fp16" for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
        for values in (graph.input, graph.output)
    )
    for node in graph.node:
        for names in (node.input, node.output):
            set_repeated_field(names, ((inputs | outputs).get(name, name) for name in names))
    input_casts = [
        helper.make_node("Cast", [name], [fp16_name], to=TensorProto.FLOAT16) for name, fp16_name in inputs.items()
    ]
    output_casts = [
        helper.make_node("Cast", [fp16_name], [name], to=TensorProto.FLOAT) for name, fp16_name in outputs.items()
    ]
    set_repeated_field(graph.node, [*input_casts, *graph.node, *output_casts])
    return converted


def _convert_tensor_to_fp16(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT:
        values = np.clip(numpy_helper.to_array(tensor), -_FP16_MAX, _FP16_MAX).astype(np.float16)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))


def convert_to_fp32(graph: onnx.GraphProto) -> None:
    """Convert the FP16 tensors of `graph` to FP32 in place, and discard its outdated `value_info`."""
    del graph.value_info[:]
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for _, attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for node, attribute in attributes:
        if (node.op_type, attribute.name, attribute.i) == ("Cast", "to", TensorProto.FLOAT16):
            attribute.i = TensorProto.FLOAT
        elif attribute.type == onnx.AttributeProto.GRAPH:
            convert_to_fp32(attribute.g)
    for value in graph.output:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
