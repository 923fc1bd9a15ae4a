"""Splits an image into overlapping tiles, all of one size so that an engine sees one shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product

import numpy as np

from engines.device_array import Array
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from engines.interfaces import OutputView
from sdk.models.manifest import SizeConstraints

AXES = ("height", "width")


@dataclass(frozen=True)
class TileSpan:
    """The extent of a tile along one dimension."""

    input_range: range
    """What the engine processes, halo included. Past the end of the image it is padding."""
    valid_range: range
    """The part of that which is written to the result."""
    scale: float = 1
    """Units of this dimension per input pixel."""


@dataclass(frozen=True)
class Tile:
    """A span for each symbolic dimension of a program."""

    spans: Mapping[str, TileSpan]
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    """Program inputs that depend only on the spans."""

    def __hash__(self) -> int:
        return hash(tuple(self.spans.values()))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The value of each symbolic dimension."""
        return {axis: len(span.input_range) for axis, span in self.spans.items()}

    def get_input_view(self, array: Array, spec: TensorSpec) -> Array:
        """Return the part of the whole image's `array` that this tile reads."""
        return array[self._get_slices(spec, "input_range")]

    def get_output_view(self, array: Array, spec: TensorSpec) -> OutputView:
        """Return the part of the whole result's `array` that this tile writes."""
        computed, valid = self._get_slices(spec, "input_range"), self._get_slices(spec, "valid_range")
        offset = tuple(inner.start - outer.start for outer, inner in zip(computed, valid, strict=True))
        return OutputView(array[valid], offset)

    def _get_slices(self, spec: TensorSpec, range_name: str) -> tuple[slice, ...]:
        def get_slice(dim: int | SymbolicDim) -> slice:
            if isinstance(dim, int):
                return slice(0, dim)
            pixels = getattr(self.spans[dim.name], range_name)
            return slice(dim.evaluate(pixels.start), dim.evaluate(pixels.stop))

        return tuple(map(get_slice, spec.dims))


def get_blend_radius(halo: int, scale: float = 1) -> int:
    """Return the even distance, in units of `scale` per input pixel, by which blended tiles extend into their halo.

    The last quarter of the halo is too near the tile's edge to be accurate.
    """
    return int(halo * 3 // 4 * scale) // 2 * 2


def split_axis(length: int, max_size: int, halo: int, multiple: int = 1, min_size: int = 1) -> list[TileSpan]:
    """Return the fewest equal spans of at most `max_size` pixels that cover `length`, each with its `halo`.

    Where the constraints conflict, `multiple` and `min_size` have priority, then `max_size`, then `halo`.
    """
    unit_count, min_units = math.ceil(length / multiple), math.ceil(min_size / multiple)
    max_units = max(max_size // multiple, min_units)
    if unit_count <= max_units:
        return [TileSpan(range(max(unit_count, min_units) * multiple), range(length))]
    overlap = 2 * min(math.ceil(halo / multiple), (max_units - 1) // 2)
    span_count = math.ceil((unit_count - overlap) / (max_units - overlap))
    span_units = max(min_units, math.ceil((unit_count + overlap * (span_count - 1)) / span_count))
    starts = [index * (unit_count - span_units) // (span_count - 1) for index in range(span_count)]
    boundaries = [0, *((first + second + span_units) // 2 * multiple for first, second in pairwise(starts)), length]
    return [
        TileSpan(range(start * multiple, (start + span_units) * multiple), range(*valid))
        for start, valid in zip(starts, pairwise(boundaries), strict=True)
    ]


def split_into_tiles(
    size: tuple[int, int], constraints: SizeConstraints, halo: int, max_area: int, max_side_length: int
) -> list[Tile]:
    """Return tiles in row-major order, of about `max_area` pixels at most and as square as the image allows."""

    def split(axis: int, max_size: int) -> list[TileSpan]:
        if constraints.fixed:
            length = constraints.fixed[axis]
            return split_axis(size[axis], length, min(halo, length // 4), constraints.multiple, length)
        return split_axis(size[axis], min(max_size, max_side_length), halo, constraints.multiple, constraints.smallest)

    short_axis, long_axis = sorted(range(2), key=size.__getitem__)
    spans = {short_axis: split(short_axis, math.isqrt(max_area))}
    spans[long_axis] = split(long_axis, max_area // len(spans[short_axis][0].input_range))
    return [Tile(dict(zip(AXES, pair, strict=True))) for pair in product(spans[0], spans[1])]
