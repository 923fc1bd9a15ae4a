"""The pixel format of gray and RGB arrays, with or without alpha."""

from dataclasses import dataclass

import numpy as np

from engines.graph.builder import GraphBuilder
from engines.graph.tensor_spec import TensorSpec
from sdk.pixel_formats.base import (
    FLOAT,
    HEIGHT,
    RANGE_CHECK,
    WIDTH,
    add_integer_input,
    add_integer_output,
    clip_and_round,
)
from sdk.pixel_formats.luma import to_luma

_OVERSHOOT = 0.5


@dataclass(frozen=True)
class ArrayFormat:
    """Gray or color, with or without alpha, in one plane called `pixels`."""

    dtype: np.dtype
    """uint8, uint16, float16 or float32."""
    channels: int = 3
    bgr: bool = False
    planar: bool = False
    alpha: str = "none"
    multiple = 1

    @property
    def bits(self) -> int:
        return np.finfo(self.dtype).nmant + 1 if self.dtype.kind == "f" else 8 * self.dtype.itemsize

    def add_unpack_nodes(self, graph: GraphBuilder) -> tuple[str, str | None]:
        """See `PixelFormat`."""
        spec = self._get_spec("in", 1)
        if self.dtype.kind == "f":
            values = graph.cast(graph.add_input(spec), FLOAT)
            excess = graph.add_node("Sub", values, graph.add_node("Clip", values, -_OVERSHOOT, 1 + _OVERSHOOT))
            graph.add_output(graph.add_node("ReduceSum", graph.add_node("Abs", excess)), RANGE_CHECK)
            values = graph.add_node("Clip", values, 0.0, 1.0)
        else:
            values = graph.add_node("Div", add_integer_input(graph, spec), float(2**self.bits - 1))
        if not self.planar:
            values = graph.add_node("Transpose", values, perm=[0, 3, 1, 2])

        order = [0, 0, 0] if self.channels < 3 else [2, 1, 0] if self.bgr else [0, 1, 2]
        color = values if order == list(range(self.channels)) else graph.add_node("Gather", values, order, axis=1)
        return color, None if self.alpha == "none" else graph.add_node("Gather", values, [self.channels - 1], axis=1)

    def add_pack_nodes(self, graph: GraphBuilder, color: str, alpha: str | None, name: str, scale: int) -> None:
        """See `PixelFormat`."""
        if self.channels < 3:
            color = to_luma(graph, color)
        elif self.bgr:
            color = graph.add_node("Gather", color, [2, 1, 0], axis=1)
        values = graph.add_node("Concat", color, alpha, axis=1) if alpha else color

        def to_layout(planes: str) -> str:
            return planes if self.planar else graph.add_node("Transpose", planes, perm=[0, 2, 3, 1])

        spec = self._get_spec(name, scale)
        if self.dtype.kind == "f":
            graph.add_output(graph.cast(to_layout(graph.add_node("Clip", values, 0.0, 1.0)), self.dtype), spec)
        else:
            max_value = 2**self.bits - 1
            add_integer_output(
                graph,
                to_layout(clip_and_round(graph, graph.add_node("Mul", values, float(max_value)), max_value)),
                spec,
            )

    def _get_spec(self, name: str, scale: int) -> TensorSpec:
        size_dims = HEIGHT.scale_by(scale), WIDTH.scale_by(scale)
        dims = (1, self.channels, *size_dims) if self.planar else (1, *size_dims, self.channels)
        return TensorSpec(f"{name}.pixels", self.dtype, dims)


RGB24 = ArrayFormat(np.dtype(np.uint8))
