"""Runs a program over the tiles of an image, with retries after FP16 overflow and out-of-memory errors."""

import logging
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np

from engines.device_array import Array
from engines.graph.program import Program
from engines.graph.tensor_spec import TensorSpec
from engines.interfaces import AsyncBackend, AsyncEngine, InferenceRequest, OutputView, Precision
from sdk.errors import InputError, ModelError, OutOfMemoryError
from sdk.inference.engine_cache import EngineCache
from sdk.inference.programs import DETAIL, OVERFLOW_CHECK, Cascade, ProgramBuilder
from sdk.inference.tile_blending import blend_tile
from sdk.inference.tile_planner import TilePlanner
from sdk.inference.tiling import Tile
from sdk.pixel_formats.base import RANGE_CHECK, PixelFormat
from sdk.utils.concurrency import cancellation_event

log = logging.getLogger(__name__)

_MIN_REPEATED_IMAGES, _MIN_REPEATED_TILES = 3, 32
"""Compiling for one shape pays after this many consecutive images of one size, or this many tiles in one call."""


@dataclass(frozen=True)
class _ImageTask:
    """One image of a batch."""

    builder: ProgramBuilder
    precision: Precision
    arrays: Mapping[str, Array]
    is_repeated_shape: bool
    is_warmup: bool = False
    cancellation: threading.Event | None = field(default_factory=cancellation_event.get)


