"""Crossfades tiles, for networks with a global receptive field, whose tiles no halo makes exact."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from engines.device_array import Array
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from engines.interfaces import OutputView
from sdk.errors import OptionError
from sdk.inference.tiling import Tile, TileSpan, get_blend_radius

RunTile = Callable[[Mapping[str, OutputView]], None]


def blend_tile(
    tile: Tile, halo: int, arrays: Mapping[str, Array], specs: Mapping[str, TensorSpec], run_tile: RunTile
) -> None:
    """Run `tile` and crossfade it with the tiles above it and to its left, which `arrays` must already hold."""
    expanded = Tile({axis: _expand_span(span, halo) for axis, span in tile.spans.items()})
    views = {name: expanded.get_output_view(arrays[name], spec) for name, spec in specs.items()}
    if not all(isinstance(view.array, np.ndarray) for view in views.values()):
        raise OptionError("This model's tiles are blended on the host. Pass tile=0, or an array on the host.")
    results = {name: np.empty(view.array.shape, view.array.dtype) for name, view in views.items()}
    run_tile({name: OutputView(results[name], view.offset) for name, view in views.items()})

    for name, spec in specs.items():
        existing, result = np.asarray(views[name].array), results[name]
        is_byte_pairs = existing.ndim == 5  # 16-bit values have a last axis of two bytes.
        for axis, dim in enumerate(spec.dims):
            if not isinstance(dim, SymbolicDim):
                continue
            if radius := tile.spans[dim.name].valid_range.start - expanded.spans[dim.name].valid_range.start:
                strip = (*[slice(None)] * axis, slice(dim.evaluate(2 * radius)))
                ramp = (np.arange(result[strip].shape[axis]) + 0.5) / dim.evaluate(2 * radius)
                _crossfade(existing[strip], result[strip], ramp.reshape(-1, *[1] * (3 - axis)), is_byte_pairs)
        existing[...] = result


def _expand_span(span: TileSpan, halo: int) -> TileSpan:
    radius = get_blend_radius(halo, span.scale)
    start = max(span.valid_range.start - radius, span.input_range.start)
    return replace(span, valid_range=range(start, min(span.valid_range.stop + radius, span.input_range.stop)))


def _crossfade(existing: np.ndarray, result: np.ndarray, weight: np.ndarray, is_byte_pairs: bool) -> None:
    start, end = (array @ np.array([1, 256]) if is_byte_pairs else array for array in (existing, result))
    mixed = start + weight * np.subtract(end, start, dtype=np.float32)
    mixed = mixed if result.dtype.kind == "f" else np.rint(mixed)
    result[...] = np.stack([mixed % 256, mixed // 256], axis=-1) if is_byte_pairs else mixed
