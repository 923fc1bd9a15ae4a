"""Reuses the results of tiles whose input is identical to that in the previous frame."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from engines.graph.tensor_spec import TensorSpec
from sdk.adapters.base import ImageAdapter
from sdk.inference.tiling import Tile

TileResult = Future[list[np.ndarray]]
"""A tile's part of each plane of the result. They are copies, as the caller may modify its result."""


@dataclass(frozen=True)
class _Frame:
    source: ImageAdapter
    tiles: Sequence[Tile]
    results: Sequence[TileResult]


class TileCache:
    """A tile is reused only if its whole input, halo included, is unchanged. So reuse never changes a result."""

    def __init__(self) -> None:
        self._previous_frame: _Frame | None = None

    def create_task(
        self,
        source: ImageAdapter,
        target: ImageAdapter,
        tiles: Sequence[Tile],
        specs: Mapping[str, TensorSpec],
        compute: Callable[[Sequence[Tile]], object],
    ) -> Callable[[], None]:
        """Return a function that fills `target`. Create and start the tasks in frame order; they may then overlap.

        `source` must not change afterwards. `compute` fills `target`, except for the tiles that it is passed.
        """
        cached_results = self._find_cached_results(source, tiles, specs)
        results = [cached or TileResult() for cached in cached_results]
        self._previous_frame = _Frame(source, tiles, results)

        def get_output_views(tile: Tile) -> list:
            return [tile.get_output_view(plane, specs[f"result.{name}"]).array for name, plane in target.planes.items()]

        def fill_target() -> None:
            entries = list(zip(tiles, results, cached_results, strict=True))
            misses = [(tile, result) for tile, result, cached in entries if not cached]
            hits = [(tile, result) for tile, result, cached in entries if cached]
            try:
                compute([tile for tile, _ in hits])
                for tile, result in misses:
                    result.set_result([view.copy() for view in get_output_views(tile)])
            finally:
                for _, result in misses:
                    result.cancel()  # After a failure, no later frame may wait for it.
            for tile, result in hits:
                for view, values in zip(get_output_views(tile), result.result(), strict=True):
                    view[...] = values

        return fill_target

    def _find_cached_results(
        self, source: ImageAdapter, tiles: Sequence[Tile], specs: Mapping[str, TensorSpec]
    ) -> list[TileResult | None]:
        previous = self._previous_frame
        if not previous or (previous.source.format, previous.tiles) != (source.format, tiles):
            return [None] * len(tiles)

        def get_input_views(image: ImageAdapter, tile: Tile) -> list:
            return [tile.get_input_view(plane, specs[f"in.{name}"]) for name, plane in image.planes.items()]

        def is_unchanged(tile: Tile) -> bool:
            return all(map(np.array_equal, get_input_views(source, tile), get_input_views(previous.source, tile)))

        return [result if is_unchanged(tile) else None for tile, result in zip(tiles, previous.results, strict=True)]
