"""Compares a step that was compiled for the GPU with its FP32 graph on the CPU."""

from collections.abc import Callable, Mapping
from contextlib import closing

import numpy as np
import onnx

from engines.cuda.context import CudaExecutionContext
from engines.cuda.device import Device, StepExecutorFactory
from engines.cuda.pinned_pool import PinnedBufferPool
from engines.errors import BackendError
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.graph.tensor_spec import DimValues, TensorSpec
from engines.interfaces import InferenceRequest, OutputView

Arrays = dict[str, np.ndarray]
ReferenceRunner = Callable[[onnx.ModelProto, Arrays], Mapping[str, np.ndarray]]

_PREFERRED_SIZE = 48
_TOLERANCE = 0.01
"""Relative to the output's range. FP16 rounding stays far below it, and a wrong kernel does not."""
_MIN_MATCHING_FRACTION = 0.995


def select_test_sizes(profile: ShapeProfile) -> DimValues:
    """Return small sizes within `profile`. They are multiples of its minimum, which meets every size constraint."""
    return {name: min(size * -(-_PREFERRED_SIZE // size), profile.max[name]) for name, size in profile.min.items()}


def _run_step(
    device: Device, step: ProgramStep, factory: StepExecutorFactory, sizes: DimValues, inputs: Arrays
) -> Arrays:
    """Run `step` once on host arrays, in an execution context of its own."""
    results = {name: np.empty(spec.shape(sizes), spec.dtype) for name, spec in step.outputs.items()}
    outputs = {name: OutputView(array, (0,) * array.ndim) for name, array in results.items()}
    with closing(CudaExecutionContext(device, Program((step,)), [factory], PinnedBufferPool(device))) as context:
        context.finish(context.start(InferenceRequest(sizes, inputs, outputs), is_recurring=False))
    return results


def verify_step(
    device: Device, step: ProgramStep, factory: StepExecutorFactory, run_reference: ReferenceRunner
) -> None:
    """Raise `BackendError` unless the executors of `factory` compute the FP32 graph of `step` on random input."""
    sizes = select_test_sizes(step.sizes)
    reference = onnx.load_model_from_string(step.reference_graph) if step.reference_graph else step.graph
    inputs = _generate_inputs(step, sizes, 2**16)
    expected_outputs = run_reference(reference, inputs)
    # A 16-bit word may hold fewer bits. The output is clipped to them, which reveals the range of a valid input.
    word_ranges = [_get_range(array) for array in expected_outputs.values() if _holds_byte_pairs(array)]
    if max(word_ranges, default=2**16) < 2**16:
        inputs = _generate_inputs(step, sizes, max(word_ranges))
        expected_outputs = run_reference(reference, inputs)
    results = _run_step(device, step, factory, sizes, inputs)
    for name, expected in expected_outputs.items():
        errors = np.abs(np.subtract(_join_byte_pairs(results[name]), _join_byte_pairs(expected), dtype=np.float64))
        matching_fraction = np.mean(errors <= _TOLERANCE * _get_range(expected))
        # A scalar is a status flag. The sum that detects overflow may cancel, so it has no useful tolerance.
        if expected.size > 1 and (matching_fraction < _MIN_MATCHING_FRACTION or not np.isfinite(errors).all()):
            raise BackendError(f"The engine for {step.graph.graph.name} does not match its FP32 graph in {name}.")


def _get_range(array: np.ndarray) -> float:
    """Return the full scale of an output: for integers, a power of two."""
    peak = np.abs(_join_byte_pairs(array)).max()
    return max(1.0, float(peak)) if array.dtype.kind == "f" else max(256, 2 ** int(peak).bit_length())


def _holds_byte_pairs(array: np.ndarray | TensorSpec) -> bool:
    """Graphs pass 16-bit images as a fifth axis of two bytes."""
    return array.dtype == np.uint8 and (len(array.dims) if isinstance(array, TensorSpec) else array.ndim) == 5


def _join_byte_pairs(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).view("<u2") if _holds_byte_pairs(array) else array


def _generate_inputs(step: ProgramStep, sizes: DimValues, word_range: float) -> Arrays:
    """Return noise in the middle of each input's range, which for 16-bit words is `word_range`."""
    rng, inputs = np.random.default_rng(0), {}
    for name, spec in step.inputs.items():
        noise = rng.uniform(0.3, 0.7, spec.shape(sizes))
        if _holds_byte_pairs(spec):
            inputs[name] = (word_range * noise[..., :1]).astype("<u2").view(np.uint8)
        else:
            inputs[name] = (256 * noise if spec.dtype == np.uint8 else noise).astype(spec.dtype)
    return inputs
