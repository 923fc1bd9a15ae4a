"""Cuts a graph into segments for the kernels and segments for OpenVINO, which exchange arrays."""

import math
from dataclasses import dataclass, field

import onnx
from onnx import helper, numpy_helper

from engines.backends.winograd.assignment import (
    EXCHANGE_SUFFIX,
    TO_NCHW,
    TO_NHWC,
    Assignment,
    KernelSegment,
)
from engines.backends.winograd.dataflow import ArrayAccess, Convolution, sort_nodes
from engines.backends.winograd.onnx_graph import OnnxGraph
from engines.backends.winograd.views import write_array
from engines.errors import BackendError
from engines.graph.rewrite import optimize_for_cpu
from engines.graph.tensor_spec import to_onnx_dtype

_MIN_WINOGRAD_FRACTION = 0.6
"""Of all multiplications. Below it, the rest of the graph loses more by FP32 and by the cuts than Winograd saves."""
_MACS_PER_EXCHANGED_ELEMENT = 300
"""Winograd must take this many multiplications to pay for moving one element to or from OpenVINO."""


@dataclass(eq=False)
class _FallbackSegment:
    level: int
    inputs: dict[str, str] = field(default_factory=dict)
    """The name of the array that holds each tensor."""
    outputs: set[str] = field(default_factory=set)
    """Array names."""
    tensors: set[str] = field(default_factory=set)
    """Those that it computes, or holds as constants."""


