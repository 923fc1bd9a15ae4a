"""Copies between arrays of any strides, as CUDA's pitched copies."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from engines.cuda.device import Copy2D, Stream
from engines.device_array import Array, DeviceArray, get_address

_MIN_EFFICIENT_WIDTH = 64
"""In bytes. The copy engine moves narrower rows far below the bus's speed."""


class _Axis(NamedTuple):
    length: int
    target_stride: int
    source_stride: int


def copy_strided(stream: Stream, target: Array, source: DeviceArray) -> None:
    """Queue a copy of `source` to `target`, which is in device or pinned memory."""
    for copy in split_into_2d_copies(target, source):
        stream.copy_2d(copy)


def copy_padded(stream: Stream, target: DeviceArray, source: DeviceArray) -> None:
    """Queue a copy that fills a larger `target` by repeating the last row and column of `source`."""
    filled = [slice(length) for length in source.shape]
    copy_strided(stream, target[tuple(filled)], source)
    for axis, length in enumerate(source.shape):
        if length < target.shape[axis]:
            padding, edge = (
                target[(*filled[:axis], part, *filled[axis + 1 :])]
                for part in (slice(length, None), slice(length - 1, length))
            )
            copy_strided(stream, padding, edge.broadcast_to(padding.shape))
            filled[axis] = slice(None)


def has_wide_rows(target: Array, source: Array) -> bool:
    """Return whether a strided copy takes a few pitched copies of long rows."""
    width, _, outer_axes = _plan_copies(target.shape, target.dtype.itemsize, target.strides, source.strides)
    return width >= _MIN_EFFICIENT_WIDTH and sum(axis.length for axis in outer_axes) <= 4


def split_into_2d_copies(target: Array, source: Array) -> Iterator[Copy2D]:
    """Yield the fewest pitched copies that copy `source` to `target`."""
    width, rows, outer_axes = _plan_copies(target.shape, target.dtype.itemsize, target.strides, source.strides)
    target_address, source_address = get_address(target), get_address(source)
    for index in product(*(range(axis.length) for axis in outer_axes)):
        steps = list(zip(index, outer_axes, strict=True))
        yield Copy2D(
            target_address + sum(position * axis.target_stride for position, axis in steps),
            rows.target_stride,
            source_address + sum(position * axis.source_stride for position, axis in steps),
            rows.source_stride,
            width,
            rows.length,
        )


@lru_cache(256)
def _plan_copies(
    shape: tuple[int, ...], itemsize: int, target_strides: tuple[int, ...], source_strides: tuple[int, ...]
) -> tuple[int, _Axis, tuple[_Axis, ...]]:
    """Return the contiguous bytes of a row, the axis that the rows lie along, and the axes that need a copy each."""
    axes = [_Axis(itemsize, 1, 1)]
    for axis in map(_Axis, shape[::-1], target_strides[::-1], source_strides[::-1]):
        inner = axes[-1]
        if axis[1:] == (inner.length * inner.target_stride, inner.length * inner.source_stride):
            axes[-1] = inner._replace(length=inner.length * axis.length)
        elif axis.length > 1:
            axes.append(axis)
    width = axes.pop(0).length
    rows = max((axis for axis in axes if min(axis[1:]) >= width), default=None)
    if rows:
        axes.remove(rows)
    return width, rows or _Axis(1, width, width), tuple(axes)
