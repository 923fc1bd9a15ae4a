"""Rewrites that eliminate whole passes over the largest tensors. OpenVINO and ONNX Runtime do not find them.

They edit the protobuf directly: importing `onnx_ir` would add about 0.4 s to each start.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engines.graph.proto import get_attributes, iterate_node_inputs, set_repeated_field

_DATA_MOVEMENT_OPS = ("Transpose", "Gather", "DepthToSpace", "Concat")


def optimize_for_cpu(graph: onnx.GraphProto, *, fuse_bytes: bool = True) -> None:
    """Rewrite `graph` in place. A uint8 output must be a cast of rounded and clipped values, as TensorRT also requires.

    With `fuse_bytes`, the last arithmetic node before that cast may write uint8 itself.
    """
    editor = GraphEditor(graph)
    outputs = {editor.resolve_identity(value.name) for value in graph.output}
    has_fp16 = any(_is_cast_to(node, onnx.TensorProto.FLOAT16) for node in graph.node)
    for node in list(graph.node):
        if node.op_type == "SpaceToDepth":
            _cancel_shuffle(editor, node)
        elif node.op_type == "Conv":
            _convolve_before_shuffle(editor, node)
        elif node.op_type == "Add" and not has_fp16:
            _add_before_shuffle(editor, node)
        elif _is_cast_to(node, onnx.TensorProto.UINT8) and node.output[0] in outputs:
            editor.replace_with_identity(node, _hoist_uint8_cast(editor, node.input[0], 1.0, fuse_bytes))
        editor.keep_node(node)
    editor.commit()


class GraphEditor:
    """Collects the new node list of a graph, in topological order."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._nodes: list[onnx.NodeProto] = []
        self._producers = {name: node for node in graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}

    def resolve_identity(self, name: str) -> str:
        """Return the tensor of which `name` is a copy through Identity nodes."""
        while name in self._producers and self._producers[name].op_type == "Identity":
            name = self._producers[name].input[0]
        return name

    def get_producer(self, name: str) -> onnx.NodeProto:
        """Return the node that computes `name`, skipping Identity nodes; an empty node if there is none."""
        return self._producers.get(self.resolve_identity(name)) or onnx.NodeProto()

    def get_constant(self, name: str) -> np.ndarray | None:
        """Return the value of an initializer, or `None` for any other tensor."""
        return numpy_helper.to_array(self._initializers[name]) if name in self._initializers else None

    def add_node(self, op_type: str, *operands: str | np.ndarray | np.generic, **attributes: object) -> str:
        """Append a new node, and return the name of its output. An operand that is not a name becomes a constant."""
        output, inputs = f"rewritten_{len(self._nodes)}", []
        for index, operand in enumerate(operands):
            inputs.append(operand if isinstance(operand, str) else f"{output}.{index}")
            if not isinstance(operand, str):
                self._graph.initializer.append(numpy_helper.from_array(np.asarray(operand), inputs[-1]))
        self._producers[output] = helper.make_node(op_type, inputs, [output], **attributes)  # type: ignore[arg-type]
        self.keep_node(self._producers[output])
        return output

    def keep_node(self, node: onnx.NodeProto) -> None:
        """Append an existing node."""
        self._nodes.append(node)

    def replace_with_identity(self, node: onnx.NodeProto, source: str) -> None:
        """Make `node` copy the tensor `source`."""
        node.CopyFrom(helper.make_node("Identity", [source], node.output))

    def commit(self) -> None:
        """Write the nodes to the graph, without the nodes and initializers that no output needs."""
        live_names, live_nodes = {value.name for value in self._graph.output}, []
        for node in reversed(self._nodes):
            if live_names.intersection(node.output):
                live_names.update(iterate_node_inputs(node))
                live_nodes.append(node)
        set_repeated_field(self._graph.node, reversed(live_nodes))
        initializers = self._graph.initializer
        set_repeated_field(initializers, (tensor for tensor in initializers if tensor.name in live_names))