class Partition:
    """The segments that compute the outputs of a graph. A node that no output needs is dropped.

    Raises:
        BackendError: The type of a tensor between two segments cannot be inferred.
    """

    def __init__(self, graph: OnnxGraph) -> None:
        self._graph, self._assignment = graph, Assignment(graph)
        self._kernel_segments: dict[KernelSegment, None] = {}
        self._fallback_segments: dict[int, _FallbackSegment] = {}
        self._pending_arrays = [value.name for value in graph.model.graph.output]
        produced_arrays = set(graph.probe_shapes)
        while self._pending_arrays:
            if (array_name := self._pending_arrays.pop(0)) not in produced_arrays:
                produced_arrays.add(array_name)
                self._produce_array(array_name)
        segments: list[KernelSegment | _FallbackSegment] = [*self._kernel_segments, *self._fallback_segments.values()]
        self.segments = [
            segment if isinstance(segment, KernelSegment) else self._build_fallback_model(segment)
            for segment in sorted(segments, key=lambda segment: segment.level)
        ]
        """In execution order."""

    @property
    def fallback_models(self) -> list[onnx.ModelProto]:
        """The segments for OpenVINO."""
        return [segment for segment in self.segments if isinstance(segment, onnx.ModelProto)]

    def is_profitable(self) -> bool:
        """Return whether the segments are likely to be faster than the whole graph on OpenVINO."""
        winograd_mac_count = other_mac_count = 0.0
        for segment in self._kernel_segments:
            for node in sort_nodes(segment.writes):
                if isinstance(node, Convolution) and node.is_winograd:
                    winograd_mac_count += node.filters.size * math.prod(segment.probe_size)
                elif isinstance(node, Convolution):
                    other_mac_count += node.filters.size * math.prod(segment.probe_size)
        exchanged_count = 0
        for model in self.fallback_models:
            other_mac_count += sum(map(self._count_macs, model.graph.node))
            for value in (*model.graph.input, *model.graph.output):
                if value.name.endswith(EXCHANGE_SUFFIX):
                    geometry = self._assignment.get_geometry(value.name.removesuffix(EXCHANGE_SUFFIX))
                    exchanged_count += math.prod(geometry.shape)
        threshold = _MIN_WINOGRAD_FRACTION * (winograd_mac_count + other_mac_count)
        return winograd_mac_count > max(threshold, _MACS_PER_EXCHANGED_ELEMENT * exchanged_count)

    def _count_macs(self, node: onnx.NodeProto) -> float:
        if node.op_type not in ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention"):
            return 0
        source, weights, result = (self._graph.get_probe_shape(name) for name in (*node.input[:2], node.output[0]))
        if not (source and weights and result):
            return math.inf
        if node.op_type.startswith("Conv"):
            return math.prod(result if node.op_type == "Conv" else source) * math.prod(weights[1:])
        return math.prod(result) * source[-1]

    def _produce_array(self, array_name: str) -> None:
        name = array_name.removesuffix(EXCHANGE_SUFFIX)
        placement = self._assignment.placements.get(name)
        if placement and placement.segment and placement.view:
            is_channels_last = name != array_name and self._assignment.get_geometry(name).is_exchanged_channels_last
            writes = write_array(placement.view.transpose(TO_NHWC) if is_channels_last else placement.view, array_name)
            placement.segment.writes += writes
            self._kernel_segments[placement.segment] = None
            self._pending_arrays += [node.layout.name for node in sort_nodes(writes) if isinstance(node, ArrayAccess)]
            return
        level = placement.level if placement else 0
        segment = self._fallback_segments.setdefault(level, _FallbackSegment(level))
        segment.outputs.add(array_name)
        pending_tensors = [name]
        while pending_tensors:
            name = pending_tensors.pop()
            source = self._assignment.placements.get(name)
            if source and (source.segment or source.level != level):
                segment.inputs[name] = name + EXCHANGE_SUFFIX if source.segment else name
                self._pending_arrays.append(segment.inputs[name])
            elif name not in segment.tensors:
                segment.tensors.add(name)
                if name in self._graph.producers:
                    pending_tensors += self._graph.list_inputs(self._graph.producers[name])

    def _build_fallback_model(self, segment: _FallbackSegment) -> onnx.ModelProto:
        graph = onnx.GraphProto(name=f"{self._graph.model.graph.name}/{segment.level}")
        for name, array_name in segment.inputs.items():
            graph.input.append(self._describe_input(name, array_name))
            if array_name != name:
                graph.node.append(self._create_exchange_node(name, array_name, name, TO_NCHW))
        graph.node.extend(self._dequantize(node) for node in self._graph.nodes if segment.tensors & set(node.output))
        graph.initializer.extend(tensor for name, tensor in self._graph.initializers.items() if name in segment.tensors)
        for array_name in sorted(segment.outputs):
            graph.output.add(name=array_name)
            if (name := array_name.removesuffix(EXCHANGE_SUFFIX)) != array_name:
                graph.node.append(self._create_exchange_node(name, name, array_name, TO_NHWC))
        model = self._graph.model
        if segment.outputs <= {value.name for value in model.graph.output}:
            optimize_for_cpu(graph)
        return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)

    def _dequantize(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """Replace quantized weights by FP32 ones: OpenVINO's INT8 convolution saturates on CPUs without VNNI."""
        weights = self._graph.evaluate_constant(node.output[0]) if node.op_type == "DequantizeLinear" else None
        if weights is None:
            return node
        return helper.make_node("Constant", [], node.output, value=numpy_helper.from_array(weights))

    def _create_exchange_node(
        self, name: str, source: str, result: str, permutation: tuple[int, ...]
    ) -> onnx.NodeProto:
        if self._assignment.get_geometry(name).is_exchanged_channels_last:
            return helper.make_node("Transpose", [source], [result], perm=permutation)
        return helper.make_node("Identity", [source], [result])

    def _describe_input(self, name: str, array_name: str) -> onnx.ValueInfoProto:
        if array_name != name:
            geometry = self._assignment.get_geometry(name)
            dims = [None if axis in geometry.axes else length for axis, length in enumerate(geometry.shape)]
            dims = [dims[axis] for axis in TO_NHWC] if geometry.is_exchanged_channels_last else dims
            return helper.make_tensor_value_info(array_name, to_onnx_dtype(geometry.dtype), dims)
        tensor_type = self._graph.get_type(name)
        if tensor_type is None or not tensor_type.HasField("shape"):
            raise BackendError(f"winograd cannot infer the shape of the tensor {name!r}. Use backend='openvino'.")
        return helper.make_value_info(name, onnx.TypeProto(tensor_type=tensor_type))
