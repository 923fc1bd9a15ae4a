"""A builder for small ONNX graphs."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from engines.graph.tensor_spec import TensorSpec, to_onnx_dtype

OPSET = 18
IR_VERSION = 9


class GraphBuilder:
    """A string operand is the name of a tensor. Any other becomes a constant, with float64 converted to float32."""

    def __init__(self, name: str) -> None:
        self._graph = onnx.GraphProto(name=name)

    def add_input(self, spec: TensorSpec) -> str:
        """Declare an input, and return its name."""
        self._graph.input.append(spec.value_info())
        return spec.name

    def add_node(self, op_type: str, *operands: str | ArrayLike, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        result = f"{op_type}_{len(self._graph.node)}"
        names = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        self._graph.node.append(helper.make_node(op_type, names, [result], **attributes))
        return result

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        """Append a Cast node, and return the name of its output."""
        return self.add_node("Cast", tensor, to=to_onnx_dtype(dtype))

    def add_output(self, tensor: str, spec: TensorSpec) -> None:
        """Declare `tensor` an output. A final cast to uint8 is renamed, as TensorRT allows no intermediate uint8."""
        nodes = self._graph.node
        if spec.dtype == np.uint8 and nodes[-1].output == [tensor]:
            nodes[-1].output[0] = spec.name
        else:
            nodes.append(helper.make_node("Identity", [tensor], [spec.name]))
        self._graph.output.append(spec.value_info())

    def build(self) -> onnx.ModelProto:
        """Return the model."""
        return helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)

    def _add_constant(self, value: ArrayLike) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name