class TileExecutor:
    """Safe to use from several threads."""

    def __init__(self, cascade: Cascade, engines: EngineCache, tile_size: int | None) -> None:
        self.cascade, self.engines = cascade, engines
        self.async_backend = engines.backend if isinstance(engines.backend, AsyncBackend) else None
        self.planner = TilePlanner(cascade, tile_size, engines.get_tile_element_budget(), engines.get_max_input_size())
        self._threads = ThreadPoolExecutor(engines.context_count, "sr-tile")
        self._detail = np.full(DETAIL.shape({}), cascade.detail, DETAIL.dtype)
        self._precisions: dict[PixelFormat, Precision] = {}
        self._has_overflowed = False
        self._repeated_size = ((0, 0), 0)

    def select_precision(self, pixel_format: PixelFormat) -> Precision:
        """Return the precision in which images of `pixel_format` run."""
        if (precision := self._precisions.get(pixel_format)) is None:
            precision = self._precisions[pixel_format] = self.engines.select_precision(pixel_format)
        return precision

    def record_input_size(self, size: tuple[int, int], *, will_repeat: bool = False) -> None:
        """Count consecutive images of one `size`, so that engines can compile for a repeated shape."""
        last_size, count = self._repeated_size
        count = _MIN_REPEATED_IMAGES if will_repeat else count * (size == last_size) + 1
        self._repeated_size = size, min(count, _MIN_REPEATED_IMAGES)

    def run(
        self,
        builder: ProgramBuilder,
        precision: Precision,
        size: tuple[int, int],
        arrays: Mapping[str, Array],
        skipped_tiles: Collection[Tile] = (),
        output_size: tuple[int, int] | None = None,
    ) -> None:
        """Run the program of `builder`. `arrays` holds its inputs and the requested outputs, with a batch axis."""
        self.submit(builder, precision, size, arrays, skipped_tiles, output_size)()

    def submit(
        self,
        builder: ProgramBuilder,
        precision: Precision,
        size: tuple[int, int],
        arrays: Mapping[str, Array],
        skipped_tiles: Collection[Tile] = (),
        output_size: tuple[int, int] | None = None,
        *,
        is_warmup: bool = False,
    ) -> Callable[[], None]:
        """Start `run`, and return a function that completes it. Only on a GPU is any work left for that function."""
        image_count = next(iter(arrays.values())).shape[0]
        images = [arrays]
        if image_count > 1:
            images = [{name: array[i : i + 1] for name, array in arrays.items()} for i in range(image_count)]
        skipped = set(skipped_tiles)
        while True:
            tiles = self.planner.plan_tiles(size, builder, output_size)
            is_repeated_shape = (
                self._repeated_size == (size, _MIN_REPEATED_IMAGES) or image_count * len(tiles) >= _MIN_REPEATED_TILES
            )
            tasks = [_ImageTask(builder, precision, image, is_repeated_shape, is_warmup) for image in images]
            remaining = [tile for tile in tiles if tile not in skipped] if skipped else tiles
            try:
                if self.cascade.model.manifest.blend and len(tiles) > 1:
                    self._run_calls([partial(self._blend_tiles, task, tiles) for task in tasks])
                elif self.async_backend:
                    return self._submit_tiles(
                        tasks, remaining, size, output_size, is_whole=len(tiles) == 1 and not tiles[0].inputs
                    )
                else:
                    self._run_calls([partial(self._run_tile, task, tile) for task in tasks for tile in remaining])
                return lambda: None
            except OutOfMemoryError as error:
                self._reduce_tile_size(tiles[0], builder.halo, error)

    def close(self) -> None:
        """Stop the worker threads and free the engines."""
        self._threads.shutdown()
        self.engines.close()

    def _submit_tiles(
        self,
        tasks: Sequence[_ImageTask],
        tiles: Sequence[Tile],
        size: tuple[int, int],
        output_size: tuple[int, int] | None,
        *,
        is_whole: bool,
    ) -> Callable[[], None]:
        builder, precision = tasks[0].builder, tasks[0].precision
        compiled = self.engines.get_program(builder, precision)
        engine = cast(AsyncEngine, compiled.engine)
        waits: list[Callable[[], None]] = []
        requests: list[tuple[_ImageTask, Tile, InferenceRequest]] = []
        try:
            for task in tasks:
                for tile in tiles:
                    views = self._get_output_views(task, compiled.program, None if is_whole else tile)
                    request = self._create_request(task, tile, views, compiled.program, is_whole=is_whole)
                    waits.append(engine.submit(request))
                    requests.append((task, tile, request))
        except BaseException:
            _wait_for_all(waits)
            raise

        def complete_tiles() -> None:
            _wait_for_all(waits)
            for task, tile, request in requests:
                if not _check_flags(request):
                    try:
                        self._rerun_in_fp32(task, tile, self._get_output_views(task, compiled.program, tile))
                    except OutOfMemoryError as error:
                        self._reduce_tile_size(tile, builder.halo, error)
                        self.run(builder, precision, size, task.arrays, (), output_size)

        return complete_tiles

    def _run_calls(self, calls: Sequence[Callable[[], None]]) -> None:
        if len(calls) == 1:
            return calls[0]()
        futures = [self._threads.submit(call) for call in calls]
        try:
            for future in futures:
                future.result()
        finally:
            # Nothing may write to the caller's arrays after this call returns.
            wait([future for future in futures if not future.cancel()])
        return None

    def _get_output_specs(self, task: _ImageTask) -> dict[str, TensorSpec]:
        outputs = self.engines.get_program(task.builder, task.precision).program.outputs
        return {name: spec for name, spec in outputs.items() if name in task.arrays}

    def _get_output_views(self, task: _ImageTask, program: Program, tile: Tile | None) -> dict[str, OutputView]:
        """Return the part of each requested output that `tile` writes, or all of it."""
        return {
            name: tile.get_output_view(array, spec) if tile else OutputView(array, (0,) * array.ndim)
            for name, spec in program.outputs.items()
            if (array := task.arrays.get(name)) is not None
        }

    def _run_tile(self, task: _ImageTask, tile: Tile) -> None:
        program = self.engines.get_program(task.builder, task.precision).program
        self._run_with_fp32_fallback(task, tile, self._get_output_views(task, program, tile))

    def _blend_tiles(self, task: _ImageTask, tiles: Sequence[Tile]) -> None:
        for tile in tiles:
            run_tile = partial(self._run_with_fp32_fallback, task, tile)
            blend_tile(tile, task.builder.halo, task.arrays, self._get_output_specs(task), run_tile)

    def _run_with_fp32_fallback(self, task: _ImageTask, tile: Tile, views: Mapping[str, OutputView]) -> None:
        if not self._run_request(task, tile, views, task.precision):
            self._rerun_in_fp32(task, tile, views)

    def _rerun_in_fp32(self, task: _ImageTask, tile: Tile, views: Mapping[str, OutputView]) -> None:
        if not self._has_overflowed:
            self._has_overflowed = True
            log.warning("%s overflowed. Tiles that do are computed again in fp32.", task.precision)
        if task.precision == "fp32" or not self._run_request(task, tile, views, "fp32"):
            raise ModelError(f"{self.cascade.model.name} returns values that are not finite. Check its weights.")

    def _run_request(self, task: _ImageTask, tile: Tile, views: Mapping[str, OutputView], precision: Precision) -> bool:
        """Return whether the result is finite."""
        if task.cancellation and task.cancellation.is_set():
            raise CancelledError
        compiled = self.engines.get_program(task.builder, precision)
        request = self._create_request(task, tile, views, compiled.program)
        compiled.engine.run(request)
        return _check_flags(request)

    def _create_request(
        self, task: _ImageTask, tile: Tile, views: Mapping[str, OutputView], program: Program, *, is_whole: bool = False
    ) -> InferenceRequest:
        inputs: dict[str, Array] = {}
        for name, spec in program.inputs.items():
            if name == DETAIL.name:
                inputs[name] = self._detail
            elif name in tile.inputs:
                inputs[name] = tile.inputs[name]
            else:
                inputs[name] = task.arrays[name] if is_whole else tile.get_input_view(task.arrays[name], spec)
        outputs = dict(views)
        for spec in (RANGE_CHECK, OVERFLOW_CHECK):
            if spec.name in program.outputs:
                outputs[spec.name] = OutputView(np.zeros((1, 1, 1, 1), spec.dtype), (0, 0, 0, 0))
        return InferenceRequest(tile.sizes, inputs, outputs, task.is_repeated_shape, task.is_warmup)

    def _reduce_tile_size(self, tile: Tile, halo: int, error: OutOfMemoryError) -> None:
        if not self.planner.reduce_tile_size(tile, halo):
            height, width = tile.sizes.values()
            raise OutOfMemoryError(
                f"{error} Even the smallest tile ({width}×{height}, streams={self.engines.context_count}) does not "
                f"fit on {self.engines.backend.device}. Free memory or pass streams=1."
            ) from error
        # A handler that keeps the record must not keep the traceback, whose frames hold device memory.
        tile_size = math.isqrt(self.planner.max_tile_area)
        log.warning("%s Continuing with tiles of about %d pixels a side.", str(error), tile_size)
        self.engines.release_memory()


def _check_flags(request: InferenceRequest) -> bool:
    """Return whether a completed request's result is finite. Raises `InputError` if its input was out of range."""
    if view := request.outputs.get(RANGE_CHECK.name):
        if not math.isfinite(excess := cast(np.ndarray, view.array).item()):
            raise InputError("The image holds NaN or infinity. Replace them first, for example with numpy.nan_to_num.")
        if excess:
            raise InputError("A float image must lie in [0, 1], and this one does not. Scale it, or pass it as uint8.")
    view = request.outputs.get(OVERFLOW_CHECK.name)
    return view is None or math.isfinite(cast(np.ndarray, view.array).item())


def _wait_for_all(waits: Sequence[Callable[[], None]]) -> None:
    """Call each, even after one fails: nothing may write to the caller's arrays once an error is raised."""
    errors = []
    for wait_for_request in waits:
        try:
            wait_for_request()
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]
