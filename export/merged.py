"""A whole model as one graph from `input` to `output`, for other tools."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import onnx

from engines.graph.merge import rename_values
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.graph.proto import set_repeated_field
from engines.graph.simplify import merge_steps
from engines.graph.static_shapes import set_input_shapes
from engines.graph.tensor_spec import TensorSpec
from engines.interfaces import Precision
from sdk.conversion.samples import load_samples
from sdk.conversion.stage_runner import compile_stage
from sdk.conversion.verification import MIN_PSNR, compute_error_metrics
from sdk.errors import ModelError, OptionError
from sdk.inference.programs import OVERFLOW_CHECK, Cascade, UpscaleProgramBuilder
from sdk.models.model import Model
from sdk.pixel_formats.array import RGB24, ArrayFormat
from sdk.pixel_formats.base import RANGE_CHECK

IoType = Literal["float32", "uint8"]

_PIXEL_FORMATS = {"float32": ArrayFormat(np.dtype(np.float32), planar=True), "uint8": RGB24}
_TENSOR_NAMES = {"in.pixels": "input", "result.pixels": "output"}
_MAX_TENSOR_ELEMENTS = 2**31 - 1
"""TensorRT's limit."""
_SIZE_KEY = "sr_sdk.size"


@dataclass(frozen=True)
class MergedOptions:
    """The interface of a merged graph."""

    io: IoType = "float32"
    """`float32` is NCHW RGB in [0, 1], and `uint8` is NHWC RGB."""
    size: tuple[int, int] | None = None
    """The only height and width of the input. By default they are dynamic, unless the model fixes them."""

    @classmethod
    def from_graph(cls, graph: onnx.ModelProto) -> Self:
        """Return the options that `build_merged_graph` was given."""
        size = next((entry.value for entry in graph.metadata_props if entry.key == _SIZE_KEY), None)
        height, _, width = (size or "").partition(",")
        is_uint8 = any(value.type.tensor_type.elem_type == onnx.TensorProto.UINT8 for value in graph.graph.input)
        return cls("uint8" if is_uint8 else "float32", (int(height), int(width)) if size else None)


def build_merged_step(model: Model, options: MergedOptions, precision: Precision) -> ProgramStep:
    """Return the model as one step, with symbolic dimensions and the profile that `options` ask for."""
    builder = UpscaleProgramBuilder(Cascade(model, 1.0), _PIXEL_FORMATS[options.io])
    steps = builder.build_program(precision).steps
    for graph in (steps[0].graph, steps[-1].graph):
        flags = RANGE_CHECK.name, OVERFLOW_CHECK.name
        set_repeated_field(graph.graph.output, (value for value in graph.graph.output if value.name not in flags))
        rename_values(graph, _TENSOR_NAMES)
    step = merge_steps(Program(tuple(replace(step) for step in steps)))
    step.graph.graph.name = model.name
    if options.size is None:
        return step
    _validate_size(model, options.size)
    sizes = dict(zip(("height", "width"), options.size, strict=True))
    return replace(step, sizes=ShapeProfile(sizes, sizes, sizes))


def build_merged_graph(model: Model, options: MergedOptions, precision: Precision = "fp32") -> onnx.ModelProto:
    """Return the merged graph, after comparing its FP32 form with the stages."""
    _verify_merged_graph(model)
    step = build_merged_step(model, options, precision)
    graph = step.graph
    if step.sizes.min == step.sizes.max:
        for value in (*graph.graph.input, *graph.graph.output):
            spec = TensorSpec.read(value)
            value.CopyFrom(replace(spec, dims=spec.shape(step.sizes.min)).value_info())
    if options.size:
        graph.metadata_props.add(key=_SIZE_KEY, value="{},{}".format(*options.size))
    return graph


def _verify_merged_graph(model: Model) -> None:
    step = build_merged_step(model, MergedOptions(), "fp32")
    assert step.reference_graph
    merged, stages = compile_stage(step.graph), onnx.load_from_string(step.reference_graph)
    images = load_samples(None, model.manifest.sizes, {"deterministic": step.graph}).verification[:2]
    # With dynamic shapes, OpenVINO fails to compile a DepthToSpace that feeds a SpaceToDepth.
    pairs = [
        (merged(image), compile_stage(set_input_shapes(stages, {"input": image.shape}))(image)) for image in images
    ]
    metrics = compute_error_metrics(pairs)
    if metrics.psnr < MIN_PSNR["fp32"]:
        raise ModelError(
            f"The merged graph does not match the stages: {metrics.psnr} dB, expected {MIN_PSNR['fp32']}. "
            "Export without --merged."
        )


def _validate_size(model: Model, size: tuple[int, int]) -> None:
    constraints, (height, width) = model.manifest.sizes, size
    nearest = constraints.fixed or (constraints.round_up(height), constraints.round_up(width))
    if size != nearest:
        raise OptionError(
            f"--size cannot be {width}x{height} for {model.name}. The nearest size that it accepts is "
            f"{nearest[1]}x{nearest[0]}."
        )
    max_area = _MAX_TENSOR_ELEMENTS // max(stage.widest for stage in model.manifest.stages.values())
    if height * width > max_area:
        raise OptionError(
            f"--size cannot be {width}x{height}: one engine of {model.name} takes at most {max_area:,} pixels. "
            "Export a smaller size, and tile the image."
        )
