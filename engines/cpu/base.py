"""The base of the backends that run a program as one merged graph on a CPU runtime."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnx

from engines.context_pool import ExecutionContextPool
from engines.cpu.static_shape_cache import InferenceFactory, InferenceFunction, StaticShapeCache
from engines.errors import BackendError, translate_errors
from engines.graph.builder import GraphBuilder
from engines.graph.merge import merge_program
from engines.graph.program import Program, ShapeProfile
from engines.graph.rewrite import optimize_for_cpu
from engines.graph.tensor_spec import TensorSpec
from engines.interfaces import Engine, InferenceRequest, Precision, pad_to_shape

_TILE_ELEMENT_BUDGET = 8_000_000

_runtime_process_ids: dict[str, int] = {}
"""For each runtime whose threads belong to the whole process, the process that started them."""


class HostBackend:
    """What all CPU backends share."""

    name: str
    device = "cpu"

    def get_tile_element_budget(self) -> int:
        """Return the most efficient size of a request, as the element count of its largest tensor."""
        return _TILE_ELEMENT_BUDGET

    def get_max_input_size(self, sizes: ShapeProfile) -> int:
        """Return the largest height or width of a request. A CPU has no limit."""
        return sys.maxsize

    def synchronize_stream(self, cuda_stream: int) -> None:
        """Raise `BackendError`: a CPU backend takes no CUDA stream."""
        raise BackendError(
            f"CUDA arrays and streams need a GPU, and this runs on {self.name} on the CPU. "
            "Pass device='cuda', or copy the array to the host."
        )


class CpuBackend(HostBackend, ABC):
    """A runtime that compiles ONNX graphs. A subclass implements `compile`."""

    prefers_static_shapes = False
    has_global_threads = True
    """Whether its threads outlive a compiled graph. Then it cannot run in a process forked after its first use."""

    def __init__(self, context_count: int | None = None) -> None:
        self.context_count = context_count or 2

    @abstractmethod
    def compile(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFactory:
        """Return a factory that creates one `InferenceFunction` for each execution context."""

    def supports_precision(self, precision: Precision) -> bool:
        """Return whether this CPU computes in `precision` natively and correctly."""
        return precision == "fp32" or (precision == "int8" and self._has_accurate_int8)

    def supports_program(self, program: Program, precision: Precision) -> bool:
        """Return `True`: the runtime implements all standard operators."""
        return True

    def build_engine(self, program: Program, precision: Precision) -> Engine:
        """Merge, optimize and compile the steps of `program`."""
        graph = merge_program(program)
        # OpenVINO fails on a BF16 convolution that both adds to a tensor and writes uint8.
        optimize_for_cpu(graph.graph, fuse_bytes=precision != "bf16")
        factory = self.compile_factory(graph, precision)
        static_shapes = None
        if self.prefers_static_shapes:
            static_shapes = StaticShapeCache(graph, lambda static_graph: self.compile_factory(static_graph, precision))
        return ExecutionContextPool(lambda: CpuExecutionContext(program, factory(), static_shapes), self.context_count)

    def compile_function(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFunction:
        """Return one graph as a plain function."""
        return self.compile_factory(graph, precision)()

    def compile_factory(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFactory:
        """Return the result of `compile`, whose functions raise `BackendError` and do not hang after a fork."""
        process_id = os.getpid()
        if self.has_global_threads:
            self._validate_process(_runtime_process_ids.setdefault(self.name, process_id))
        with translate_errors(self.name, "cannot load this model"):
            factory = self.compile(graph, precision)

        def create_function() -> InferenceFunction:
            self._validate_process(process_id)
            function = factory()

            def infer(arrays: dict[str, np.ndarray]) -> Mapping[str, np.ndarray]:
                self._validate_process(process_id)
                with translate_errors(self.name, "failed to run the model"):
                    return function(arrays)

            return infer

        return create_function

    def _validate_process(self, process_id: int) -> None:
        if process_id != os.getpid():
            raise BackendError(
                f"{self.name} cannot run in this process, which was forked after process {process_id} had started "
                f"{self.name}'s threads. Use the multiprocessing start method 'spawn' or 'forkserver'."
            )

    @cached_property
    def _has_accurate_int8(self) -> bool:
        """Without VNNI, x86 sums pairs of products in 16 bits, which saturates. The probe uses the largest values."""
        channel_count = 32
        graph = GraphBuilder("int8_probe")
        spec = TensorSpec("x", np.dtype(np.float32), (1, channel_count, 8, 8))

        def add_quantization(tensor: str, scale: float) -> str:
            quantized = graph.add_node("QuantizeLinear", tensor, scale, np.uint8(0))
            return graph.add_node("DequantizeLinear", quantized, scale, np.uint8(0))

        filters = np.full((channel_count, channel_count, 3, 3), 127, np.int8)
        weights = graph.add_node("DequantizeLinear", filters, 1.0, np.int8(0))
        expected = 255.0 * 127 * 9 * channel_count
        sums = graph.add_node("Conv", add_quantization(graph.add_input(spec), 1.0), weights, pads=[1] * 4)
        graph.add_output(add_quantization(sums, expected / 200), TensorSpec("y", spec.dtype, spec.dims))
        actual = self.compile_function(graph.build(), "int8")({"x": np.full(spec.shape({}), 255, np.float32)})["y"]
        return bool(np.isclose(actual.max(), expected, rtol=0.01))


class CpuExecutionContext:
    """Runs one request at a time, on the static-shape function if there is one for its size."""

    def __init__(self, program: Program, function: InferenceFunction, static_shapes: StaticShapeCache | None) -> None:
        self._program, self._dynamic_function, self._static_shapes = program, function, static_shapes
        self._static_functions: dict[InferenceFactory, InferenceFunction] = {}

    def run(self, request: InferenceRequest) -> None:
        """Compute `request`, and copy the results to its outputs."""
        feed = {name: make_contiguous(array) for name, array in get_host_inputs(self._program, request).items()}
        function = self._dynamic_function
        if self._static_shapes and (
            factory := self._static_shapes.find_factory(feed, function, may_compile=request.is_repeated_shape)
        ):
            if factory not in self._static_functions:
                self._static_functions = {factory: factory()}
            function = self._static_functions[factory]
        copy_outputs(function(feed), request)

    def close(self) -> None:
        """Free the runtime's buffers."""
        del self._dynamic_function, self._static_functions


def get_host_inputs(program: Program, request: InferenceRequest) -> dict[str, np.ndarray]:
    """Return the inputs of `request`, with the shapes and the dtypes that `program` declares."""
    arrays = {}
    for name, spec in program.inputs.items():
        array = request.inputs[name]
        assert isinstance(array, np.ndarray)
        arrays[name] = pad_to_shape(array, spec.shape(request.sizes)).astype(spec.dtype, copy=False)
    return arrays


def make_contiguous(array: np.ndarray) -> np.ndarray:
    """Return `array`, or a copy if a runtime cannot share its memory."""
    return np.require(array, requirements=["C", "W", "A"])


def copy_outputs(results: Mapping[str, np.ndarray], request: InferenceRequest) -> None:
    """Copy the requested block of each of `results` that is an output of `request`."""
    for name in results.keys() & request.outputs.keys():
        output = request.outputs[name]
        assert isinstance(output.array, np.ndarray)
        np.copyto(output.array, results[name][output.slices])
