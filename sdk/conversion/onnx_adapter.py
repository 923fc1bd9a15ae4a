"""Adapts a third-party ONNX graph to a stage graph: FP32, NCHW, in [0, 1], with an output of `scale` times the input.

Layout, scale, cropping, size constraints and value range are found by running the graph.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import compose, helper, inliner, version_converter

from engines.graph.builder import IR_VERSION, OPSET, GraphBuilder
from engines.graph.fp16 import convert_to_fp32
from engines.graph.proto import set_repeated_field
from engines.graph.tensor_spec import TensorSpec
from sdk.conversion.stage_runner import StageFunction, compile_stage
from sdk.conversion.value_range import UNIT_RANGE, ValueRange, find_value_ranges
from sdk.errors import BackendError, ModelError
from sdk.models.architectures import StageName
from sdk.models.manifest import SizeConstraints
from sdk.pixel_formats.base import make_image_spec

_MULTIPLES = (1, 2, 3, 4, 8, 16, 32, 64)
_PROBE_SIDE_LENGTHS = (64, 256)
"""The second is for networks that crop much of the first, or reject it."""
_MIN_SPATIAL_SIZE = 8
"""A smaller static dimension is taken for the channel axis."""
_DEFAULT_FIXED_SIDE_LENGTH = 256
"""For the dynamic axis of a graph whose other spatial axis is static."""
_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_READ_ERRORS = (DecodeError, onnx.checker.ValidationError, version_converter.ConvertError, RuntimeError, ValueError)


@dataclass(frozen=True)
class AdaptedGraph:
    graph: onnx.ModelProto
    scale: int
    sizes: SizeConstraints


@dataclass(frozen=True)
class _Conventions:
    """How a network's input and output differ from a stage's."""

    channels: int
    is_input_nhwc: bool
    is_output_nhwc: bool = False
    scale: int = 1
    crop: tuple[int, ...] = (0, 0)
    """The output pixels that are missing at each edge, vertically and horizontally. Negative for a surplus."""
    input_range: ValueRange = UNIT_RANGE
    output_range: ValueRange = UNIT_RANGE

    @property
    def padding(self) -> list[int]:
        """The input pixels to add at each edge, to make up for `crop`."""
        return [max(0, math.ceil(pixel_count / self.scale)) for pixel_count in self.crop]


def read_onnx(path: Path) -> onnx.ModelProto:
    """Load the ONNX file at `path` with its external data. Raises `ModelError` if it is not one."""
    try:
        model = onnx.load(path, "protobuf")
        if not model.graph.node:
            raise ValueError("it holds no graph")
    except _READ_ERRORS as error:
        raise _create_read_error(str(path), error) from error
    return model


def adapt_graph(model: onnx.ModelProto, name: str, stage: StageName = "deterministic") -> AdaptedGraph:
    """Return `model` as the graph of `stage`. Raises `ModelError`, which quotes `name`, if it is not an upscaler."""
    try:
        model = _upgrade_model(model)
    except _READ_ERRORS as error:
        raise _create_read_error(name, error) from error
    graph = model.graph
    if len(graph.input) != 1 or len(graph.output) != 1:
        raise ModelError(
            f"{name} has {len(graph.input)} inputs and {len(graph.output)} outputs; expected one of each. "
            "If sr-export wrote it, keep its .json manifest and its other stages beside it."
        )
    convert_to_fp32(graph)
    spec = TensorSpec.read(graph.input[0])
    shape_text = "×".join(str(dim) or "?" for dim in spec.dims)
    if spec.dtype.kind != "f" or len(spec.dims) != 4 or (isinstance(spec.dims[0], int) and spec.dims[0] > 1):
        raise ModelError(f"{name} takes {spec.dtype} {shape_text}. Export it for one float image with four axes.")

    network = compose.add_prefix(model, "net/")
    reason = f"It takes {shape_text}, with no axis of one or three channels."
    for channels, is_nhwc in product((3, 1), (False, True)):
        _, channel_dim, *spatial_dims = (spec.dims[axis] for axis in (_TO_NCHW if is_nhwc else range(4)))
        opposite_dim = spec.dims[1 if is_nhwc else 3]
        is_opposite_channel_axis = isinstance(opposite_dim, int) and opposite_dim < _MIN_SPATIAL_SIZE
        if channel_dim != channels and (isinstance(channel_dim, int) or is_opposite_channel_axis):
            continue
        height, width = (dim if isinstance(dim, int) else _DEFAULT_FIXED_SIDE_LENGTH for dim in spatial_dims)
        fixed_size = (height, width) if any(isinstance(dim, int) for dim in spatial_dims) else None
        try:
            conventions, constraints = _probe_geometry(network, stage, _Conventions(channels, is_nhwc), fixed_size)
        except (BackendError, ModelError) as error:
            reason = str(error)
            continue
        function = compile_stage(_wrap_network(network, stage, conventions))
        try:
            input_range, output_range = find_value_ranges(function, channels, constraints)
        except ModelError as error:
            raise ModelError(f"{name} cannot be used. {error}") from error
        conventions = replace(conventions, input_range=input_range, output_range=output_range)
        return AdaptedGraph(_wrap_network(network, stage, conventions), conventions.scale, constraints)
    raise ModelError(f"{name} cannot be used. {reason}")


def create_fixed_size_constraints(size: tuple[int, int]) -> SizeConstraints:
    """Return the constraints of a graph that takes only `size`. Tiles are aligned to its most likely stride."""
    return SizeConstraints(multiple=math.gcd(*size, 4), fixed=size)


def _create_read_error(name: str, error: Exception) -> ModelError:
    reason = str(error).strip().rpartition("\n")[2]
    return ModelError(f"{name} is not an ONNX model that can be read: {reason}. Copy or export it again.")


def _upgrade_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` in the current IR version and opset, without the irregularities that runtimes tolerate."""
    import onnx_ir  # Slow to import, and not needed for a cached model.
    from onnx_ir.passes import common as passes

    editable = onnx_ir.from_proto(model)
    editable.ir_version = max(model.ir_version, IR_VERSION)
    for graph_pass in (passes.TopologicalSortPass(), passes.RemoveInitializersFromInputsPass()):
        graph_pass(editable)
    model = inliner.inline_local_functions(onnx_ir.to_proto(editable))
    del model.graph.value_info[:]  # Often stale, and the version converter rejects a mismatch.
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    versions = [opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    if not versions:
        raise ValueError("it imports no ONNX opset")
    editable = onnx_ir.from_proto(version_converter.convert_version(model, OPSET) if versions[0] < OPSET else model)
    # Graph rewrites and the quantizer look for weights among the initializers.
    passes.LiftConstantsToInitializersPass(size_limit=0)(editable)
    return onnx_ir.to_proto(editable)


def _probe_geometry(
    network: onnx.ModelProto, stage: StageName, layout: _Conventions, fixed_size: tuple[int, int] | None
) -> tuple[_Conventions, SizeConstraints]:
    """Return the output layout, scale, crop and size constraints of `network` for the input `layout`."""
    probe = _wrap_network(network, stage, layout)
    probe.graph.output[0].type.tensor_type.ClearField("shape")
    run_probe, fallback, errors = compile_stage(probe), None, []
    for size in [fixed_size] if fixed_size else [(length, length) for length in _PROBE_SIDE_LENGTHS]:
        try:
            conventions = _infer_conventions(layout, size, run_probe(_make_gray_image(layout.channels, *size)).shape)
        except (BackendError, ModelError) as error:
            errors.append(error)
            continue
        if not fixed_size:
            function = compile_stage(_wrap_network(network, stage, conventions))
            if constraints := _find_size_constraints(function, layout.channels, conventions.scale):
                return conventions, constraints
        height, width = (length - 2 * padding for length, padding in zip(size, conventions.padding, strict=True))
        fallback = conventions, create_fixed_size_constraints((height, width))
    if fallback is None:
        raise errors[0]
    return fallback


def _infer_conventions(layout: _Conventions, size: tuple[int, int], output_shape: tuple[int, ...]) -> _Conventions:
    """Explain `output_shape` as an integer scale of `size`, less an equal crop at opposite edges."""
    if len(output_shape) == 4 and output_shape[0] == 1 and layout.channels in (output_shape[1], output_shape[3]):
        is_nhwc = output_shape[1] != layout.channels
        output_size = output_shape[1:3] if is_nhwc else output_shape[2:]
        scale = max(1, math.ceil(output_size[0] / size[0] - 0.1))  # A transposed convolution adds a small surplus.
        missing = [scale * length - output_length for length, output_length in zip(size, output_size, strict=True)]
        if all(count % 2 == 0 and abs(count) < length for count, length in zip(missing, size, strict=True)):
            conventions = replace(layout, is_output_nhwc=is_nhwc, scale=scale, crop=tuple(n // 2 for n in missing))
            if all(2 * padding < length for padding, length in zip(conventions.padding, size, strict=True)):
                return conventions
    raise ModelError(
        f"For {layout.channels}×{size[0]}×{size[1]} it returns {output_shape}; "
        "expected the same channels at an integer scale."
    )


def _find_size_constraints(function: StageFunction, channels: int, scale: int) -> SizeConstraints | None:
    """Return the constraints under which `function` returns `scale` times the input size, or `None`."""

    def accepts_size(height: int, width: int) -> bool:
        try:
            return function(_make_gray_image(channels, height, width)).shape[2:] == (scale * height, scale * width)
        except BackendError:
            return False

    for multiple in _MULTIPLES:
        count = _PROBE_SIDE_LENGTHS[0] // multiple // 6 * 6 + 5  # Neither 2 nor 3 divides it, or `count + 2`.
        if accepts_size(count * multiple, (count + 2) * multiple):
            lengths = [multiple * factor for factor in (1, 2, 4, 8, 16, 32) if factor < count]
            accepted = (n for n in lengths if accepts_size(n, n + multiple) and accepts_size(n + multiple, n))
            return SizeConstraints(multiple=multiple, smallest=next(accepted, count * multiple))
    return None


def _wrap_network(network: onnx.ModelProto, stage: StageName, conventions: _Conventions) -> onnx.ModelProto:
    """Return a stage graph that converts `image` to the conventions of `network`, and its output back."""
    builder = GraphBuilder(stage)
    tensor = builder.add_input(make_image_spec("image", 1, conventions.channels))
    if any(conventions.padding):
        tensor = builder.add_node("Pad", tensor, [0, 0, *conventions.padding] * 2, mode="edge")
    if (values := conventions.input_range) != UNIT_RANGE:
        tensor = builder.add_node("Mul", tensor, float(values.white - values.black))
        tensor = builder.add_node("Add", tensor, float(values.black))
    network_input = builder.add_node("Transpose", tensor, perm=_TO_NHWC) if conventions.is_input_nhwc else tensor

    network_output = tensor = network.graph.output[0].name
    if conventions.is_output_nhwc:
        tensor = builder.add_node("Transpose", tensor, perm=_TO_NCHW)
    surplus = [conventions.scale * pad - crop for pad, crop in zip(conventions.padding, conventions.crop, strict=True)]
    if any(surplus):
        tensor = builder.add_node("Slice", tensor, surplus, [-count or 2**31 - 1 for count in surplus], [2, 3])
    if (values := conventions.output_range) != UNIT_RANGE:
        tensor = builder.add_node("Sub", tensor, float(values.black))
        tensor = builder.add_node("Div", tensor, float(values.white - values.black))
    builder.add_output(tensor, make_image_spec(stage, conventions.scale, conventions.channels))

    model = builder.build()
    nodes = list(model.graph.node)
    position = next(index for index, node in enumerate(nodes) if network_output in node.input)
    link = helper.make_node("Identity", [network_input], [network.graph.input[0].name])
    set_repeated_field(model.graph.node, [*nodes[:position], link, *network.graph.node, *nodes[position:]])
    model.graph.initializer.extend(network.graph.initializer)
    set_repeated_field(model.opset_import, network.opset_import)
    model.ir_version = network.ir_version
    return model


def _make_gray_image(channels: int, height: int, width: int) -> np.ndarray:
    return np.full((1, channels, height, width), 0.5, np.float32)
