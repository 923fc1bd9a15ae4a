"""Runs DHN's two networks on host arrays, through the tile executor and therefore on any backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engines.device_array import Array
from engines.graph.builder import GraphBuilder
from engines.graph.program import Program, ProgramStep
from engines.interfaces import Precision
from sdk.adapters.base import ImageAdapter, get_named_planes
from sdk.inference.executor import TileExecutor
from sdk.inference.programs import INPUT_COLOR, Cascade, add_overflow_check
from sdk.models.architectures import StageName
from sdk.pixel_formats import alpha
from sdk.pixel_formats.base import PixelFormat, make_image_spec


@dataclass(frozen=True)
class _PreprocessProgramBuilder:
    """Builds the program from the planes `in.*` to the float RGB tensor."""

    cascade: Cascade
    pixels: PixelFormat

    @property
    def multiple(self) -> int:
        return self.pixels.multiple

    @property
    def halo(self) -> int:
        return alpha.BLEED_RADIUS

    def build_program(self, precision: Precision) -> Program:
        return Program((self.cascade.build_preprocess_step(self.pixels),))


@dataclass(frozen=True)
class _StageProgramBuilder:
    """Builds the program from one stage's inputs to `result`."""

    cascade: Cascade
    stage: StageName
    multiple = 1

    @property
    def halo(self) -> int:
        return self.cascade.model.manifest.stages[self.stage].halo

    def build_program(self, precision: Precision) -> Program:
        step, graph = self.cascade.model.create_step(self.stage, precision), GraphBuilder("finish")
        manifest = self.cascade.model.manifest
        graph.add_input(step.outputs[self.stage])
        add_overflow_check(graph, self.stage, precision)
        graph.add_output(self.stage, make_image_spec("result", manifest.scale, manifest.stages[self.stage].channels))
        return Program((step, ProgramStep(graph.build(), step.sizes)))


@dataclass(frozen=True)
class DhnRunner:
    """Inference of the IHN and the EHN on H×W float32 planes."""

    executor: TileExecutor
    precision: Precision

    @property
    def scale(self) -> int:
        return self.executor.cascade.model.manifest.scale

    def convert_to_rgb(self, source: ImageAdapter) -> np.ndarray:
        """Return `source` as N×3×H×W float32 RGB."""
        planes = get_named_planes({"in": source})
        images = np.empty((next(iter(planes.values())).shape[0], 3, *source.size), np.float32)
        self.executor.run(
            _PreprocessProgramBuilder(self.executor.cascade, source.format),
            "fp32",
            source.size,
            planes | {INPUT_COLOR: images},
        )
        return images

    def run_ihn(self, luma: np.ndarray) -> np.ndarray:
        """Return the upscaled `luma`."""
        return self._run_stage("ihn", 1, luma.shape, image=luma)[0]

    def run_ehn(self, difference: np.ndarray, reference: np.ndarray, ihn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the high-frequency residual and its confidence, from three planes at output resolution."""
        size = [length // self.scale for length in ihn.shape]
        detail, confidence = self._run_stage("ehn", 2, size, difference=difference, reference=reference, ihn=ihn)
        return detail, confidence

    def _run_stage(self, stage: StageName, channel_count: int, size: Sequence[int], **planes: np.ndarray) -> np.ndarray:
        height, width = size
        result = np.empty((1, channel_count, self.scale * height, self.scale * width), np.float32)
        arrays: dict[str, Array] = {name: plane[None, None] for name, plane in planes.items()}
        self.executor.run(
            _StageProgramBuilder(self.executor.cascade, stage),
            self.precision,
            (height, width),
            arrays | {"result": result},
        )
        return result[0]
