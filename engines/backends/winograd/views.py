"""An ONNX tensor as a view of a dataflow node.

Operators that only move values (Transpose, Gather, DepthToSpace, ...) rearrange a small array of channel indices and
emit no code. So an upscaled image stays a vector of sub-pixel channels at the input's resolution until it is written.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engines.backends.winograd.dataflow import ArrayAccess, ArrayLayout, Node, create_select

FLOAT32 = np.dtype(np.float32)
NCHW_AXES = (2, 3)
Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class View:
    """A tensor whose height and width are multiples of the grid's."""

    node: Node
    channels: np.ndarray
    """For the part of the tensor over one pixel of the grid, the channel of `node` that holds each element."""
    axes: tuple[int, int] = NCHW_AXES
    """The height axis and the width axis."""
    dtype: np.dtype = FLOAT32

    @property
    def block_size(self) -> Size:
        """The tensor's pixels for each pixel of the grid."""
        return self.channels.shape[self.axes[0]], self.channels.shape[self.axes[1]]

    @property
    def is_nchw(self) -> bool:
        return self.axes == NCHW_AXES and self.channels.ndim == 4 and len(self.channels) == 1

    def with_channels(self, channels: np.ndarray) -> "View":
        """Return a view of the same node with other indices."""
        return replace(self, channels=channels)

    def transpose(self, permutation: Sequence[int]) -> "View":
        """Return the view with its axes permuted."""
        axes = list(permutation).index(self.axes[0]), list(permutation).index(self.axes[1])
        return replace(self, channels=self.channels.transpose(permutation), axes=axes)

    def materialize(self, shape: tuple[int, ...] | None = None) -> "View":
        """Return an equal view, broadcast to the block `shape`, whose node has its channels in canonical order."""
        channels = np.broadcast_to(self.channels, shape or self.channels.shape)
        node = create_select((self.node,), flatten_block(channels, self.axes))
        return create_view(node, channels.shape, self.axes, self.dtype)


def flatten_block(block: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
    """Return the elements in canonical order: by row, then by column, then by the other axes."""
    return np.moveaxis(block, axes, (0, 1)).ravel()


def create_view(
    node: Node, shape: tuple[int, ...], axes: tuple[int, int] = NCHW_AXES, dtype: np.dtype = FLOAT32
) -> View:
    """Return the view of a node whose channels are a block of this `shape` in canonical order."""
    others = [length for axis, length in enumerate(shape) if axis not in axes]
    channels = np.arange(node.channel_count).reshape(shape[axes[0]], shape[axes[1]], *others)
    return View(node, np.moveaxis(channels, (0, 1), axes), axes, dtype)


def read_array(layout: ArrayLayout) -> View:
    """Return a view of an array."""
    runs = tuple(ArrayAccess("read", layout.run_length, (), layout, index) for index in layout.run_indices)
    channels = np.arange(np.prod(layout.block_shape)).reshape(layout.block_shape)
    node = create_select(runs, flatten_block(channels, layout.axes))
    return create_view(node, layout.block_shape, layout.axes, layout.dtype)


def write_array(view: View, name: str) -> list[ArrayAccess]:
    """Return the nodes that write `view` to the array `name`."""
    layout = ArrayLayout(name, view.dtype, view.channels.shape, view.axes)
    return [
        ArrayAccess("write", layout.run_length, (create_select((view.node,), view.channels[index]),), layout, index)
        for index in layout.run_indices
    ]
