"""Runs an ONNX graph with its pointwise and layout operators fused.

Such an operator returns an `Expression` and launches nothing. One generated kernel computes the expression when a
convolution, an operator that cannot be fused, or a graph output needs the values.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engines.backends.torch.fusion.codegen import C_TYPES, Expression, KernelWriter, get_block_shape, get_memory_order
from engines.backends.torch.fusion.convolution import FusedConvolution, supports_convolution
from engines.backends.torch.fusion.expressions import BUILDERS, resize_channels, wrap_tensor
from engines.backends.torch.fusion.kernels import VECTOR_BYTES, Kernel, KernelCompiler
from engines.backends.torch.interpreter import OnnxInterpreter, OperatorCall
from engines.backends.torch.operators import OPERATORS

_THREADS_PER_BLOCK = 128
_MAX_EXPRESSION_NODES = 64
"""A larger expression is computed at once, so that its consumers do not each repeat it."""
_MAX_INLINED_ELEMENTS = 2**16
"""Of a constant whose values the code generator may read."""

Value = Expression | Tensor
"""A tensor is one that no kernel reads: a shape on the host, or another dtype."""


class FusingInterpreter:
    """Its results are those of `OnnxInterpreter`, up to rounding. Threads may share it."""

    def __init__(self, graph: OnnxInterpreter, compiler: KernelCompiler) -> None:
        self._graph, self._compiler = graph, compiler
        self._static_axes = {spec.name: [isinstance(dim, int) for dim in spec.dims] for spec in graph.input_specs}
        self._constants = {name: _wrap_constant(tensor) for name, tensor in graph.constants.items()}
        self._convolutions = {call.output: self._create_convolution(call) for call in graph.calls}
        self._kernels: dict[Hashable, tuple[Kernel, list[tuple[int, int | None]]]] = {}

    @torch.inference_mode()
    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Queue the graph on torch's current stream. It writes into `outputs`, which are contiguous and aligned."""
        values: dict[str, Value] = dict(self._constants)
        values |= {name: self._wrap_result(tensor, self._static_axes[name]) for name, tensor in inputs.items()}
        with self._graph.disable_autocast():
            for call in self._graph.calls:
                values[call.output] = self._apply(call, [values.get(name) for name in call.inputs])
                for name in call.dead_values:
                    del values[name]
            for name, output in outputs.items():
                value = values[name]
                if isinstance(value, Expression) and value.emit and value.shape == output.shape:
                    self._launch(value, output, range(output.ndim))
                else:
                    output.copy_(self._materialize(value))

    def _apply(self, call: OperatorCall, operands: list[Value | None]) -> Value:
        first = operands[0]
        if isinstance(first, Expression):
            if (convolution := self._convolutions[call.output]) and first.shape[0] == 1:
                return self._convolve(call, convolution, first)
            if call.op_type == "ReduceSum" and len(operands) == 1 and not call.attributes.get("noop_with_empty_axes"):
                return self._sum_elements(first, keep_dims=bool(call.attributes.get("keepdims", 1)))
        if (fused := self._fuse(call.op_type, call.output, operands, call.attributes)) is not None:
            return fused
        if call.op_type in ("Conv", "ConvLeakyRelu", "ConvPRelu") and isinstance(first, Expression):
            return self._convolve_with_cudnn(call, operands)
        return self._call_operator(call.op_type, operands, call.attributes)

    def _fuse(
        self, op_type: str, name: str, operands: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> Expression | None:
        if op_type not in BUILDERS or any(isinstance(operand, Tensor) for operand in operands):
            return None
        expression = BUILDERS[op_type](*operands, **attributes)
        if expression is None or not all(map(self._is_readable, expression.operands)) or 0 in expression.shape:
            return None
        expression.name = name
        if len(expression.list_nodes()) > _MAX_EXPRESSION_NODES:
            self._materialize(expression)
        return expression

    def _call_operator(self, op_type: str, operands: Sequence[Value | None], attributes: Mapping[str, Any]) -> Value:
        tensors = [None if operand is None else self._materialize(operand) for operand in operands]
        return self._wrap_result(OPERATORS[op_type](*tensors, **attributes))

    def _convolve(self, call: OperatorCall, convolution: FusedConvolution, image: Expression) -> Expression:
        if image.shape[1] != convolution.input_channel_count:
            if image.aligned is None:
                image.aligned = resize_channels(image, convolution.input_channel_count)
            image = image.aligned
        aligned = wrap_tensor(convolution(self._materialize(image)))
        channel_count = self._constants[call.inputs[1]].shape[0]
        if aligned.shape[1] == channel_count:
            return aligned
        result = resize_channels(aligned, channel_count)
        result.aligned = aligned
        return result

    def _convolve_with_cudnn(self, call: OperatorCall, operands: list[Value | None]) -> Value:
        """torch would add the bias in a pass of its own. Here it fuses with the activation and what follows."""
        image, weight, bias, slope = [*operands, None, None][:4]
        attributes = dict(call.attributes)
        activation_attributes = {"alpha": attributes.pop("alpha")} if "alpha" in attributes else {}
        result = self._call_operator("Conv", [image, weight], attributes)
        operations: list[tuple[str, list[Value], dict[str, Any]]] = []
        if bias is not None:
            operations.append(("Add", [wrap_tensor(self._materialize(bias).view(-1, 1, 1), [True] * 3)], {}))
        if activation := call.op_type.removeprefix("Conv"):
            operations.append((activation, [] if slope is None else [slope], activation_attributes))
        for op_type, extra_operands, extra_attributes in operations:
            arguments = [result, *extra_operands], extra_attributes
            result = self._fuse(op_type, f"{call.output}/{op_type}", *arguments) or self._call_operator(
                op_type, *arguments
            )
        return result

    def _sum_elements(self, expression: Expression, *, keep_dims: bool) -> Value:
        if expression.emit:
            thread_count = math.prod(expression.shape) // math.prod(get_block_shape(expression))
            terms = torch.empty(thread_count, dtype=torch.float32, device=self._graph.device)
            self._launch(expression, terms, _choose_memory_order(expression), is_sum=True)
        else:
            terms = self._materialize(expression)
        return self._wrap_result(terms.sum().to(expression.dtype).view([1] * len(expression.dims) * keep_dims))

    def _materialize(self, value: Value) -> Tensor:
        """Return the tensor of `value`. An expression keeps it, and releases its operands."""
        if isinstance(value, Tensor):
            return value
        if value.tensor is None:
            order = _choose_memory_order(value)
            tensor = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=self._graph.device)
            self._launch(value, tensor, order)
            value.tensor, value.operands, value.emit, value.has_branches = tensor, (), None, False
        return value.tensor

    def _launch(self, root: Expression, output: Tensor, order: Sequence[int], *, is_sum: bool = False) -> None:
        nodes = root.list_nodes()
        key = (is_sum, tuple(order), *(_get_signature(node, nodes) for node in nodes))
        if key not in self._kernels:
            writer = KernelWriter(root)
            source = writer.write_kernel(order, is_sum=is_sum)
            self._kernels[key] = self._compiler.compile_kernel(source), list(writer.parameters)
        kernel, parameters = self._kernels[key]
        thread_count = math.prod(root.shape) // math.prod(get_block_shape(root))
        arguments = [_get_argument(nodes[index], axis) for index, axis in parameters]
        kernel(-(-thread_count // _THREADS_PER_BLOCK), _THREADS_PER_BLOCK, [output, thread_count, *arguments])

    def _wrap_result(self, tensor: Tensor, static_axes: Sequence[bool] | None = None) -> Value:
        if tensor.device != self._graph.device or tensor.dtype not in C_TYPES:
            return tensor
        return wrap_tensor(_make_addressable(tensor), static_axes)

    def _is_readable(self, operand: Expression) -> bool:
        if operand.dtype not in C_TYPES:
            return False
        is_literal = operand.constant is not None and operand.constant.size == 1
        return operand.tensor is None or is_literal or operand.tensor.device == self._graph.device

    def _create_convolution(self, call: OperatorCall) -> FusedConvolution | None:
        if not (call.op_type.startswith("Conv") and self._compiler.has_tensor_cores):
            return None
        names = [*call.inputs[1:], "", ""][:3]
        filters, bias, slope = arrays = [self._constants[n].constant if n in self._constants else None for n in names]
        is_constant = all(array is not None for name, array in zip(names, arrays, strict=True) if name)
        if filters is None or not is_constant or not supports_convolution(filters, call.attributes):
            return None
        if slope is None:
            slopes = {"Conv": 1.0, "ConvRelu": 0.0, "ConvLeakyRelu": call.attributes.get("alpha", 0.01)}
            slope = np.array(slopes[call.op_type])
        elif slope.size > 1 and slope.shape[-3:] != (len(filters), 1, 1):
            return None
        padding = call.attributes.get("pads", [0])[0]
        return FusedConvolution(
            self._compiler, self._graph.device, filters, 0.0 if bias is None else bias, slope, padding
        )


def _make_addressable(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy unless it is dense and aligned as the kernels require."""
    if get_memory_order(tensor) is not None and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.channels_last if tensor.ndim == 4 else torch.contiguous_format)


def _wrap_constant(tensor: Tensor) -> Expression:
    expression = wrap_tensor(_make_addressable(tensor), [True] * tensor.ndim)
    if tensor.numel() <= _MAX_INLINED_ELEMENTS:
        expression.constant = tensor.cpu().numpy()
    return expression


def _choose_memory_order(expression: Expression) -> tuple[int, ...]:
    return (0, 2, 3, 1) if len(expression.dims) == 4 else tuple(range(len(expression.dims)))


def _get_signature(node: Expression, nodes: list[Expression]) -> Hashable:
    """Return all that the generated code depends on: everything but the dynamic sizes."""
    dims = tuple(dim.size if dim.is_static else (dim.factor, dim.size == 1) for dim in node.dims)
    memory_order = None if node.tensor is None else get_memory_order(node.tensor)
    return node.name, node.dtype, dims, memory_order, tuple(map(nodes.index, node.operands))


def _get_argument(node: Expression, axis: int | None) -> Tensor | int:
    if axis is not None:
        return node.dims[axis].size // node.dims[axis].factor
    assert node.tensor is not None
    return node.tensor
