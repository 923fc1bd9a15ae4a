"""The intermediate representation: a DAG in which each node is a vector of FP32 channels at every pixel of one grid."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

MIN_WINOGRAD_CHANNELS = 8
"""With fewer input channels, the transforms cost more than they save."""


@dataclass(eq=False)
class Node:
    """An elementwise operation of `kernels.expressions`. Subclasses are the other operations."""

    op: str
    channel_count: int
    inputs: tuple["Node", ...]
    depth: int = field(init=False)
    """The number of Winograd convolutions on the longest path from an input."""

    def __post_init__(self) -> None:
        self.depth = max((source.depth for source in self.inputs), default=0)

    @property
    def storage_dtype(self) -> str:
        """A saturated value is rounded when it is stored."""
        return "uint8" if self.op == "saturate" else "float32"


@dataclass(eq=False)
class Constant(Node):
    """One value for each channel."""

    values: np.ndarray


@dataclass(eq=False)
class Select(Node):
    """A choice from the concatenated channels of the inputs."""

    channels: tuple[int, ...]


@dataclass(frozen=True)
class Padding:
    """What a convolution reads outside the image: the nearest pixel, or `fill_value` in each byte."""

    is_edge: bool = False
    fill_value: int = 0


@dataclass(eq=False)
class Convolution(Node):
    """A stride-1 convolution that keeps the size. With int8 `filters` its result is scaled by `INTEGER_GAIN`."""

    filters: np.ndarray
    padding: Padding

    def __post_init__(self) -> None:
        self.depth = self.inputs[0].depth + self.is_winograd

    @property
    def radius(self) -> int:
        return max(self.filters.shape[2:]) // 2

    @property
    def is_winograd(self) -> bool:
        return is_winograd_shape(self.filters.shape)


@dataclass(frozen=True)
class ArrayLayout:
    """How an array lies over the grid."""

    name: str
    dtype: np.dtype
    block_shape: tuple[int, ...]
    """The array's shape for a grid of one pixel."""
    axes: tuple[int, int]
    """Its height axis and its width axis, which is the later one."""

    def get_shape(self, height: int, width: int) -> tuple[int, ...]:
        """Return the array's shape for a grid of this size."""
        factors = dict(zip(self.axes, (height, width), strict=True))
        return tuple(length * factors.get(axis, 1) for axis, length in enumerate(self.block_shape))

    @property
    def run_indices(self) -> list[tuple[int, ...]]:
        """For each contiguous run of a pixel's elements, its index in the axes before the width."""
        return list(np.ndindex(self.block_shape[: self.axes[1]]))

    @property
    def run_length(self) -> int:
        return int(np.prod(self.block_shape[self.axes[1] :]))


@dataclass(eq=False)
class ArrayAccess(Node):
    """A `read` or a `write` of one run of an array."""

    layout: ArrayLayout
    run_index: tuple[int, ...]


def is_winograd_shape(filter_shape: tuple[int, ...]) -> bool:
    """Return whether filters of this O×I×H×W shape run on the Winograd kernel."""
    return filter_shape[2:] == (3, 3) and filter_shape[1] >= MIN_WINOGRAD_CHANNELS


def create_constant(values: ArrayLike, channel_count: int) -> Constant:
    """Return a constant node. `values` is a scalar, or has one value for each channel."""
    return Constant("constant", channel_count, (), np.broadcast_to(np.asarray(values, np.float64), channel_count))


def create_elementwise(op: str, *inputs: Node) -> Node:
    """Return an elementwise node."""
    return Node(op, inputs[0].channel_count, inputs)


def create_affine(source: Node, scale: ArrayLike, bias: ArrayLike) -> Node:
    """Return `source * scale + bias`, merged with `source` if that is affine too."""
    if source.op == "affine" and isinstance(source.inputs[1], Constant) and isinstance(source.inputs[2], Constant):
        scale, bias = source.inputs[1].values * scale, source.inputs[2].values * scale + bias
        source = source.inputs[0]
    constants = (create_constant(values, source.channel_count) for values in (scale, bias))
    return create_elementwise("affine", source, *constants)


def create_select(inputs: tuple[Node, ...], channels: np.ndarray) -> Node:
    """Return the given `channels` of the concatenated `inputs`."""
    indices = tuple(channels.ravel().tolist())
    if indices == tuple(range(inputs[0].channel_count)):
        return inputs[0]
    return Select("select", len(indices), inputs, indices)


def create_convolution(source: Node, filters: np.ndarray, padding: Padding) -> Convolution:
    """Return a convolution by O×I×H×W `filters`, whose sides are odd."""
    return Convolution("convolution", len(filters), (source,), filters, padding)


def sort_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return the nodes that `roots` depend on, in topological order.

    The order is depth-first, deepest input first, so a shallow branch is computed just before its consumer.
    """
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order[node] = None
        elif node not in order:
            inputs = sorted(node.inputs, key=lambda source: -source.depth)[::-1]
            stack += [(node, True), *((source, False) for source in inputs)]
    return list(order)
