"""The tile size policy."""

import math

from sdk.inference.programs import Cascade, ProgramBuilder
from sdk.inference.resizing import Resizer
from sdk.inference.tiling import Tile, split_into_tiles

_MIN_TILE_SIZE = 16
_MIN_HALOS_PER_TILE = 20
"""A tile side of fewer halos spends more on overlap than it gains from the cache."""
_SOFT_MAX_TENSOR_ELEMENTS = 2**28
"""Element limit for a tile's largest tensor when the tile is enlarged to amortize its halo."""
_MAX_TENSOR_ELEMENTS = 2**31
_MAX_UNTILED_AREA_RATIO = 1.5
"""An image up to this multiple of the preferred tile area is one tile: two would spend more on overlap."""


class TilePlanner:
    """Splits images into tiles, and lowers the maximum tile area when memory runs out."""

    def __init__(self, cascade: Cascade, tile_size: int | None, element_budget: int, max_input_size: int) -> None:
        self._model, self._tile_size, self._max_input_size = cascade.model, tile_size, max_input_size
        elements_per_pixel = max(cascade.model.manifest.stages[stage].widest for stage in cascade.stages)
        self._preferred_area = element_budget // elements_per_pixel
        self._soft_area_limit = _SOFT_MAX_TENSOR_ELEMENTS // elements_per_pixel
        self.max_tile_area = _MAX_TENSOR_ELEMENTS // elements_per_pixel
        self._last_plan: tuple[object, list[Tile]] = None, []

    def plan_tiles(
        self, size: tuple[int, int], builder: ProgramBuilder, output_size: tuple[int, int] | None = None
    ) -> list[Tile]:
        """Return the tiles, all of one size, that cover an image of `size` for the program of `builder`.

        `output_size` is required if that program resizes its result.
        """
        key, (last_key, tiles) = (size, builder, output_size, self.max_tile_area), self._last_plan
        if key != last_key:
            manifest = self._model.manifest
            resizer = output_size and Resizer.from_sizes(size, output_size, manifest.scale)
            tiles = self._split_image(size, builder, resizer)
            if resizer and output_size:
                tiles = resizer.map_tiles(tiles, size, output_size, builder.multiple, builder.halo * manifest.blend)
            self._last_plan = key, tiles
        return tiles

    def _split_image(self, size: tuple[int, int], builder: ProgramBuilder, resizer: Resizer | None) -> list[Tile]:
        constraints = self._model.manifest.sizes
        multiple = math.lcm(constraints.multiple, builder.multiple)
        halo = math.ceil(builder.halo / multiple) * multiple
        if self._tile_size is None:
            amortizing_area = min((_MIN_HALOS_PER_TILE * halo) ** 2, self._soft_area_limit)
            # A result that is larger than the model's output takes a proportionally smaller tile.
            area_divisor = max(1, 1 / math.prod(resizer.max_ratios)) if resizer else 1
            area = max(int(max(self._preferred_area, amortizing_area) / area_divisor), (3 * halo) ** 2)
            max_side = max(self._model.shape_profile.max.values())
        else:
            max_side = max(self._tile_size, multiple) + 2 * halo if self._tile_size else max(size) + multiple
            area = max_side**2
        if not self._tile_size and math.prod(size) <= min(_MAX_UNTILED_AREA_RATIO * area, self.max_tile_area):
            area = (max(size) + multiple) ** 2
        else:
            area = min(area, self.max_tile_area)
        if resizer:
            max_side = min(max_side, resizer.max_input_size)
        constraints = constraints.model_copy(update={"multiple": multiple})
        return split_into_tiles(size, constraints, halo, area, min(max_side, self._max_input_size))

    def reduce_tile_size(self, failed_tile: Tile, halo: int) -> bool:
        """Limit tiles to half the area of `failed_tile`. Return `False` if they cannot be any smaller."""
        min_area, area = (_MIN_TILE_SIZE + 2 * halo) ** 2, math.prod(failed_tile.sizes.values())
        if min(area, self.max_tile_area) <= min_area or self._model.manifest.sizes.fixed:
            return False
        self.max_tile_area = min(self.max_tile_area, max(min_area, area // 2))
        return True
