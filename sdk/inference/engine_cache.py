"""One engine for each program and precision, on the fastest backend that can run it."""

import threading
from dataclasses import dataclass

from engines.graph.program import Program
from engines.interfaces import Backend, Engine, Precision
from engines.registry import CandidateList, select_backend
from sdk.config import UpscalerConfig
from sdk.errors import BackendError
from sdk.inference.precision import is_accurate_enough, list_verified_precisions, validate_precision
from sdk.inference.programs import Cascade, ProgramBuilder, UpscaleProgramBuilder
from sdk.pixel_formats.array import RGB24
from sdk.pixel_formats.base import PixelFormat


@dataclass(frozen=True)
class CompiledProgram:
    """A program, its engine, and what that engine runs on."""

    program: Program
    engine: Engine
    backend: Backend
    precision: Precision


class EngineCache:
    """The only part of `sdk` that chooses backends and precisions. Safe to use from several threads.

    The attribute `backend` is the one that runs 8-bit RGB. It sets the device and the tile limits.

    Args:
        cascade: The stages to run.
        config: Gives the backend's name and the number of streams.
        precision: `None` selects one for each bit depth.
        backend: The backend of highest priority to consider.
    """

    def __init__(self, cascade: Cascade, config: UpscalerConfig, precision: Precision | None, backend: Backend) -> None:
        if precision:
            validate_precision(precision, cascade.model, cascade.stages, backend)
        self._cascade, self._requested_precision = cascade, precision
        self._candidates = CandidateList(backend, config.backend, config.streams)
        self._default_builder = UpscaleProgramBuilder(cascade, RGB24)
        self._lock = threading.Lock()

        # Compiled now and with no fallback, so that `select_backend` sees the failure and reports it.
        precisions = self._list_precisions(RGB24)
        self.backend, precision, program = next(
            self._candidates.iterate(precisions, self._default_builder.build_program)
        )
        engine = self.backend.build_engine(program, precision)
        self.default_program = CompiledProgram(program, engine, self.backend, precision)
        self._programs: dict[tuple[ProgramBuilder, Precision], CompiledProgram]
        self._programs = {(self._default_builder, precision): self.default_program}
        self._selected_precisions = {precisions: precision}

    @property
    def context_count(self) -> int:
        """The number of requests that one engine runs concurrently."""
        return self.backend.context_count

    def get_tile_element_budget(self) -> int:
        """Return the preferred number of elements in a tile's largest tensor."""
        return self.backend.get_tile_element_budget()

    def get_max_input_size(self) -> int:
        """Return the limit on a tile's height and width."""
        return self.backend.get_max_input_size(self._cascade.model.shape_profile)

    def select_precision(self, pixel_format: PixelFormat) -> Precision:
        """Return the fastest precision that is accurate enough for the bit depth of `pixel_format`."""
        precisions = self._list_precisions(pixel_format)
        if len(precisions) > 1 and precisions not in self._selected_precisions:
            with self._lock:
                _, precision, _ = next(self._candidates.iterate(precisions, self._default_builder.build_program))
                self._selected_precisions[precisions] = precision
        return self._selected_precisions.get(precisions, precisions[0])

    def get_program(self, builder: ProgramBuilder, precision: Precision) -> CompiledProgram:
        """Return the program of `builder`, compiling it on first use. Raises `BackendError` if no backend can."""
        key = (builder, precision)
        if (compiled := self._programs.get(key)) is None:
            with self._lock:
                if (compiled := self._programs.get(key)) is None:
                    compiled = self._programs[key] = self._compile_program(builder, precision)
        return compiled

    def release_memory(self) -> None:
        """Free every engine's buffers. The engines remain usable."""
        for compiled in list(self._programs.values()):
            compiled.engine.close()

    def close(self) -> None:
        """Free and discard every engine."""
        with self._lock:
            self.release_memory()
            self._programs.clear()

    def _list_precisions(self, pixel_format: PixelFormat) -> tuple[Precision, ...]:
        if self._requested_precision:
            return (self._requested_precision,)
        model, last_stage = self._cascade.model, self._cascade.upscaling_stages[-1]
        verified = list_verified_precisions(model, self._cascade.stages)
        return tuple(
            precision for precision in verified if is_accurate_enough(precision, model, last_stage, pixel_format.bits)
        )

    def _compile_program(self, builder: ProgramBuilder, precision: Precision) -> CompiledProgram:
        errors = []
        for backend, _, program in self._candidates.iterate([precision], builder.build_program):
            try:
                return CompiledProgram(program, backend.build_engine(program, precision), backend, precision)
            except BackendError as error:
                errors.append(str(error))
        raise BackendError(" ".join(errors))


def create_engine_cache(
    cascade: Cascade, config: UpscalerConfig, precision: Precision | None, *, plan: bool = False
) -> EngineCache:
    """Return a cache on the fastest backend that `config` allows. Without `precision`, each input selects one."""
    return select_backend(
        lambda backend: EngineCache(cascade, config, precision, backend),
        config.backend,
        config.device,
        config.streams,
        plan=plan,
    )
