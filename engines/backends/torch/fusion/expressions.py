"""ONNX operators as expressions. A builder returns None for a form that it cannot fuse."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from engines.backends.torch.fusion.codegen import (
    C_TYPES,
    MAX_UNROLLED_SIZE,
    Dim,
    Emitter,
    Expression,
    Index,
    KernelWriter,
    Position,
    format_float,
)
from engines.backends.torch.operators import to_torch_dtype

_MAX_FILTER_TAPS = 128
"""Nonzero weights of a convolution that is written out as a sum, as color conversions are."""
_TEMPLATES = {
    "Abs": "fabsf({0})",
    "Add": "{0} + {1}",
    "Div": "{0} / {1}",
    "Floor": "floorf({0})",
    "Identity": "{0}",
    "Max": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "Min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}",
    "Relu": "{0} < 0 ? 0.0f : {0}",
    "Round": "rintf({0})",
    "Sigmoid": "1.0f / (1.0f + expf(-{0}))",
    "Sub": "{0} - {1}",
    "Tanh": "tanhf({0})",
}
"""Each propagates NaN, which the overflow check relies on."""


def wrap_tensor(tensor: torch.Tensor, is_static: Sequence[bool] | None = None) -> Expression:
    """Return `tensor` as an expression. By default, only the batch and channel axes of an image are static."""
    if is_static is None:
        is_static = [tensor.ndim == 4 and axis < 2 for axis in range(tensor.ndim)]
    dims = tuple(Dim(size, static or size == 1) for size, static in zip(tensor.shape, is_static, strict=True))
    return Expression(dims, tensor.dtype, tensor)


def resize_channels(x: Expression, count: int) -> Expression:
    """Return the first `count` channels of an image, with zeros where it has fewer."""

    def emit(writer: KernelWriter, position: Position) -> str:
        def read_channel(channel: int) -> str:
            return writer.read(x, _replace(position, 1, Index(channel))) if channel < x.shape[1] else "0.0f"

        return writer.select(position[1], count, read_channel)

    return _derive(x, _replace(x.dims, 1, Dim(count, True)), emit, has_branches=True)


def _map_elements(template: str, *operands: Expression, dtype: torch.dtype | None = None) -> Expression | None:
    if f"{{{len(operands) - 1}}}" not in template or not (dtype or operands[0].dtype.is_floating_point):
        return None
    rank = max(len(operand.dims) for operand in operands)
    aligned = [(Dim(1, True),) * (rank - len(operand.dims)) + operand.dims for operand in operands]
    dims = tuple(
        max(axis, key=lambda dim: (dim.size, dim.is_static, dim.factor)) for axis in zip(*aligned, strict=True)
    )
    if any(dim.size not in (1, result.size) for each in aligned for dim, result in zip(each, dims, strict=True)):
        return None  # torch reports the mismatch.

    def emit(writer: KernelWriter, position: Position) -> str:
        return template.format(*(writer.read(operand, position) for operand in operands))

    return Expression(dims, dtype or operands[0].dtype, operands=operands, emit=emit)


def _cast(x: Expression, *, to: int, saturate: int = 1) -> Expression | None:
    dtype = to_torch_dtype(to)
    template = {torch.uint8: "truncf({0})", torch.bool: "{0} != 0"}.get(dtype, "{0}")
    return _map_elements(template, x, dtype=dtype) if dtype in C_TYPES else None


def _clip(x: Expression, low: Expression | None = None, high: Expression | None = None) -> Expression | None:
    template = ""
    for bound, comparison in ((low, "<"), (high, ">")):
        if bound is not None:
            if bound.constant is None:
                return None
            literal = format_float(bound.constant.item())
            template += f"{{0}} {comparison} {literal} ? {literal} : "
    return _map_elements(template + "{0}", x)


def _transpose(x: Expression, *, perm: Sequence[int]) -> Expression:
    inverse = np.argsort(perm).tolist()
    dims = tuple(x.dims[axis] for axis in perm)
    return _derive(x, dims, lambda writer, position: writer.read(x, tuple(position[axis] for axis in inverse)))


def _unsqueeze(x: Expression, axes: Expression) -> Expression | None:
    if axes.constant is None or axes.constant.size != 1:
        return None
    axis = int(axes.constant.item()) % (len(x.dims) + 1)
    dims = (*x.dims[:axis], Dim(1, True), *x.dims[axis:])
    return _derive(x, dims, lambda writer, position: writer.read(x, position[:axis] + position[axis + 1 :]))


def _depth_to_space(x: Expression, *, blocksize: int, mode: str = "DCR") -> Expression | None:
    batch, channels, *sizes = x.dims
    color_count = channels.size // blocksize**2

    def emit(writer: KernelWriter, position: Position) -> str:
        (row, dy), (column, dx) = (writer.divide(index, blocksize) for index in position[2:])
        subpixel, color = dy * blocksize + dx, position[1]
        channel = subpixel * color_count + color if mode == "DCR" else color * blocksize**2 + subpixel
        return writer.read(x, (position[0], channel, row, column))

    dims = (batch, Dim(color_count, True), *(_scale_dim(dim, blocksize) for dim in sizes))
    return _derive(x, dims, emit) if channels.is_static else None


def _resize(
    x: Expression, roi: object = None, scales: Expression | None = None, sizes: object = None, **attributes: Any
) -> Expression | None:
    rule = [attributes.get(name) for name in ("mode", "coordinate_transformation_mode", "nearest_mode", "axes")]
    factors = None if scales is None else scales.constant
    if rule != ["nearest", "asymmetric", "floor", None] or factors is None or not factors.size or np.any(factors % 1):
        return None
    repeats = factors.astype(int).tolist()

    def emit(writer: KernelWriter, position: Position) -> str:
        return writer.read(x, tuple(writer.divide(*pair)[0] for pair in zip(position, repeats, strict=True)))

    return _derive(x, tuple(map(_scale_dim, x.dims, repeats)), emit)


def _pad_edges(x: Expression, pads: Expression, *rest: Expression | None, mode: str = "constant") -> Expression | None:
    if mode != "edge" or pads.constant is None or len(rest) > 1:
        return None
    amounts = pads.constant.reshape(2, -1).T.tolist()

    def emit(writer: KernelWriter, position: Position) -> str:
        for axis, (before, after) in enumerate(amounts):
            if before or after:
                clamped = f"min(max({position[axis] + -before}, 0), {writer.get_size(x, axis) + -1})"
                position = _replace(position, axis, Index.from_variable(writer.declare("int", clamped)))
        return writer.read(x, position)

    dims = (Dim(d.size + sum(pair), d.is_static) if any(pair) else d for d, pair in zip(x.dims, amounts, strict=True))
    return _derive(x, tuple(dims), emit)


def _gather(x: Expression, indices: Expression, *, axis: int = 0) -> Expression | None:
    axis %= len(x.dims)
    values = indices.constant
    if values is None or values.ndim != 1 or len(values) > MAX_UNROLLED_SIZE or not x.dims[axis].is_static:
        return None
    return _stack_slices(x, axis, [(x, index % x.shape[axis]) for index in values.tolist()])


def _concat(*parts: Expression, axis: int) -> Expression | None:
    axis %= len(parts[0].dims)
    if sum(part.shape[axis] for part in parts) > MAX_UNROLLED_SIZE or not all(p.dims[axis].is_static for p in parts):
        return None
    if len({_replace(part.shape, axis, 0) for part in parts}) > 1:
        return None  # torch reports the mismatch.
    return _stack_slices(parts[0], axis, [(part, index) for part in parts for index in range(part.shape[axis])])


def _stack_slices(first: Expression, axis: int, slices: Sequence[tuple[Expression, int]]) -> Expression:
    def emit(writer: KernelWriter, position: Position) -> str:
        def read_slice(case: int) -> str:
            source, index = slices[case]
            return writer.read(source, _replace(position, axis, Index(index)))

        return writer.select(position[axis], len(slices), read_slice)

    dims, operands = _replace(first.dims, axis, Dim(len(slices), True)), tuple(source for source, _ in slices)
    return Expression(dims, first.dtype, operands=operands, emit=emit, has_branches=True)


def _sum_last_axis(x: Expression, axes: Expression | None = None, *, keepdims: int = 1, **_: int) -> Expression | None:
    if axes is None or axes.constant is None or axes.constant.tolist() != [len(x.dims) - 1] or keepdims:
        return None

    def emit(writer: KernelWriter, position: Position) -> str:
        return " + ".join(writer.read(x, (*position, Index(index))) for index in range(x.shape[-1]))

    return _derive(x, x.dims[:-1], emit) if x.dims[-1].is_static and x.shape[-1] <= 4 else None


def _convolve_sparse(
    x: Expression, weight: Expression, bias: Expression | None = None, **attributes: Any
) -> Expression | None:
    filters, biases = weight.constant, np.zeros(weight.shape[0]) if bias is None else bias.constant
    strides = attributes.pop("strides", (1, 1))
    if filters is None or biases is None or attributes or filters.ndim != 4 or len(filters) > MAX_UNROLLED_SIZE:
        return None
    if np.count_nonzero(filters) > _MAX_FILTER_TAPS or filters.shape[1] != x.shape[1]:
        return None

    def emit(writer: KernelWriter, position: Position) -> str:
        row, column = position[2] * strides[0], position[3] * strides[1]

        def sum_taps(output: int) -> str:
            terms = [format_float(biases[output])]
            for channel, dy, dx in np.argwhere(filters[output]).tolist():
                value = writer.read(x, (position[0], Index(channel), row + dy, column + dx))
                terms.append(f"{format_float(filters[output, channel, dy, dx])} * {value}")
            return " + ".join(terms)

        return writer.select(position[1], len(filters), sum_taps)

    axes = zip(x.dims[2:], filters.shape[2:], strides, strict=True)
    sizes = [dim if k == s == 1 else Dim((dim.size - k) // s + 1, dim.is_static) for dim, k, s in axes]
    return _derive(x, (x.dims[0], Dim(len(filters), True), *sizes), emit, has_branches=True)


def _derive(x: Expression, dims: tuple[Dim, ...], emit: Emitter, *, has_branches: bool = False) -> Expression:
    return Expression(dims, x.dtype, operands=(x,), emit=emit, has_branches=has_branches)


def _scale_dim(dim: Dim, factor: int) -> Dim:
    return Dim(dim.size * factor, dim.is_static, 1 if dim.is_static else dim.factor * factor)


def _replace[Item](items: tuple[Item, ...], index: int, item: Item) -> tuple[Item, ...]:
    return (*items[:index], item, *items[index + 1 :])


BUILDERS: dict[str, Callable[..., Expression | None]] = {
    **{op_type: partial(_map_elements, template) for op_type, template in _TEMPLATES.items()},
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "Conv": _convolve_sparse,
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "Greater": partial(_map_elements, "{0} > {1}", dtype=torch.bool),
    "LeakyRelu": lambda x, *, alpha=0.01: _map_elements(f"{{0}} < 0 ? {{0}} * {format_float(alpha)} : {{0}}", x),
    "Pad": _pad_edges,
    "ReduceSum": _sum_last_axis,
    "Resize": _resize,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Where": lambda mask, x, y: _map_elements("{0} != 0 ? {1} : {2}", mask, x, y, dtype=x.dtype),
}
