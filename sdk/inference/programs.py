"""The program that upscales one pixel format: preprocessing, the model's stages, and postprocessing."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import onnx

from engines.graph.builder import GraphBuilder
from engines.graph.program import Program, ProgramStep
from engines.graph.tensor_spec import TensorSpec
from engines.interfaces import Precision
from sdk.inference.resizing import Resizer, rename_output_dims
from sdk.models.architectures import STAGES, StageName
from sdk.models.model import Model
from sdk.pixel_formats import alpha, luma
from sdk.pixel_formats.base import FLOAT, PixelFormat, make_image_spec

RESULT = "result"
OVERFLOW_CHECK = TensorSpec("total", FLOAT, (1, 1, 1, 1))
"""The sum of the result before it is clipped. It is finite only if every value was."""
DETAIL = TensorSpec("detail", FLOAT, (1, 1, 1, 1))
REFERENCE_RESIDUAL = "reference_residual"
"""The luma detail that reference images add."""
INPUT_COLOR = "colour"
"""The input as float RGB, for a network that takes luma."""


class ProgramBuilder(Protocol):
    """Describes a program, and is its key in the engine cache. Hashable."""

    @property
    def multiple(self) -> int:
        """The alignment of a tile's offset and size, in input pixels."""

    @property
    def halo(self) -> int:
        """The overlap that tiles need, in input pixels."""

    def build_program(self, precision: Precision) -> Program:
        """Return the program, with its stages in `precision`."""


def add_overflow_check(graph: GraphBuilder, tensor: str, precision: Precision) -> None:
    """Add the output `OVERFLOW_CHECK` for `tensor`, if `precision` can overflow."""
    if precision == "fp16":
        graph.add_output(graph.add_node("ReduceSum", tensor), OVERFLOW_CHECK)


@dataclass(frozen=True, eq=False)
class Cascade:
    """A model, and the `detail` that decides which of its stages run."""

    model: Model
    detail: float
    has_detail_input: bool = False
    """Programs read `detail` from an input, so that one compiled engine serves every value above 0."""

    @property
    def stages(self) -> tuple[StageName, ...]:
        """The stages that may run."""
        stages = self.model.manifest.architecture.stages
        return stages if self.detail else stages[:1]

    @property
    def upscaling_stages(self) -> tuple[StageName, ...]:
        """The stages that run without a reference image."""
        return tuple(stage for stage in self.stages if STAGES[stage].role != "reference")

    @property
    def is_luma_only(self) -> bool:
        return self.model.manifest.stages[self.stages[0]].channels == 1

    def build_preprocess_step(self, pixels: PixelFormat) -> ProgramStep:
        """Return the step from the planes `in.*` to `image`, and to `INPUT_COLOR` for a network that takes luma."""
        graph = GraphBuilder("pack")
        color, alpha_plane = pixels.add_unpack_nodes(graph)
        if alpha_plane:
            graph.add_output(alpha_plane, make_image_spec("alpha", channels=1))
            if pixels.alpha == "soft":
                color = alpha.bleed_color(graph, color, alpha_plane)
        if self.is_luma_only:
            graph.add_output(luma.to_luma(graph, color), make_image_spec("image", channels=1))
        graph.add_output(color, make_image_spec(INPUT_COLOR if self.is_luma_only else "image"))
        return ProgramStep(graph.build(), self.model.shape_profile.align_to(pixels.multiple))


