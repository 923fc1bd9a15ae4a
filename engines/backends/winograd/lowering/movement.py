"""Rules for the operators that move values and change none."""

from dataclasses import replace

import numpy as np

from engines.backends.winograd.dataflow import create_select
from engines.backends.winograd.lowering.operands import Operands, Rule, require
from engines.backends.winograd.views import View, create_view, flatten_block

_NEAREST_MODES = {
    (b"asymmetric", b"floor"),
    (b"half_pixel", b"round_prefer_floor"),
    (b"half_pixel", b"round_prefer_ceil"),
}
"""The coordinate transformations and roundings with which an integer scale repeats each pixel."""


def _resolve_channel_axis(view: View, axis: int) -> int:
    axis %= view.channels.ndim
    require(axis not in view.axes)
    return axis


def _lower_transpose(operands: Operands) -> View:
    require("perm" in operands.attributes)
    view = operands.get_view().transpose(operands.attributes["perm"])
    require(view.axes[0] < view.axes[1])
    return view


def _lower_unsqueeze(operands: Operands) -> View:
    view, axes = operands.get_view(), operands.get_constant(1)
    require(axes.size == 1)
    axis = axes.item() % (view.channels.ndim + 1)
    height_axis, width_axis = (spatial + (spatial >= axis) for spatial in view.axes)
    return replace(view, channels=np.expand_dims(view.channels, axis), axes=(height_axis, width_axis))


def _lower_gather(operands: Operands) -> View:
    view, indices = operands.get_view(), operands.get_constant(1)
    require(indices.ndim == 1 and indices.size)
    return view.with_channels(
        view.channels.take(indices, _resolve_channel_axis(view, operands.attributes.get("axis", 0)))
    )


def _lower_slice(operands: Operands) -> View:
    view, starts, stops = operands.get_view(), operands.get_constant(1), operands.get_constant(2)
    axes, steps = operands.get_constant(3, np.arange(len(starts))), operands.get_constant(4, np.ones_like(starts))
    slices = [slice(None)] * view.channels.ndim
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        slices[_resolve_channel_axis(view, int(axis))] = slice(start, stop, step)
    channels = view.channels[tuple(slices)]
    require(channels.size and steps.min() > 0)
    return view.with_channels(channels)


def _lower_concat(operands: Operands) -> View:
    views = operands.get_views(operands.node.input)
    first = views[0]
    require(all(view.axes == first.axes for view in views))
    offsets = np.cumsum([0, *(view.node.channel_count for view in views[:-1])])
    parts = [view.channels + offset for view, offset in zip(views, offsets, strict=True)]
    channels = np.concatenate(parts, _resolve_channel_axis(first, operands.attributes["axis"]))
    node = create_select(tuple(view.node for view in views), flatten_block(channels, first.axes))
    return create_view(node, channels.shape, first.axes, first.dtype)


def _lower_depth_to_space(operands: Operands) -> View:
    view, size = operands.get_view(), operands.attributes["blocksize"]
    require(view.is_nchw)
    height, width = view.block_size
    if operands.attributes.get("mode", b"DCR") == b"DCR":
        channels = view.channels.reshape(size, size, -1, height, width).transpose(2, 3, 0, 4, 1)
    else:
        channels = view.channels.reshape(-1, size, size, height, width).transpose(0, 3, 1, 4, 2)
    return view.with_channels(channels.reshape(1, -1, height * size, width * size))


def _lower_space_to_depth(operands: Operands) -> View:
    size = operands.attributes["blocksize"]
    view = operands.get_view(block_multiple=size)
    require(view.is_nchw and operands.attributes.get("mode", b"DCR") == b"DCR")
    height, width = (side // size for side in view.block_size)
    channels = view.channels.reshape(-1, height, size, width, size).transpose(2, 4, 0, 1, 3)
    return view.with_channels(channels.reshape(1, -1, height, width))


def _lower_resize(operands: Operands) -> View:
    attributes, scales = operands.attributes, operands.get_constant(2)
    transformation = attributes.get("coordinate_transformation_mode", b"half_pixel")
    require((transformation, attributes.get("nearest_mode", b"round_prefer_floor")) in _NEAREST_MODES)
    require(attributes.get("mode", b"nearest") == b"nearest" and "axes" not in attributes)
    require(scales.shape == (4,) and (scales % 1 == 0).all() and (scales[:2] == 1).all())
    view = operands.get_view()
    require(view.is_nchw)
    return view.with_channels(view.channels.repeat(int(scales[2]), axis=2).repeat(int(scales[3]), axis=3))


RULES: dict[str, Rule] = {
    "Identity": Operands.get_view,
    "Transpose": _lower_transpose,
    "Unsqueeze": _lower_unsqueeze,
    "Gather": _lower_gather,
    "Slice": _lower_slice,
    "Concat": _lower_concat,
    "DepthToSpace": _lower_depth_to_space,
    "SpaceToDepth": _lower_space_to_depth,
    "Resize": _lower_resize,
}
