"""Assigns each ONNX node to a kernel segment, by lowering it, or else to an OpenVINO segment."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from engines.backends.winograd.dataflow import MIN_WINOGRAD_CHANNELS, ArrayAccess, ArrayLayout
from engines.backends.winograd.lowering import convolution, elementwise, movement
from engines.backends.winograd.lowering.operands import Operands, UnsupportedNodeError, require
from engines.backends.winograd.onnx_graph import OnnxGraph
from engines.backends.winograd.views import NCHW_AXES, Size, View, read_array

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
EXCHANGE_SUFFIX = "/exchange"
"""Names the array in which a tensor enters or leaves a kernel segment."""
INPUT_LEVEL = -1

_RULES = elementwise.RULES | movement.RULES | convolution.RULES
_STANDARD_DOMAINS = ("", "ai.onnx")
_MIN_OPSET = 13
"""In earlier opsets, attributes hold what the rules read from inputs."""
_DTYPES = tuple(map(np.dtype, (np.float32, np.float16, np.uint8, np.bool_)))
_MAX_BLOCK_ELEMENTS = 1024
"""Per-pixel code is unrolled over the elements of a block."""


@dataclass(eq=False)
class KernelSegment:
    """A dataflow graph on one grid."""

    level: int
    probe_size: Size
    writes: list[ArrayAccess] = field(default_factory=list)


@dataclass(frozen=True)
class Placement:
    """Where a tensor is computed. Segments run in the order of their levels; those of one level are independent."""

    level: int
    segment: KernelSegment | None = None
    """`None` for an input, and for a result of OpenVINO."""
    view: View | None = None


@dataclass(frozen=True)
class Geometry:
    """A tensor's shape at the probe size."""

    shape: tuple[int, ...]
    axes: tuple[int, int]
    dtype: np.dtype

    @property
    def size(self) -> Size:
        return self.shape[self.axes[0]], self.shape[self.axes[1]]

    @property
    def is_exchanged_channels_last(self) -> bool:
        """OpenVINO convolves features channels-last, but resizes images as planes."""
        return self.axes == NCHW_AXES and len(self.shape) == 4 and self.shape[1] >= MIN_WINOGRAD_CHANNELS


class Assignment:
    """The placement of every tensor of `graph` that is not constant."""

    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        self.placements = dict.fromkeys(graph.probe_shapes, Placement(INPUT_LEVEL))
        self._segments: dict[tuple[int, Size], KernelSegment] = {}
        self._imports: dict[tuple[str, KernelSegment], View] = {}
        imports = graph.model.opset_import
        self._opset = max((opset.version for opset in imports if opset.domain in _STANDARD_DOMAINS), default=0)
        self._current_segment: KernelSegment | None = None
        for node in graph.nodes:
            if not graph.is_constant(node.output[0]):
                self.placements |= dict.fromkeys(node.output, self._place_node(node))

    def get_geometry(self, name: str) -> Geometry:
        """Return the geometry of a tensor that the kernels can access."""
        placement = self.placements[name]
        if placement.view and placement.segment:
            view = placement.view
            layout = ArrayLayout(name, view.dtype, view.channels.shape, view.axes)
            return Geometry(layout.get_shape(*placement.segment.probe_size), view.axes, view.dtype)
        shape, tensor_type = self.graph.get_probe_shape(name), self.graph.get_type(name)
        if shape is None or tensor_type is None:
            raise UnsupportedNodeError
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        variable_axes = [axis for axis, dim in enumerate(tensor_type.shape.dim) if dim.dim_value <= 0]
        axes = variable_axes if placement.level == INPUT_LEVEL else NCHW_AXES
        require(len(axes) == 2 and dtype in _DTYPES and len(shape) >= 4 and shape[0] == 1)
        require(placement.level == INPUT_LEVEL or len(shape) == 4)
        return Geometry(shape, (axes[0], axes[1]), dtype)

    def _place_node(self, node: onnx.NodeProto) -> Placement:
        with suppress(UnsupportedNodeError):
            require(node.op_type in _RULES and node.domain in _STANDARD_DOMAINS and len(node.output) == 1)
            require(self._opset >= _MIN_OPSET)
            view = _RULES[node.op_type](Operands(node, self.graph, self._get_views))
            require(view.channels.size <= _MAX_BLOCK_ELEMENTS)
            assert self._current_segment
            return Placement(self._current_segment.level, self._current_segment, view)
        sources = [self.placements[name] for name in self.graph.list_inputs(node) if name in self.placements]
        return Placement(max(0, *(source.level + (source.segment is not None) for source in sources)))

    def _get_views(
        self, names: Sequence[str], block_size: Size | None, block_multiple: int, is_worth_import: bool
    ) -> list[View]:
        require(all(name in self.placements for name in names))
        placements = [self.placements[name] for name in names]
        require(is_worth_import or any(source.view or source.level == INPUT_LEVEL for source in placements))
        sizes = {self.get_geometry(name).size for name in names}
        require(len(sizes) == 1)
        size = sizes.pop()
        if block_size is None:
            block_size = max((source.view.block_size for source in placements if source.view), default=(1, 1))
            block_size = math.lcm(block_size[0], block_multiple), math.lcm(block_size[1], block_multiple)
        require(size[0] % block_size[0] == size[1] % block_size[1] == 0)
        grid_size = size[0] // block_size[0], size[1] // block_size[1]

        level = max(
            source.level + (source.segment is None or source.segment.probe_size != grid_size) for source in placements
        )
        segment = self._segments.setdefault((level, grid_size), KernelSegment(level, grid_size))
        self._current_segment = segment
        return [
            source.view if source.view and source.segment is segment else self._import(name, segment, block_size)
            for name, source in zip(names, placements, strict=True)
        ]

    def _import(self, name: str, segment: KernelSegment, block_size: Size) -> View:
        if (name, segment) not in self._imports:
            geometry, is_input = self.get_geometry(name), self.placements[name].level == INPUT_LEVEL
            lengths = dict(zip(geometry.axes, block_size, strict=True))
            shape = tuple(lengths.get(axis, length) for axis, length in enumerate(geometry.shape))
            require(math.prod(shape) <= _MAX_BLOCK_ELEMENTS)
            array_name = name if is_input else name + EXCHANGE_SUFFIX
            if geometry.is_exchanged_channels_last and not is_input:
                layout = ArrayLayout(array_name, geometry.dtype, tuple(shape[axis] for axis in TO_NHWC), (1, 2))
                view = read_array(layout).transpose(TO_NCHW)
            else:
                view = read_array(ArrayLayout(array_name, geometry.dtype, shape, geometry.axes))
            self._imports[name, segment] = view
        return self._imports[name, segment]