@dataclass(frozen=True)
class UpscaleProgramBuilder:
    """Builds the program from the planes `in.*` to the planes `result.*`."""

    cascade: Cascade
    pixels: PixelFormat
    explain: bool = False
    """Also write an image of each stage, as the planes `STAGE.*`."""
    has_reference_residual: bool = False
    """Add the input `REFERENCE_RESIDUAL` to the result's luma."""
    resizer: Resizer | None = None
    halo_factor: float = field(default=1, compare=False)
    """Multiplies the stages' measured halos. The program does not depend on it."""

    @property
    def multiple(self) -> int:
        return self.pixels.multiple

    @property
    def halo(self) -> int:
        cascade = self.cascade
        stage_halos = (
            math.ceil(cascade.model.manifest.stages[stage].halo * self.halo_factor)
            for stage in cascade.upscaling_stages
        )
        halo = max(luma.CUBIC_RADIUS * cascade.is_luma_only, *stage_halos) + 2 * (self.multiple - 1)
        halo += alpha.BLEED_RADIUS if self.pixels.alpha == "soft" else 0
        return halo + (self.resizer.get_halo(self.multiple) if self.resizer else 0)

    def build_program(self, precision: Precision) -> Program:
        preprocess = self.cascade.build_preprocess_step(self.pixels)
        stages = (self.cascade.model.create_step(stage, precision) for stage in self.cascade.upscaling_stages)
        profile = self.resizer.extend_profile(preprocess.sizes) if self.resizer else preprocess.sizes
        return Program((preprocess, *stages, ProgramStep(self._build_postprocess_graph(precision), profile)))

    def _build_postprocess_graph(self, precision: Precision) -> onnx.ModelProto:
        cascade, pixels = self.cascade, self.pixels
        graph, scale = GraphBuilder("finish"), cascade.model.manifest.scale
        result = self._add_result_nodes(graph)
        add_overflow_check(graph, result, precision)

        alpha_plane = None
        if pixels.alpha != "none":
            upsample = alpha.upsample_alpha if pixels.alpha == "soft" else alpha.upsample_nearest
            alpha_plane = upsample(graph, graph.add_input(make_image_spec("alpha", channels=1)), scale)
        input_color = graph.add_input(make_image_spec(INPUT_COLOR)) if cascade.is_luma_only else None

        def to_rgb(tensor: str) -> str:
            return luma.merge_chroma(graph, tensor, input_color, scale) if input_color else tensor

        if self.resizer:
            resize = self.resizer.add_inputs(graph)
            pixels.add_pack_nodes(graph, resize(to_rgb(result)), alpha_plane and resize(alpha_plane), RESULT, 1)
            model = graph.build()
            rename_output_dims(model, RESULT)
            return model

        pixels.add_pack_nodes(graph, to_rgb(result), alpha_plane, RESULT, scale)
        for stage in cascade.upscaling_stages if self.explain else ():
            image = graph.add_node("Add", stage, 0.5) if STAGES[stage].role == "texture" else stage
            pixels.add_pack_nodes(graph, to_rgb(image), alpha_plane, stage, scale)
        reference_stage = cascade.model.manifest.architecture.reference_stage
        if self.explain and self.has_reference_residual and reference_stage:
            image = luma.to_gray_rgb(graph, graph.add_node("Add", REFERENCE_RESIDUAL, 0.5))
            pixels.add_pack_nodes(graph, image, alpha_plane, reference_stage, scale)
        return graph.build()

    def _add_result_nodes(self, graph: GraphBuilder) -> str:
        """Add the stages' outputs as inputs of `graph`, and return their blend by `detail`."""
        cascade, stages = self.cascade, self.cascade.upscaling_stages
        first, last, scale = stages[0], stages[-1], cascade.model.manifest.scale
        is_blended = first != last and (cascade.has_detail_input or cascade.detail < 1)
        for stage in stages if self.explain else (first, last) if is_blended else (last,):
            graph.add_input(make_image_spec(stage, scale, 1 if cascade.is_luma_only else 3))
        result: str = last
        detail: str | float = float(cascade.detail)
        if cascade.has_detail_input and (is_blended or self.has_reference_residual):
            detail = graph.add_input(DETAIL)
        if is_blended:
            result = graph.add_node("Add", first, graph.add_node("Mul", graph.add_node("Sub", last, first), detail))
        if self.has_reference_residual:
            residual = graph.add_input(make_image_spec(REFERENCE_RESIDUAL, scale, 1))
            result = graph.add_node("Add", result, graph.add_node("Mul", residual, detail))
        return result
