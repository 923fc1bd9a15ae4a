"""The `winograd` backend: kernel segments, with OpenVINO between them for the nodes that they cannot compute."""

from contextlib import suppress
from functools import lru_cache
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from engines.backends.openvino import OpenVinoBackend
from engines.backends.winograd.instruction_sets import InstructionSet, detect_instruction_set
from engines.backends.winograd.onnx_graph import OnnxGraph
from engines.backends.winograd.partition import Partition
from engines.backends.winograd.runtime import CompiledSegment
from engines.backends.winograd.segment_runner import SegmentRunner
from engines.backends.winograd.workspace import WorkspacePool
from engines.context_pool import ExecutionContextPool
from engines.cpu.base import HostBackend, copy_outputs, get_host_inputs
from engines.cpu.host import get_thread_count
from engines.cpu.static_shape_cache import InferenceFactory, InferenceFunction
from engines.errors import BackendError, translate_errors
from engines.graph.merge import merge_program
from engines.graph.program import Program, ShapeProfile
from engines.interfaces import Engine, InferenceRequest, Precision

_MIN_PROBE_FACTOR = 11


class WinogradBackend(HostBackend):
    """Runs any graph in FP32 or INT8. One request uses all the threads, so one context is the default."""

    name = "winograd"

    def __init__(self, context_count: int | None = None, target: InstructionSet | None = None) -> None:
        self.context_count = context_count or 1
        self.target = target or detect_instruction_set()
        self._thread_count, self._workspaces = get_thread_count(), WorkspacePool()
        self._partitions: WeakKeyDictionary[Program, Partition] = WeakKeyDictionary()

    def supports_precision(self, precision: Precision) -> bool:
        """Return whether `precision` is FP32 or INT8. The integer kernels cannot saturate on any CPU."""
        return precision in ("fp32", "int8")

    def supports_program(self, program: Program, precision: Precision) -> bool:
        """Return whether 3×3 convolutions are enough of `program` for this backend to be faster than OpenVINO."""
        with suppress(BackendError), translate_errors(self.name, "cannot load this model"):
            self._partitions[program] = partition_program(program)
            return self._partitions[program].is_profitable()
        return False

    def build_engine(self, program: Program, precision: Precision) -> Engine:
        """Compile the segments of `program`. Kernels that are in the user's cache are only loaded."""
        with translate_errors(self.name, "cannot load this model"):
            partition = self._partitions.pop(program, None) or partition_program(program)
        segments = self._compile_segments(partition)
        return ExecutionContextPool(
            lambda: _ExecutionContext(program, SegmentRunner(segments, self._workspaces)), self.context_count
        )

    def compile_function(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFunction:
        """Return one graph as a plain function, for measuring it. It is compiled again when the input shapes change."""

        @lru_cache(1)
        def create_runner(*shapes: tuple[str, tuple[int, ...]]) -> SegmentRunner:
            with translate_errors(self.name, "cannot load this model"):
                partition = Partition(OnnxGraph(graph, dict(shapes)))
            return SegmentRunner(self._compile_segments(partition), self._workspaces)

        def infer(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            results = create_runner(*((name, array.shape) for name, array in arrays.items())).run(arrays, {})
            return {value.name: results[value.name] for value in graph.graph.output}

        return infer

    def _compile_segments(self, partition: Partition) -> list[CompiledSegment | InferenceFactory]:
        with translate_errors(self.name, "cannot load this model"):
            return [
                OpenVinoBackend().compile_factory(segment, "fp32")
                if isinstance(segment, onnx.ModelProto)
                else CompiledSegment(segment.writes, self.target, self._thread_count)
                for segment in partition.segments
            ]


def partition_program(program: Program) -> Partition:
    """Return the partition of the merged steps of `program`."""
    sizes = {name: _select_probe_size(step.sizes, name) for step in program.steps[::-1] for name in step.sizes.min}
    probe_shapes = {name: spec.shape(sizes) for name, spec in program.inputs.items()}
    return Partition(OnnxGraph(merge_program(program), probe_shapes))


def _select_probe_size(profile: ShapeProfile, name: str) -> int:
    """Return a valid size near the typical one. With a prime factor, dimensions that are equal at it always are."""
    min_size = profile.min[name]
    factors = count(max(profile.opt[name] // min_size, _MIN_PROBE_FACTOR))
    prime = next(factor for factor in factors if all(factor % divisor for divisor in range(2, factor)))
    return min_size if min_size == profile.max[name] else min_size * prime


class _ExecutionContext:
    def __init__(self, program: Program, runner: SegmentRunner) -> None:
        self._program, self._runner = program, runner

    def run(self, request: InferenceRequest) -> None:
        copy_outputs(self._runner.run(get_host_inputs(self._program, request), request.outputs), request)

    def close(self) -> None:
        self._runner.close()
