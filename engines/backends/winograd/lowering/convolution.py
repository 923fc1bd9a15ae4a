"""Rules for convolutions and pooling."""

from contextlib import suppress
from functools import partial, reduce

import numpy as np

from engines.backends.winograd.dataflow import (
    Node,
    Padding,
    create_affine,
    create_convolution,
    create_elementwise,
    create_select,
    is_winograd_shape,
)
from engines.backends.winograd.lowering.elementwise import get_quantization
from engines.backends.winograd.lowering.operands import Operands, Rule, UnsupportedNodeError, require
from engines.backends.winograd.views import FLOAT32, View, create_view
from engines.backends.winograd.weight_packing import INTEGER_GAIN, fits_integer_kernel

_MAX_SPARSE_CHANNELS = 4
"""Grouped convolutions and pooling run as dense convolutions, which is wasteful for more channels than an image has."""
_MAX_KERNEL_SIZE = 17


def _lower_convolution(operands: Operands) -> View:
    filters, attributes = _get_dense_filters(operands), operands.attributes
    bias = operands.get_constant(2, np.zeros(len(filters)))
    require(attributes.get("auto_pad", b"NOTSET") == b"NOTSET")
    pads, strides = list(attributes.get("pads", [0] * 4)), tuple(attributes.get("strides", (1, 1)))
    if filters.shape[2:] == strides and not any(pads):
        return _lower_block_convolution(operands, filters, bias)

    require(strides == (1, 1) and all(side % 2 and side <= _MAX_KERNEL_SIZE for side in filters.shape[2:]))
    radii = [side // 2 for side in filters.shape[2:]]
    source_name, padding = (operands.node.input[0], Padding()) if pads == radii * 2 else _match_pad(operands, radii)
    is_winograd = is_winograd_shape(filters.shape)
    if is_winograd and pads == radii * 2:
        with suppress(UnsupportedNodeError):
            return _lower_integer_convolution(operands, filters.shape, bias)
    source = _get_source(operands, source_name, filters.shape[1], is_worth_import=is_winograd)
    return create_view(_add_bias(create_convolution(source, filters, padding), bias), (1, len(filters), 1, 1))


def _get_source(operands: Operands, name: str, channel_count: int, *, is_worth_import: bool = False) -> Node:
    (view,) = operands.get_views([name], block_size=(1, 1), is_worth_import=is_worth_import)
    require(view.is_nchw and view.channels.size == channel_count)
    return view.materialize().node


def _get_dense_filters(operands: Operands) -> np.ndarray:
    """Return the filters of an equal convolution without groups or dilation."""
    filters, group_count = operands.get_constant(1), operands.attributes.get("group", 1)
    require(filters.ndim == 4 and filters.dtype == FLOAT32)
    output_count, input_count, height, width = filters.shape
    dilation_y, dilation_x = operands.attributes.get("dilations", (1, 1))
    if group_count == dilation_y == dilation_x == 1:
        return filters
    require(group_count == 1 or group_count * input_count <= _MAX_SPARSE_CHANNELS)
    size = (height - 1) * dilation_y + 1, (width - 1) * dilation_x + 1
    dense = np.zeros((group_count, output_count // group_count, group_count, input_count, *size), FLOAT32)
    for group, group_filters in enumerate(np.split(filters, group_count)):
        dense[group, :, group, :, ::dilation_y, ::dilation_x] = group_filters
    return dense.reshape(output_count, -1, *size)


def _match_pad(operands: Operands, radii: list[int]) -> tuple[str, Padding]:
    """Return the input and the mode of the Pad node that makes an unpadded convolution keep the size."""
    pad = operands.get_producer(0)
    require(pad.node.op_type == "Pad" and not pad.has_input(3) and not any(operands.attributes.get("pads", ())))
    require(pad.get_constant(1).tolist() == [0, 0, *radii] * 2)
    mode = pad.attributes.get("mode", b"constant")
    require(mode == b"edge" or (mode == b"constant" and not pad.get_constant(2, 0).any()))
    return pad.node.input[0], Padding(is_edge=mode == b"edge")


def _add_bias(node: Node, bias: np.ndarray) -> Node:
    return create_affine(node, 1, bias) if bias.any() else node


def _lower_integer_convolution(operands: Operands, filter_shape: tuple[int, ...], bias: np.ndarray) -> View:
    activations, weights = operands.get_producer(0), operands.get_producer(1)
    require(activations.node.op_type == weights.node.op_type == "DequantizeLinear")
    scale, zero_point = get_quantization(activations)
    filters, filter_scales = weights.get_constant(0), weights.get_constant(1)
    require(filters.dtype == np.int8 and filters.shape == filter_shape and fits_integer_kernel(filters))
    require(not weights.get_constant(2).any() and (filter_scales.size == 1 or weights.attributes.get("axis") == 0))

    levels = _get_source(operands, activations.node.input[0], filter_shape[1], is_worth_import=True)
    is_saturated = levels.op == "round" and levels.inputs[0].op == "saturate"
    source = levels.inputs[0] if is_saturated else create_elementwise("saturate", levels)
    sums = create_convolution(source, filters, Padding(fill_value=zero_point))
    scales = scale * filter_scales.astype(np.float64)
    offsets = bias - zero_point * scales * filters.sum(axis=(1, 2, 3))
    return create_view(create_affine(sums, scales / INTEGER_GAIN, offsets), (1, len(filters), 1, 1))


def _lower_block_convolution(operands: Operands, filters: np.ndarray, bias: np.ndarray) -> View:
    """A filter that stays within a block is a 1×1 convolution of the sub-pixel channels."""
    output_count, input_count, filter_height, filter_width = filters.shape
    if max(output_count, input_count) <= _MAX_SPARSE_CHANNELS:
        view = operands.get_view(block_multiple=int(np.lcm(filter_height, filter_width)))
    else:  # A strided layer of a network may drop a last row, which no block can represent.
        require(filter_height == filter_width == 1)
        (view,) = operands.get_views(operands.node.input[:1], block_size=(1, 1))
    require(view.is_nchw and view.channels.shape[1] == input_count)
    height, width = view.block_size[0] // filter_height, view.block_size[1] // filter_width
    windows = view.channels.reshape(input_count, height, filter_height, width, filter_width)
    matrix = np.zeros((height, width, output_count, view.node.channel_count), FLOAT32)
    for row, column in np.ndindex(height, width):
        np.add.at(matrix[row, column].T, windows[:, row, :, column].ravel(), filters.reshape(output_count, -1).T)
    sums = create_convolution(view.node, matrix.reshape(-1, view.node.channel_count, 1, 1), Padding())
    return create_view(_add_bias(sums, np.tile(bias, height * width)), (1, output_count, height, width))


def _lower_max_pool(operands: Operands) -> View:
    """A 3×3 pool of one channel. A convolution gathers the window, and edge padding leaves its maximum unchanged."""
    defaults = {"strides": [1, 1], "dilations": [1, 1]}
    require(defaults | operands.attributes == defaults | {"kernel_shape": [3, 3], "pads": [1] * 4})
    source = _get_source(operands, operands.node.input[0], 1)
    window = create_convolution(source, np.eye(9, dtype=FLOAT32).reshape(9, 1, 3, 3), Padding(is_edge=True))
    taps = (create_select((window,), np.array([tap])) for tap in range(9))
    return create_view(reduce(partial(create_elementwise, "max"), taps), (1, 1, 1, 1))


RULES: dict[str, Rule] = {"Conv": _lower_convolution, "MaxPool": _lower_max_pool}
