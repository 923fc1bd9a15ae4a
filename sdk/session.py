"""A model that is loaded in this process, and the path of one image through it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from engines.cuda import driver
from engines.utils.files import hash_bytes
from sdk.adapters.array import ArrayAdapter, bind_output
from sdk.adapters.base import ImageAdapter, get_named_planes
from sdk.adapters.cuda_streams import collect_stream_handles
from sdk.adapters.factory import create_adapter
from sdk.config import UpscalerConfig
from sdk.errors import OptionError
from sdk.inference.engine_cache import create_engine_cache
from sdk.inference.executor import TileExecutor
from sdk.inference.programs import REFERENCE_RESIDUAL, RESULT, Cascade, UpscaleProgramBuilder
from sdk.inference.resizing import Resizer
from sdk.inference.tile_cache import TileCache
from sdk.inference.tiling import Tile
from sdk.loader import resolve_model
from sdk.models.architectures import STAGES, STANDALONE_STAGES
from sdk.models.catalog import get_pretrained_manifest_path
from sdk.models.manifest import PRECISIONS
from sdk.utils.validation import validate_choice, validate_image_size

if TYPE_CHECKING:
    from sdk.reference.alignment.registration import ReferenceReport
    from sdk.reference.sources import ReferenceProvider

_INT8_HALO_FACTOR = 1.6
"""Halos are measured in FP32. In INT8 a smaller difference can change a rounding, and so spreads further."""


class Session:
    """The engines and threads behind an `Upscaler`. Thread-safe, but valid only in the process that created it."""

    def __init__(self, config: UpscalerConfig) -> None:
        resolved = resolve_model(
            config.model, config.precision, cpu_only=config.is_cpu_only, device=config.device, backend=config.backend
        )
        if resolved.stage and STAGES[resolved.stage].role == "texture":
            raise OptionError(
                f"{config.model} is texture alone, not an image. Pass the model's own file and detail=0.5."
            )
        if resolved.precision and config.precision not in ("auto", resolved.precision):
            raise OptionError(f"{config.model} is {resolved.precision}, not {config.precision}. Omit precision.")
        precision_name = resolved.precision or config.precision
        precision = None if precision_name == "auto" else validate_choice("precision", precision_name, PRECISIONS)
        has_gpu = not config.is_cpu_only and driver.get_device_count() > 0
        detail = 0.0 if resolved.stage in STANDALONE_STAGES else config.detail
        cascade = Cascade(
            resolved.model if resolved.plan else resolved.model.drop_plans(), detail, has_detail_input=has_gpu
        )
        self.engines = create_engine_cache(cascade, config, precision, plan=resolved.plan)
        self.cascade, self.scale = cascade, resolved.model.manifest.scale
        self.executor = TileExecutor(self.cascade, self.engines, config.tile)
        self.last_program = self.engines.default_program
        self.process_id = os.getpid()
        self._last_builder: tuple[object, UpscaleProgramBuilder | None] = None, None

        is_pretrained = resolved.model.path == get_pretrained_manifest_path(resolved.model.name)
        self.config = config if is_pretrained else replace(config, model=Path(config.model).expanduser().absolute())
        """Loads the same model from any working directory."""

        # Batch journals and video jobs store the fingerprint, so default array options add nothing to it.
        graphs = [resolved.model.manifest.stages[stage].graphs for stage in cascade.stages]
        array_options = (config.channel_order, config.layout) if config.is_bgr or config.is_planar else ()
        key = (graphs, cascade.detail, precision, config.tile, config.matching, *array_options)
        self.fingerprint = hash_bytes(repr(key).encode())

    def adapt_input(self, img: Any) -> ImageAdapter:
        """Return the adapter of the caller's `img`. Raises `InputError` if it is not a supported image."""
        config = self.config
        image = create_adapter(img, bgr=config.is_bgr, planar=config.is_planar, backend=self.executor.async_backend)
        validate_image_size(*image.size)
        return image

    def create_task(
        self,
        source: ImageAdapter,
        output_size: tuple[int, int],
        references: "ReferenceProvider | None" = None,
        *,
        out: Any = None,
        cuda_stream: Any = None,
        tile_cache: TileCache | None = None,
        is_warmup: bool = False,
    ) -> Callable[[], Any]:
        """Do what must precede the next frame, and return a function that completes the result and returns it.

        On a GPU, without references or a tile cache, that function only waits.
        """
        source, target = (
            (source, source.allocate_output(output_size)) if out is None else bind_output(source, out, output_size)
        )
        self.synchronize_streams([source, target], cuda_stream)
        self.executor.record_input_size(source.size)
        fill_target: Callable[..., Any] = partial(self.upscale, source, {RESULT: target}, references)
        if self.executor.async_backend and not (references or tile_cache):
            builder, precision = (
                self._create_builder(source, output_size),
                self.executor.select_precision(source.format),
            )
            arrays = get_named_planes({"in": source, RESULT: target})
            fill_target = self.executor.submit(
                builder, precision, source.size, arrays, (), output_size, is_warmup=is_warmup
            )
            self.last_program = self.engines.get_program(builder, precision)
        elif tile_cache and all(isinstance(plane, np.ndarray) for plane in source.planes.values()):
            builder, precision = (
                self._create_builder(source, output_size),
                self.executor.select_precision(source.format),
            )
            specs = self.engines.get_program(builder, precision).program.tensors
            tiles = self.executor.planner.plan_tiles(source.size, builder, output_size)
            fill_target = tile_cache.create_task(source, target, tiles, specs, fill_target)

        def complete_task() -> Any:
            fill_target()
            return target.unwrap()

        return complete_task

    def upscale(
        self,
        source: ImageAdapter,
        targets: Mapping[str, ImageAdapter],
        references: "ReferenceProvider | None",
        skipped_tiles: Sequence[Tile] = (),
    ) -> list["ReferenceReport"]:
        """Fill `targets`: `RESULT`, and optionally an image of each stage. Return a report on each reference."""
        explain, output_size = len(targets) > 1, targets[RESULT].size
        arrays = get_named_planes({"in": source, **targets})
        reports: list[ReferenceReport] = []
        if references:
            from sdk.reference.transfer.pipeline import transfer_detail

            arrays[REFERENCE_RESIDUAL], reports = transfer_detail(
                source, references, self.executor, self.config.matching, explain=explain
            )
        has_residual = any(report.used for report in reports) or (explain and bool(references))
        builder = self._create_builder(source, output_size, explain, has_residual)
        precision = self.executor.select_precision(source.format)
        self.executor.run(builder, precision, source.size, arrays, skipped_tiles, output_size)
        self.last_program = self.engines.get_program(builder, precision)
        return reports

    def count_tiles(self, source: ImageAdapter, output_size: tuple[int, int]) -> int:
        """Return the number of tiles into which `source` is split."""
        return len(
            self.executor.planner.plan_tiles(source.size, self._create_builder(source, output_size), output_size)
        )

    def synchronize_streams(self, images: Iterable[ImageAdapter], cuda_stream: Any = None) -> None:
        """Wait for `cuda_stream`, and for the stream on which each CUDA array among `images` may be in use."""
        arrays = [image for image in images if isinstance(image, ArrayAdapter)]
        for handle in collect_stream_handles(arrays, cuda_stream):
            self.engines.backend.synchronize_stream(handle)

    def _create_builder(
        self, source: ImageAdapter, output_size: tuple[int, int], explain: bool = False, has_residual: bool = False
    ) -> UpscaleProgramBuilder:
        pixel_format, size = source.format, source.size
        key, (last_key, builder) = (pixel_format, size, output_size, explain, has_residual), self._last_builder
        if builder is None or key != last_key:
            manifest = self.cascade.model.manifest
            has_exact_tiles = not (manifest.blend or manifest.sizes.fixed)
            is_int8 = self.executor.select_precision(pixel_format) == "int8"
            halo_factor = _INT8_HALO_FACTOR if is_int8 and has_exact_tiles else 1
            resizer = Resizer.from_sizes(size, output_size, self.scale)
            builder = UpscaleProgramBuilder(self.cascade, pixel_format, explain, has_residual, resizer, halo_factor)
            self._last_builder = key, builder
        return builder
