"""An ONNX graph as a PyTorch function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from engines.backends.torch.operators import HOST_OPERANDS, OPERATORS
from engines.errors import BackendError
from engines.graph.conv_fusion import fuse_conv_activations
from engines.graph.proto import get_attributes
from engines.graph.tensor_spec import TensorSpec


@dataclass(frozen=True)
class OperatorCall:
    """A node whose result is not constant."""

    op_type: str
    inputs: list[str]
    attributes: dict[str, Any]
    output: str
    dead_values: set[str]
    """The inputs that no later node reads."""


class OnnxInterpreter:
    """Runs a graph one operator at a time. It keeps no state between calls, so threads may share it."""

    def __init__(self, model: onnx.ModelProto, device: torch.device) -> None:
        graph = model.graph
        if unknown := {node.op_type for node in graph.node} - {"Constant", *OPERATORS}:
            raise BackendError(
                f"The torch backend lacks the operators {', '.join(sorted(unknown))}. Choose another backend."
            )
        host_names = {
            node.input[i] for node in graph.node for i in HOST_OPERANDS.get(node.op_type, ()) if i < len(node.input)
        }
        self.device = device
        self.input_specs = [TensorSpec.read(value) for value in graph.input]
        self.output_names = [value.name for value in graph.output]
        self.constants: dict[str, Tensor] = {}
        self.calls: list[OperatorCall] = []

        def add_constant(name: str, value: Tensor) -> None:
            if name not in host_names and value.is_floating_point():
                value = value.to(
                    device, memory_format=torch.channels_last if value.ndim == 4 else torch.preserve_format
                )
            self.constants[name] = value

        for tensor in graph.initializer:
            add_constant(tensor.name, torch.tensor(numpy_helper.to_array(tensor)))
        nodes = fuse_conv_activations(graph)
        last_consumers = {name: index for index, node in enumerate(nodes) for name in node.input}
        for index, node in enumerate(nodes):
            attributes = {key: v.decode() if isinstance(v, bytes) else v for key, v in get_attributes(node).items()}
            inputs, output = list(node.input), node.output[0]
            if node.op_type == "Constant":
                (value,) = attributes.values()
                array = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
                add_constant(output, torch.tensor(array))
            elif all(name in self.constants for name in inputs if name):
                add_constant(output, OPERATORS[node.op_type](*map(self.constants.get, inputs), **attributes))
            else:
                dead_values = {name for name in inputs if name and last_consumers[name] == index}
                self.calls.append(
                    OperatorCall(node.op_type, inputs, attributes, output, dead_values - set(self.output_names))
                )

    def disable_autocast(self) -> torch.autocast:
        """Return a context without the mixed precision that the application may have enabled in this thread."""
        return torch.autocast("cpu" if self.device.type == "cpu" else "cuda", enabled=False)

    @torch.inference_mode()
    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the graph's outputs."""
        values = {**self.constants, **inputs}
        with self.disable_autocast():
            for call in self.calls:
                values[call.output] = OPERATORS[call.op_type](*map(values.get, call.inputs), **call.attributes)
                for name in call.dead_values:
                    del values[name]
        return {name: values[name] for name in self.output_names}

    @torch.inference_mode()
    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Write the graph's outputs into `outputs`."""
        for name, result in self(inputs).items():
            outputs[name].copy_(result)
