"""Moves `DepthToSpace` toward a graph's outputs, so that the nodes it passes compute on sub-pixel channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from engines.graph.rewrite import expand_block_filters

_ELEMENTWISE = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Floor", "LeakyRelu", "Max", "Min", "Mul", "Neg", "Relu", "Round"),
    *("Sigmoid", "Sub", "Tanh"),
)
_NEAREST_RESIZE = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@dataclass(frozen=True)
class _Subpixels:
    """The input of a `DepthToSpace` in DCR mode, whose channels are ordered by row, column and color."""

    value: ir.Value
    block_size: int
    color_count: int


def sink_depth_to_space(graph: ir.Graph) -> None:
    """Rewrite `graph` in place. It needs inferred shapes, and leaves the replaced nodes for dead-node removal."""
    for node in list(graph):
        if rewrite := _REWRITES.get(node.op_type):
            rewrite(node)


def _convert_to_dcr(node: ir.Node) -> None:
    """Reorder the filters of the convolution before a `DepthToSpace` in CRD mode, which PyTorch exports."""
    conv, block_size = _get_producer(node.inputs[0], "Conv"), node.attributes["blocksize"].as_int()
    if conv is None or _get_attributes(node).get("mode") != "CRD" or len(conv.outputs[0].uses()) > 1:
        return
    constants = _get_conv_constants(conv)
    if constants and _get_attributes(conv).get("group", 1) == 1 and not conv.outputs[0].is_graph_output():
        order = np.arange(len(constants[0])).reshape(-1, block_size**2).T.ravel()
        reordered = _insert_node(node, "Conv", [conv.inputs[0], *(c[order] for c in constants)], _get_attributes(conv))
        _replace_node(node, _Subpixels(reordered, block_size, len(order) // block_size**2))


def _sink_elementwise(node: ir.Node) -> None:
    images = [value for value in node.inputs if value is not None and not _is_scalar(value)]
    first = next(filter(None, map(_get_subpixels, images)), None)
    if first is None or node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return
    replacements = {}
    for image in images:
        subpixels = _get_subpixels(image) or _convert_nearest_resize(node, image, first.block_size)
        if subpixels is None or (subpixels.block_size, subpixels.color_count) != (first.block_size, first.color_count):
            return
        replacements[image] = subpixels.value
    operands = [None if value is None else replacements.get(value, value) for value in node.inputs]
    result = _insert_node(node, node.op_type, operands, _get_attributes(node))
    _replace_node(node, _Subpixels(result, first.block_size, first.color_count))


def _sink_gather(node: ir.Node) -> None:
    source, indices = _get_subpixels(node.inputs[0]), _get_constant(node.inputs[1])
    if source and indices is not None and indices.ndim == 1 and _get_attributes(node).get("axis") == 1:
        channels = np.arange(source.block_size**2 * source.color_count).reshape(-1, source.color_count)[:, indices]
        result = _insert_node(node, "Gather", [source.value, channels.ravel()], {"axis": 1})
        _replace_node(node, _Subpixels(result, source.block_size, len(indices)))


def _sink_conv(node: ir.Node) -> None:
    """A color conversion reads within one block. A wider layer would grow by the block's area, so it stays."""
    source, constants, attributes = _get_subpixels(node.inputs[0]), _get_conv_constants(node), _get_attributes(node)
    if source is None or not constants or source.color_count > 4:
        return
    filters, *biases = constants
    kernel_size = filters.shape[2]
    strides = tuple(attributes.pop("strides", (1, 1)))
    if attributes or {*strides, filters.shape[3]} != {kernel_size} or source.block_size % kernel_size:
        return
    block_size = source.block_size // kernel_size
    expanded = [expand_block_filters(filters, source.block_size), *(np.tile(bias, block_size**2) for bias in biases)]
    _replace_node(node, _Subpixels(_insert_node(node, "Conv", [source.value, *expanded]), block_size, len(filters)))


def _sink_sum(node: ir.Node) -> None:
    source, has_axes = _get_subpixels(node.inputs[0]), len(node.inputs) > 1
    if source and not has_axes and not _get_attributes(node).get("noop_with_empty_axes"):
        node.replace_input_with(0, source.value)


