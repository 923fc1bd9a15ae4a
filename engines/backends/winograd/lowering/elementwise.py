"""Rules for arithmetic, activations, casts and quantization."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from onnx import helper

from engines.backends.winograd.dataflow import Constant, Node, create_affine, create_constant, create_elementwise
from engines.backends.winograd.lowering.operands import Operands, Rule, require
from engines.backends.winograd.views import FLOAT32, View, create_view, flatten_block

BOOL, UINT8 = np.dtype(np.bool_), np.dtype(np.uint8)
_CAST_OPS = {FLOAT32: None, np.dtype(np.float16): "round_to_half", UINT8: "trunc"}


def combine(function: Callable[..., Node], inputs: Sequence[View | np.ndarray], dtype: np.dtype = FLOAT32) -> View:
    """Return `function` of the nodes of views and constants, which are broadcast as in NumPy."""
    views = [value for value in inputs if isinstance(value, View)]
    constants = [value for value in inputs if not isinstance(value, View)]
    first, rank = views[0], views[0].channels.ndim
    require(all(view.axes == first.axes and view.channels.ndim == rank for view in views))
    for constant in constants:
        require(constant.ndim <= rank and all(_align_rank(constant, rank).shape[axis] == 1 for axis in first.axes))

    def has_same_channels(view: View) -> bool:
        return view.node.channel_count == first.node.channel_count and np.array_equal(view.channels, first.channels)

    if all(map(has_same_channels, views)) and all(constant.size == 1 for constant in constants):
        count = first.node.channel_count
        nodes = [value.node if isinstance(value, View) else create_constant(value.item(), count) for value in inputs]
        return replace(first, node=function(*nodes), dtype=dtype)

    shape = np.broadcast_shapes(*(view.channels.shape for view in views), *(constant.shape for constant in constants))

    def align(value: View | np.ndarray) -> Node:
        if isinstance(value, View):
            return value.materialize(shape).node
        values = flatten_block(np.broadcast_to(value, shape), first.axes)
        return create_constant(values, len(values))

    return create_view(function(*map(align, inputs)), shape, first.axes, dtype)


def _align_rank(constant: np.ndarray, rank: int) -> np.ndarray:
    return constant.reshape((1,) * (rank - constant.ndim) + constant.shape)


def _get_inputs(operands: Operands) -> list[View | np.ndarray]:
    names = [name for name in operands.node.input if not operands.graph.is_constant(name)]
    views = dict(zip(names, operands.get_views(names), strict=True))
    inputs = [views.get(name) or operands.get_constant(index) for index, name in enumerate(operands.node.input)]
    require(all(value.dtype in (FLOAT32, BOOL) for value in inputs))
    return inputs


def _create_arithmetic(op: str, left: Node, right: Node) -> Node:
    if op in ("add", "mul") and isinstance(left, Constant):
        left, right = right, left
    if op in ("add", "sub", "mul") and isinstance(right, Constant):
        scale, bias = {"add": (1, right.values), "sub": (1, -right.values), "mul": (right.values, 0)}[op]
        return create_affine(left, np.asarray(scale), np.asarray(bias))
    return create_elementwise(op, left, right)


def _lower_operator(op: str, operands: Operands, dtype: np.dtype = FLOAT32) -> View:
    return combine(partial(create_elementwise, op), _get_inputs(operands), dtype)


def _lower_arithmetic(op: str, operands: Operands) -> View:
    return combine(lambda *nodes: reduce(partial(_create_arithmetic, op), nodes), _get_inputs(operands))


def _lower_unary(function: Callable[[Node], Node], operands: Operands) -> View:
    return combine(function, _get_inputs(operands))


def _create_tanh(source: Node) -> Node:
    return create_affine(create_elementwise("sigmoid", create_affine(source, 2, 0)), 2, -1)


def _lower_leaky_relu(operands: Operands) -> View:
    slope = np.asarray(operands.attributes.get("alpha", 0.01))
    return combine(partial(create_elementwise, "prelu"), [*_get_inputs(operands), slope])


def _lower_clip(operands: Operands) -> View:
    view = operands.get_view()
    require(view.dtype == FLOAT32)
    for index, op in ((1, "max"), (2, "min")):
        if operands.has_input(index):
            view = combine(partial(create_elementwise, op), [view, operands.get_constant(index)])
    return view


def _lower_cast(operands: Operands) -> View:
    view, dtype = operands.get_view(), helper.tensor_dtype_to_np_dtype(operands.attributes["to"])
    require(dtype in _CAST_OPS)
    op = _CAST_OPS[dtype]
    return replace(view, node=create_elementwise(op, view.node) if op else view.node, dtype=dtype)


def get_quantization(operands: Operands) -> tuple[float, int]:
    """Return the scale and the zero point of a per-tensor uint8 QuantizeLinear or DequantizeLinear."""
    scale, zero_point = operands.get_constant(1), operands.get_constant(2)
    require(scale.size == 1 and scale.dtype == FLOAT32 and scale > 0 and zero_point.dtype == UINT8)
    return scale.item(), zero_point.item()


def _lower_quantize(operands: Operands) -> View:
    (scale, zero_point), view = get_quantization(operands), operands.get_view()
    source = view.node.inputs[0] if view.node.op == "relu" and not zero_point else view.node  # Saturation is a ReLU.
    saturated = create_elementwise("saturate", create_affine(source, 1 / scale, zero_point))
    return replace(view, node=create_elementwise("round", saturated), dtype=UINT8)


def _lower_dequantize(operands: Operands) -> View:
    (scale, zero_point), view = get_quantization(operands), operands.get_view()
    return replace(view, node=create_affine(view.node, scale, -zero_point * scale), dtype=FLOAT32)


def _lower_reduce_sum(operands: Operands) -> View:
    view, axes = operands.get_view(), operands.get_constant(1)
    require(axes.size == 1 and view.dtype == FLOAT32)
    axis, keeps_axis = axes.item() % view.channels.ndim, operands.attributes.get("keepdims", 1)
    require(axis not in view.axes and (keeps_axis or axis > max(view.axes)))
    indices = range(view.channels.shape[axis])
    terms = [view.with_channels(view.channels.take([index] if keeps_axis else index, axis)) for index in indices]
    return combine(lambda *nodes: reduce(partial(create_elementwise, "add"), nodes), terms)


RULES: dict[str, Rule] = {
    **{op: partial(_lower_arithmetic, op.lower()) for op in ("Add", "Sub", "Mul", "Div", "Min", "Max")},
    **{
        op: partial(_lower_operator, op.lower())
        for op in ("Relu", "PRelu", "Sigmoid", "Abs", "Floor", "Round", "Where")
    },
    "Greater": partial(_lower_operator, "greater", dtype=BOOL),
    "Neg": partial(_lower_unary, lambda source: create_affine(source, -1, 0)),
    "Tanh": partial(_lower_unary, _create_tanh),
    "LeakyRelu": _lower_leaky_relu,
    "Clip": _lower_clip,
    "Cast": _lower_cast,
    "QuantizeLinear": _lower_quantize,
    "DequantizeLinear": _lower_dequantize,
    "ReduceSum": _lower_reduce_sum,
}
