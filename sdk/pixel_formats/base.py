"""Pixel formats. Each conversion is a small generated graph, so that it is written once and runs on any backend."""

from typing import Protocol

import numpy as np

from engines.graph.builder import GraphBuilder
from engines.graph.tensor_spec import SymbolicDim, TensorSpec

HEIGHT, WIDTH = SymbolicDim("height"), SymbolicDim("width")
FLOAT = np.dtype(np.float32)

RANGE_CHECK = TensorSpec("excess", FLOAT, (1, 1, 1, 1))
"""The total distance of float input from [0, 1], beyond a resize's usual overshoot. NaN if any value is."""


def make_image_spec(name: str, scale: int = 1, channels: int = 3) -> TensorSpec:
    """Return the spec of a 1×C×H×W float image of `scale` times the input size."""
    return TensorSpec(name, FLOAT, (1, channels, HEIGHT.scale_by(scale), WIDTH.scale_by(scale)))


class PixelFormat(Protocol):
    """The memory layout of an image, as one or more planes. Hashable."""

    @property
    def bits(self) -> int:
        """The precision of a value."""

    @property
    def multiple(self) -> int:
        """The alignment of a tile's offset and size."""

    @property
    def alpha(self) -> str:
        """`none`, `uniform` or `soft`."""

    def add_unpack_nodes(self, graph: GraphBuilder) -> tuple[str, str | None]:
        """Add an input `in.PLANE` for each plane. Return RGB and alpha, as N×C×H×W in [0, 1]."""

    def add_pack_nodes(self, graph: GraphBuilder, color: str, alpha: str | None, name: str, scale: int) -> None:
        """Add an output `NAME.PLANE` for each plane."""


def add_integer_input(graph: GraphBuilder, spec: TensorSpec) -> str:
    """Add an integer input, and return it as floats. TensorRT has no uint16, so 16 bits are an axis of two bytes."""
    if spec.dtype == np.uint8:
        return graph.cast(graph.add_input(spec), FLOAT)
    pairs = graph.cast(graph.add_input(TensorSpec(spec.name, np.dtype(np.uint8), (*spec.dims, 2))), FLOAT)
    return graph.add_node("ReduceSum", graph.add_node("Mul", pairs, [1.0, 256.0]), [len(spec.dims)], keepdims=0)


def clip_and_round(graph: GraphBuilder, code_values: str, max_value: int) -> str:
    """Return `code_values` clipped to [0, `max_value`] and rounded."""
    return graph.add_node("Round", graph.add_node("Clip", code_values, 0.0, float(max_value)))


def add_integer_output(graph: GraphBuilder, code_values: str, spec: TensorSpec) -> None:
    """Add an integer output of `code_values`, which must be rounded. The inverse of `add_integer_input`."""
    if spec.dtype != np.uint8:
        axis = len(spec.dims)
        code_values = graph.add_node("Unsqueeze", code_values, [axis])
        high_byte = graph.add_node("Floor", graph.add_node("Mul", code_values, 1 / 256))
        code_values = graph.add_node(
            "Concat", graph.add_node("Sub", code_values, graph.add_node("Mul", high_byte, 256.0)), high_byte, axis=axis
        )
        spec = TensorSpec(spec.name, np.dtype(np.uint8), (*spec.dims, 2))
    graph.add_output(graph.cast(code_values, np.uint8), spec)
