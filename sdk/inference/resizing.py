"""An antialiased bicubic resize of the model's output, as part of the program and tile by tile.

Resizing one axis is a product with a banded matrix. Each block of 16 output rows gathers the window of rows under its
band, and multiplies it by its weights. Indices and weights are inputs, so one engine serves every output size of a
similar ratio, and tiles need no alignment with output pixels.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import numpy as np
import onnx

from engines.graph.builder import GraphBuilder
from engines.graph.program import ShapeProfile
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from sdk.imaging.resize import compute_cubic_kernel
from sdk.inference.tiling import AXES, Tile, TileSpan, get_blend_radius
from sdk.pixel_formats.base import FLOAT

_BLOCK_SIZE = 16
_FILTER_RADIUS = 2
_RATIO_STEP = math.sqrt(2)
_MAX_OUTPUT_TILE_SIZE = 16384


@dataclass(frozen=True)
class Resizer:
    """The part of a resize that a program depends on. Hashable."""

    model_scale: int
    max_ratios: tuple[float, ...]
    """The model's output pixels per result pixel, vertically and horizontally, rounded up to a power of √2."""

    @classmethod
    def from_sizes(cls, input_size: Sequence[int], output_size: Sequence[int], model_scale: int) -> Self | None:
        """Return `None` if the model already gives `output_size`."""
        ratios = [model_scale * length / output for length, output in zip(input_size, output_size, strict=True)]
        if ratios == [1, 1]:
            return None
        return cls(model_scale, tuple(2 ** (math.ceil(2 * math.log2(ratio)) / 2) for ratio in ratios))

    @property
    def max_magnification(self) -> float:
        """An upper bound on the length of the result, relative to that of the model's output."""
        return _RATIO_STEP / min(self.max_ratios)

    @property
    def max_input_size(self) -> int:
        """The largest side of a tile, in input pixels, whose result is within the program's profile."""
        return int(_MAX_OUTPUT_TILE_SIZE / self.model_scale / self.max_magnification)

    def get_halo(self, multiple: int) -> int:
        """Return the input pixels that the filter reads beyond a tile whose result is aligned to `multiple`."""
        return math.ceil((_FILTER_RADIUS + (multiple - 1) / 2) * max(1, *self.max_ratios) / self.model_scale)

    def extend_profile(self, profile: ShapeProfile) -> ShapeProfile:
        """Return `profile` with the dimensions `output_height` and `output_width`."""
        min_sizes, opt_sizes, max_sizes = dict(profile.min), dict(profile.opt), dict(profile.max)
        for axis, ratio in zip(AXES, self.max_ratios, strict=True):
            factor, name = self.model_scale / ratio, _get_output_axis(axis)
            max_length = min(profile.max[axis] * factor * _RATIO_STEP, _MAX_OUTPUT_TILE_SIZE)
            min_sizes[name], max_sizes[name] = _BLOCK_SIZE, _round_up(max_length) + _BLOCK_SIZE
            opt_sizes[name] = min(_round_up(profile.opt[axis] * factor), max_sizes[name])
        return ShapeProfile(min_sizes, opt_sizes, max_sizes)

    def add_inputs(self, graph: GraphBuilder) -> Callable[[str], str]:
        """Add the filter's inputs to `graph`. Return a function that adds the nodes to resize an N×C×H×W tensor."""
        filters = []
        for axis, ratio in zip(AXES, self.max_ratios, strict=True):
            blocks, window = SymbolicDim(_get_output_axis(axis), Fraction(1, _BLOCK_SIZE)), _get_window_size(ratio)
            # Float indices: any values in [0, 1] are then valid, as GPU backends assume when they verify an engine.
            indices = graph.add_input(TensorSpec(f"{axis}.indices", FLOAT, (blocks, window)))
            weights = graph.add_input(TensorSpec(f"{axis}.weights", FLOAT, (blocks, _BLOCK_SIZE, window)))
            filters.append((graph.cast(indices, np.int32), weights))

        def add_resize_nodes(tensor: str) -> str:
            for indices, weights in filters:  # Each pass resizes the rows, and swaps rows with columns.
                product = graph.add_node("MatMul", weights, graph.add_node("Gather", tensor, indices, axis=2))
                transposed = graph.add_node("Transpose", product, perm=[0, 1, 4, 2, 3])
                tensor = graph.add_node("Reshape", transposed, [0, 0, 0, -1])
            return tensor

        return add_resize_nodes

    def map_tiles(
        self,
        tiles: Sequence[Tile],
        input_size: Sequence[int],
        output_size: Sequence[int],
        multiple: int,
        blend_halo: int,
    ) -> list[Tile]:
        """Return `tiles` with their output spans and filter inputs, except those that own no output pixel.

        Output spans start at multiples of `multiple`. With a `blend_halo`, they overlap enough to be blended.
        """
        for axis, length, output_length, ratio in zip(AXES, input_size, output_size, self.max_ratios, strict=True):
            spans = {tile.spans[axis] for tile in tiles}
            output_spans = _map_spans(spans, length, output_length, multiple, blend_halo)
            inputs = {}
            for span, output_span in output_spans.items():
                rows = range(span.input_range.start, min(span.input_range.stop, length))
                indices, weights = self._compute_filter(rows, output_span, output_length, _get_window_size(ratio))
                inputs[span] = {f"{axis}.indices": indices, f"{axis}.weights": weights}
            tiles = [
                Tile({**tile.spans, _get_output_axis(axis): output_spans[span]}, {**tile.inputs, **inputs[span]})
                for tile in tiles
                if (span := tile.spans[axis]) in output_spans
            ]
        return list(tiles)

    def _compute_filter(
        self, input_rows: range, output_span: TileSpan, output_length: int, window: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return indices (blocks × window) and weights (blocks × 16 × window). Taps outside `input_rows` get none."""
        ratio, row_count = self.model_scale / output_span.scale, self.model_scale * len(input_rows)
        output_rows = np.minimum(
            np.arange(output_span.input_range.start, output_span.input_range.stop), output_length - 1
        )
        positions = np.clip((output_rows + 0.5) * ratio - self.model_scale * input_rows.start, 0, row_count)
        centers, stretch = positions.reshape(-1, _BLOCK_SIZE, 1) - 0.5, max(ratio, 1.0)
        indices = np.floor(centers[:, :1] - _FILTER_RADIUS * stretch) + 1 + np.arange(window)
        weights = compute_cubic_kernel((indices - centers) / stretch) * ((indices >= 0) & (indices < row_count))
        weights /= weights.sum(axis=2, keepdims=True)
        return np.clip(indices[:, 0], 0, row_count - 1).astype(FLOAT), weights.astype(FLOAT)


def rename_output_dims(model: onnx.ModelProto, prefix: str) -> None:
    """Make the outputs named `prefix.*` follow `output_height` and `output_width` instead of `height` and `width`."""
    for value in model.graph.output:
        for dim in value.type.tensor_type.shape.dim if value.name.startswith(f"{prefix}.") else ():
            if dim.dim_param:
                symbol = SymbolicDim.parse(dim.dim_param)
                dim.dim_param = str(replace(symbol, name=_get_output_axis(symbol.name)))


def _map_spans(
    spans: Iterable[TileSpan], length: int, output_length: int, multiple: int, blend_halo: int
) -> dict[TileSpan, TileSpan]:
    """Return the non-empty output spans of `spans`. All compute the same number of rows."""
    scale = output_length / length
    radius = get_blend_radius(blend_halo, scale)

    def map_boundary(position: int) -> int:
        return (
            output_length if position == length else min(multiple * round(position * scale / multiple), output_length)
        )

    mapped = {span: range(map_boundary(span.valid_range.start), map_boundary(span.valid_range.stop)) for span in spans}
    starts = {span: max(rows.start - radius, 0) for span, rows in mapped.items() if rows}
    row_count = _round_up(max(min(mapped[span].stop + radius, output_length) - start for span, start in starts.items()))
    return {span: TileSpan(range(start, start + row_count), mapped[span], scale) for span, start in starts.items()}


def _get_output_axis(axis: str) -> str:
    return f"output_{axis}"


def _get_window_size(ratio: float) -> int:
    return math.ceil((_BLOCK_SIZE - 1) * ratio + 2 * _FILTER_RADIUS * max(ratio, 1)) + 1


def _round_up(length: float) -> int:
    return math.ceil(length / _BLOCK_SIZE) * _BLOCK_SIZE