def expand_block_filters(filters: np.ndarray, block_size: int) -> np.ndarray:
    """Return the 1×1 filters on sub-pixel channels that equal square `filters`, strided by their size, on pixels."""
    output_count, input_count, kernel_size, _ = filters.shape
    identity = np.eye(block_size // kernel_size, dtype=filters.dtype)
    expanded = np.einsum("ya,xb,oipq->yxoapbqi", identity, identity, filters)
    return expanded.reshape(identity.size * output_count, block_size**2 * input_count, 1, 1)


def _is_cast_to(node: onnx.NodeProto, element_type: int) -> bool:
    return node.op_type == "Cast" and get_attributes(node)["to"] == element_type


def _find_input_shuffle(editor: GraphEditor, node: onnx.NodeProto) -> tuple[str, int]:
    """Return the input and the block size of the DepthToSpace that feeds `node`. The size is 0 if none does."""
    producer = editor.get_producer(node.input[0])
    if producer.op_type != "DepthToSpace" or get_attributes(producer).get("mode", b"DCR") != b"DCR":
        return "", 0
    return producer.input[0], get_attributes(producer)["blocksize"]


def _cancel_shuffle(editor: GraphEditor, node: onnx.NodeProto) -> None:
    subpixels, block_size = _find_input_shuffle(editor, node)
    if block_size == get_attributes(node)["blocksize"]:
        editor.replace_with_identity(node, subpixels)


def _convolve_before_shuffle(editor: GraphEditor, node: onnx.NodeProto) -> None:
    """A filter that stays within one block, as a color conversion does, can work on the sub-pixel channels."""
    subpixels, block_size = _find_input_shuffle(editor, node)
    if not block_size or (filters := editor.get_constant(node.input[1])) is None:
        return
    height, width = filters.shape[2:]
    biases = [editor.get_constant(name) for name in node.input[2:]]
    is_block_filter = {"strides": [1, 1]} | get_attributes(node) == {"strides": [height, width]} and height == width
    if is_block_filter and block_size % height == 0 and all(bias is not None for bias in biases):
        remaining_size = block_size // height
        tiled_biases = (np.tile(bias, remaining_size**2) for bias in biases if bias is not None)
        result = editor.add_node("Conv", subpixels, expand_block_filters(filters, block_size), *tiled_biases)
        if remaining_size > 1:
            result = editor.add_node("DepthToSpace", result, blocksize=remaining_size)
        editor.replace_with_identity(node, result)


def _add_before_shuffle(editor: GraphEditor, node: onnx.NodeProto) -> None:
    """Real-ESRGAN's Compact adds repeated pixels to its shuffled output. Adding repeated channels is equivalent."""
    shuffle, resize = sorted(map(editor.get_producer, node.input), key=lambda producer: producer.op_type)
    if (shuffle.op_type, resize.op_type) != ("DepthToSpace", "Resize") or len(resize.input) != 3:
        return
    block_size, scales = get_attributes(shuffle)["blocksize"], editor.get_constant(resize.input[2])
    modes = [get_attributes(resize).get(key) for key in ("mode", "coordinate_transformation_mode", "nearest_mode")]
    if modes != [b"nearest", b"asymmetric", b"floor"] or scales is None or scales.tolist() != [1, 1, *[block_size] * 2]:
        return
    conv = editor.get_producer(shuffle.input[0])
    names = [conv.input[1], *editor.get_producer(conv.input[1]).input[:1]] if conv.op_type == "Conv" else []
    filters = next((value for name in names if (value := editor.get_constant(name)) is not None), None)
    if filters is not None and get_attributes(shuffle).get("mode") == b"CRD":
        repeat = np.eye(len(filters) // block_size**2, dtype=np.float32).repeat(block_size**2, axis=0)[..., None, None]
        subpixels = editor.add_node("Add", shuffle.input[0], editor.add_node("Conv", resize.input[0], repeat))
        editor.replace_with_identity(node, editor.add_node("DepthToSpace", subpixels, **get_attributes(shuffle)))


def _hoist_uint8_cast(editor: GraphEditor, name: str, gain: float, fuse_bytes: bool) -> str:
    """Return `gain` × the tensor as uint8, cast before any data movement, which is four times cheaper on bytes."""
    node = editor.get_producer(name)
    operands = [None if (value := editor.get_constant(source)) is None else value.tolist() for source in node.input[1:]]
    if node.op_type in _DATA_MOVEMENT_OPS:
        data_count = len(node.input) if node.op_type == "Concat" else 1
        inputs = [_hoist_uint8_cast(editor, source, gain, fuse_bytes) for source in node.input[:data_count]]
        return editor.add_node(node.op_type, *inputs, *node.input[data_count:], **get_attributes(node))
    is_saturating_clip = node.op_type == "Clip" and operands == [0, 255 / gain]
    if is_saturating_clip or (gain == 1 and node.op_type == "Round"):
        return _hoist_uint8_cast(editor, node.input[0], gain, fuse_bytes)
    if node.op_type == "Mul" and isinstance(factor := operands[0], float) and factor > 0:
        return _hoist_uint8_cast(editor, node.input[0], gain * factor, fuse_bytes)
    if fuse_bytes:
        return editor.add_node("QuantizeLinear", name, np.float32(1 / gain), np.uint8(0))
    clipped = editor.add_node("Clip", editor.add_node("Mul", name, np.float32(gain)), np.float32(0), np.float32(255))
    return editor.add_node("Cast", editor.add_node("Round", clipped), to=onnx.TensorProto.UINT8)
