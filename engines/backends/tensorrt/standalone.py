"""A plan with no manifest or ONNX graph: its signature is read from the engine, and generated steps convert to it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from engines.backends.tensorrt.executor import LoadedPlan
from engines.backends.tensorrt.library import TensorRtLibrary
from engines.cuda.device import Device
from engines.errors import BackendError
from engines.graph.builder import GraphBuilder
from engines.graph.program import PlanFile, ProgramStep, ShapeProfile
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from engines.utils.files import hash_bytes

PLAN_INPUT, PLAN_OUTPUT = "plan.input", "plan.output"
PLAN_OPERATOR = "TensorRtPlan"
"""The only node of a graph that stands for a plan. No runtime has this operator."""

_DTYPES = {"FLOAT": np.float32, "HALF": np.float16, "UINT8": np.uint8}
_SIZE_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class StandalonePlan(PlanFile):
    """A plan from one image to a larger one. Float tensors are in [0, 1], and uint8 tensors in [0, 255]."""

    data: bytes
    input: TensorSpec
    output: TensorSpec
    is_channels_last: bool
    channel_count: int
    scale: int
    multiple: int
    """What the height and width must be multiples of."""
    profile: ShapeProfile

    def create_step(self, stage: str) -> ProgramStep:
        """Return the plan as a step from `image` to `stage`, both NCHW FP32."""
        image, result = (
            TensorSpec(name, np.dtype(np.float32), _create_dims(self.channel_count, scale, is_channels_last=False))
            for name, scale in (("image", 1), (stage, self.scale))
        )
        return _create_stub_step(image, result, self)


def inspect_plan(library: TensorRtLibrary, gpu: Device, path: Path) -> StandalonePlan:
    """Load the plan at `path`, and read its signature.

    Raises:
        BackendError: TensorRT cannot load it on this GPU.
        ValueError: It does not upscale one image.
    """
    data = path.read_bytes()
    with gpu.activate():
        loaded = LoadedPlan(library, gpu, data)
        engine, trt = loaded.engine, library.trt
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        outputs = [name for name in names if name not in inputs]
        if len(inputs) != 1 or len(outputs) != 1:
            raise ValueError(f"it has the inputs {inputs} and the outputs {outputs}, expected one of each")
        dtypes = [_read_dtype(trt, engine, name) for name in (*inputs, *outputs)]
        shapes = [tuple(engine.get_tensor_shape(inputs[0]))] * 3
        if -1 in shapes[0]:
            shapes = [tuple(shape) for shape in engine.get_tensor_profile_shape(inputs[0], 0)]
        is_channels_last, channel_count = _read_layout(shapes[0])
        axes = slice(1, 3) if is_channels_last else slice(2, 4)
        profile = ShapeProfile(*(dict(zip(("height", "width"), shape[axes], strict=True)) for shape in shapes))
        input_spec = TensorSpec(inputs[0], dtypes[0], _create_dims(channel_count, 1, is_channels_last))
        scale, multiple = _probe_scale(loaded.context, input_spec, outputs[0], profile)
        del engine, loaded
    output_spec = TensorSpec(outputs[0], dtypes[1], _create_dims(channel_count, scale, is_channels_last))
    checksum = hash_bytes(data)
    signature = input_spec, output_spec, is_channels_last, channel_count, scale, multiple, profile
    return StandalonePlan(path, checksum, checksum, data, *signature)


def expand_step(step: ProgramStep, plan: StandalonePlan) -> tuple[ProgramStep, ProgramStep, ProgramStep]:
    """Return the steps that convert `image` to the plan's input, run the plan, and convert its output back."""
    (image,), (result,) = step.inputs.values(), step.outputs.values()
    plan_input, plan_output = replace(plan.input, name=PLAN_INPUT), replace(plan.output, name=PLAN_OUTPUT)

    before = GraphBuilder("to_plan")
    values = before.add_input(image)
    if plan_input.dtype == np.uint8:
        values = before.add_node("Round", before.add_node("Clip", before.add_node("Mul", values, 255.0), 0.0, 255.0))
    if plan.is_channels_last:
        values = before.add_node("Transpose", values, perm=[0, 2, 3, 1])
    before.add_output(before.cast(values, plan_input.dtype), plan_input)

    after = GraphBuilder("from_plan")
    values = after.cast(after.add_input(plan_output), np.float32)
    if plan.is_channels_last:
        values = after.add_node("Transpose", values, perm=[0, 3, 1, 2])
    after.add_output(after.add_node("Div", values, 255.0) if plan_output.dtype == np.uint8 else values, result)
    plan_step = _create_stub_step(plan_input, plan_output, plan)
    return ProgramStep(before.build(), step.sizes), plan_step, ProgramStep(after.build(), step.sizes)