def _cancel_space_to_depth(node: ir.Node) -> None:
    source = _get_subpixels(node.inputs[0])
    if source and source.block_size == node.attributes["blocksize"].as_int() and not node.outputs[0].is_graph_output():
        node.outputs[0].replace_all_uses_with(source.value)


_REWRITES: dict[str, Callable[[ir.Node], None]] = dict.fromkeys(_ELEMENTWISE, _sink_elementwise) | {
    "Conv": _sink_conv,
    "DepthToSpace": _convert_to_dcr,
    "Gather": _sink_gather,
    "ReduceSum": _sink_sum,
    "SpaceToDepth": _cancel_space_to_depth,
}


def _get_subpixels(value: ir.Value | None) -> _Subpixels | None:
    node, color_count = _get_producer(value, "DepthToSpace"), _get_channel_count(value)
    if node is None or node.inputs[0] is None or not color_count or _get_attributes(node).get("mode", "DCR") != "DCR":
        return None
    return _Subpixels(node.inputs[0], node.attributes["blocksize"].as_int(), color_count)


def _convert_nearest_resize(consumer: ir.Node, value: ir.Value, block_size: int) -> _Subpixels | None:
    """Express repeated pixels, which Real-ESRGAN Compact adds to its output, as repeated channels."""
    resize = _get_producer(value, "Resize")
    if resize is None or len(resize.inputs) != 3 or not _NEAREST_RESIZE.items() <= _get_attributes(resize).items():
        return None
    scales, color_count = _get_constant(resize.inputs[2]), _get_channel_count(resize.inputs[0])
    if scales is None or scales.tolist() != [1, 1, block_size, block_size] or not color_count:
        return None
    channels = np.tile(np.arange(color_count), block_size**2)
    repeated = _insert_node(consumer, "Gather", [resize.inputs[0], channels], {"axis": 1})
    repeated.type = value.type
    return _Subpixels(repeated, block_size, color_count)


def _insert_node(
    anchor: ir.Node,
    op_type: str,
    operands: Sequence[ir.Value | np.ndarray | None],
    attributes: dict[str, Any] | None = None,
) -> ir.Value:
    """Insert a node before `anchor`, and return its output, which has the dtype of the anchor's."""
    graph = anchor.graph
    assert graph is not None
    inputs = []
    for operand in operands:
        if isinstance(operand, np.ndarray):
            operand = ir.val(f"subpixel.constant_{len(graph.initializers)}", const_value=ir.tensor(operand))
            graph.register_initializer(operand)
        inputs.append(operand)
    node = ir.node(op_type, inputs, attributes)
    node.outputs[0].type = anchor.outputs[0].type
    anchor.prepend(node)
    return node.outputs[0]


def _replace_node(node: ir.Node, subpixels: _Subpixels) -> None:
    original, result = node.outputs[0], subpixels.value
    if subpixels.block_size > 1:
        result = _insert_node(node, "DepthToSpace", [result], {"blocksize": subpixels.block_size})
    result.shape = ir.Shape([None, subpixels.color_count, None, None])
    result.name, original.name = original.name, result.name
    original.replace_all_uses_with(result, replace_graph_outputs=True)


def _get_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def _get_attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _get_constant(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def _get_conv_constants(conv: ir.Node) -> list[np.ndarray]:
    """Return the filters and any bias, or an empty list unless all are constant."""
    operands = [value for value in conv.inputs[1:] if value is not None]
    constants = [constant for value in operands if (constant := _get_constant(value)) is not None]
    return constants if len(constants) == len(operands) else []


def _get_channel_count(value: ir.Value | None) -> int | None:
    shape = None if value is None else value.shape
    return count if shape is not None and len(shape) == 4 and isinstance(count := shape[1], int) else None


def _is_scalar(value: ir.Value) -> bool:
    shape = value.shape if value.const_value is None else value.const_value.shape
    return shape is not None and len(shape) <= 4 and all(dim == 1 for dim in shape)
