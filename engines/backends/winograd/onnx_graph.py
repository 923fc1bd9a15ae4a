"""Queries on an ONNX graph: producers, constants and inferred shapes."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from engines.graph.proto import get_attributes, iterate_node_inputs
from engines.graph.static_shapes import set_input_shapes

Shape = tuple[int, ...]


class OnnxGraph:
    """A read-only index of a model.

    Args:
        model: Its nodes are in topological order.
        probe_shapes: A valid shape for each input. Tensors of one height and width at this size share a grid.
    """

    def __init__(self, model: onnx.ModelProto, probe_shapes: Mapping[str, Shape]) -> None:
        self.model, self.probe_shapes = model, probe_shapes
        self.nodes = list(model.graph.node)
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._input_types = {value.name: value.type.tensor_type for value in model.graph.input}
        self._constant_names = set(self.initializers)
        for node in self.nodes:
            if self._constant_names.issuperset(self.list_inputs(node)):
                self._constant_names.update(node.output)

    def list_inputs(self, node: onnx.NodeProto) -> list[str]:
        """Return the tensors of this graph that `node` reads, in its subgraphs too."""
        scopes = self.producers, self.initializers, self.probe_shapes
        return [name for name in iterate_node_inputs(node) if name and any(name in scope for scope in scopes)]

    def is_constant(self, name: str) -> bool:
        """Return whether the tensor depends on no input."""
        return name in self._constant_names

    def get_producer(self, name: str) -> onnx.NodeProto:
        """Return the node that computes `name`, skipping Identity nodes; an empty node for an input."""
        node = self.producers.get(name, onnx.NodeProto())
        return self.get_producer(node.input[0]) if node.op_type == "Identity" else node

    def evaluate_constant(self, name: str) -> np.ndarray | None:
        """Return the value of a stored tensor, perhaps cast or dequantized; `None` for any other."""
        if name in self.initializers:
            return numpy_helper.to_array(self.initializers[name])
        if not self.is_constant(name):
            return None
        node = self.producers[name]
        attributes = get_attributes(node)
        inputs = [value for source in node.input if (value := self.evaluate_constant(source)) is not None]
        match node.op_type if len(inputs) == len(node.input) else None:
            case "Constant" if "value" in attributes:
                return numpy_helper.to_array(attributes["value"])
            case "Identity":
                return inputs[0]
            case "Cast":
                return inputs[0].astype(helper.tensor_dtype_to_np_dtype(attributes["to"]))
            case "DequantizeLinear" if len(inputs) == 3 and not attributes.get("block_size"):
                levels, scale, zero_point = inputs
                shape = [-1 if axis == attributes.get("axis", 1) % levels.ndim else 1 for axis in range(levels.ndim)]
                return (levels.astype(np.float32) - zero_point.reshape(shape)) * scale.reshape(shape)
        return None

    def get_probe_shape(self, name: str) -> Shape | None:
        """Return the tensor's shape at the probe size, if ONNX can infer it."""
        if name in self.probe_shapes:
            return self.probe_shapes[name]
        if name in self.initializers:
            return tuple(self.initializers[name].dims)
        tensor = self._probe_types.get(name)
        if tensor is None or not tensor.HasField("shape") or any(dim.dim_value <= 0 for dim in tensor.shape.dim):
            return None
        return tuple(dim.dim_value for dim in tensor.shape.dim)

    def get_type(self, name: str) -> onnx.TypeProto.Tensor | None:
        """Return the tensor's element type and the dimensions that are the same at any size, if ONNX can infer them."""
        return self._input_types.get(name) or self._dynamic_types.get(name)

    @cached_property
    def _probe_types(self) -> dict[str, onnx.TypeProto.Tensor]:
        return _infer_types(set_input_shapes(self.model, self.probe_shapes))

    @cached_property
    def _dynamic_types(self) -> dict[str, onnx.TypeProto.Tensor]:
        return _infer_types(self.model)


def _infer_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    graph = shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*graph.value_info, *graph.output)
    return {value.name: value.type.tensor_type for value in values if value.type.tensor_type.elem_type}