def _create_stub_step(input_spec: TensorSpec, output_spec: TensorSpec, plan: StandalonePlan) -> ProgramStep:
    graph = GraphBuilder(plan.path.name)
    graph.add_output(graph.add_node(PLAN_OPERATOR, graph.add_input(input_spec), sha256=plan.sha256), output_spec)
    return ProgramStep(graph.build(), plan.profile, plan)


def _create_dims(channel_count: int, scale: int, is_channels_last: bool) -> tuple[int | SymbolicDim, ...]:
    sizes = SymbolicDim("height").scale_by(scale), SymbolicDim("width").scale_by(scale)
    return (1, *sizes, channel_count) if is_channels_last else (1, channel_count, *sizes)


def _read_dtype(trt: Any, engine: Any, name: str) -> np.dtype:
    dtype = engine.get_tensor_dtype(name).name
    if dtype not in _DTYPES:
        raise ValueError(f"its tensor {name} is {dtype}, expected one of {', '.join(_DTYPES)}")
    if (tensor_format := engine.get_tensor_format(name)) != trt.TensorFormat.LINEAR:
        raise ValueError(f"its tensor {name} has the format {tensor_format.name}, expected LINEAR")
    return np.dtype(_DTYPES[dtype])


def _read_layout(min_shape: tuple[int, ...]) -> tuple[bool, int]:
    """Return whether the channels come last, and their count."""
    if len(min_shape) == 4 and min_shape[0] == 1:
        # A profile may start at 1×1 pixels, so 3 is the stronger sign of a channel axis.
        for channel_count in (3, 1):
            if channel_count in (min_shape[1], min_shape[3]):
                return min_shape[1] != channel_count, channel_count
    raise ValueError(f"its input has the shape {min_shape}, expected NCHW or NHWC with N = 1 and C = 1 or 3")


def _probe_scale(context: Any, input_spec: TensorSpec, output_name: str, profile: ShapeProfile) -> tuple[int, int]:
    """Return the scale, and the smallest multiple whose odd multiples give an output of exactly that scale."""
    output_shape: tuple[int, ...] = ()
    for multiple in _SIZE_MULTIPLES:
        sizes = {
            name: min((max(size // multiple + 1, 3) | 1) * multiple, profile.max[name])
            for name, size in profile.min.items()
        }
        input_shape = input_spec.shape(sizes)
        if not context.set_input_shape(input_spec.name, input_shape):
            continue
        try:
            output_shape = tuple(context.get_tensor_shape(output_name))
        except ValueError:  # The length of TensorRT's invalid shape is -1.
            continue
        scale = output_shape[2] // input_shape[2] if len(output_shape) == 4 else 0
        if scale > 0 and output_shape == input_spec.shape({name: size * scale for name, size in sizes.items()}):
            return scale, multiple
    if not output_shape:
        raise BackendError(f"TensorRT accepts no shape for {input_spec.name} near the plan's own profile.")
    raise ValueError(f"its output has the shape {output_shape}, expected its input's with an integer scale")
