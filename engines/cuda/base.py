"""What the GPU backends share. Each adds a device, and a way to compile one step."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx
from numpy.typing import DTypeLike

from engines.cuda import driver
from engines.cuda.bindings import BindingsDevice
from engines.cuda.context import CudaExecutionContext
from engines.cuda.device import StepExecutorFactory
from engines.cuda.overflow import expose_overflow
from engines.cuda.pinned_pool import PinnedBufferPool
from engines.cuda.scheduler import CudaEngine
from engines.cuda.strided_copy import copy_strided
from engines.cuda.verification import Arrays, verify_step
from engines.device_array import DeviceArray
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.graph.simplify import merge_steps
from engines.interfaces import AsyncEngine, Precision
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes

_DEFAULT_CONTEXT_COUNT = 3
"""One request each uploads, computes and downloads."""
_SATURATING_TILE_ELEMENTS = 32_000_000
"""An estimate of where a larger tile stops being faster, as several tiles overlap their copies with computation."""
_BYTES_PER_ELEMENT = 48
"""The memory of an execution context, for each element of its largest tensor."""
_MAX_FREE_MEMORY_FRACTION = 0.5


class GpuBackend(ABC):
    """An `AsyncBackend` that runs a program as one merged graph."""

    name: str

    def __init__(self, gpu: BindingsDevice, context_count: int | None) -> None:
        self.gpu, self.device = gpu, f"cuda:{gpu.index}"
        self.context_count = context_count or _DEFAULT_CONTEXT_COUNT
        self._pool = PinnedBufferPool(gpu)

    @abstractmethod
    def compile_step(self, step: ProgramStep) -> StepExecutorFactory:
        """Return the factory of the step's executors, after `verify_once`. The device is active."""

    @abstractmethod
    def run_reference(self, graph: onnx.ModelProto, inputs: Arrays) -> Mapping[str, np.ndarray]:
        """Run an FP32 graph on the CPU."""

    def prepare_program(self, program: Program) -> Program:
        """Return the steps to compile."""
        return Program((merge_steps(program),))

    def verify_once(self, step: ProgramStep, factory: StepExecutorFactory, identity: bytes) -> None:
        """Compare `factory` with the step's FP32 graph, unless `identity` has passed on this GPU model before."""
        marker = CacheEntry("plans", f"{hash_bytes(identity + self.gpu.model.encode())}.checked")
        if marker.read() is None:
            verify_step(self.gpu, step, factory, self.run_reference)
            marker.write(b"")

    def supports_precision(self, precision: Precision) -> bool:
        return precision in ("fp32", "fp16")

    def supports_program(self, program: Program, precision: Precision) -> bool:
        return True

    def get_tile_element_budget(self) -> int:
        with self.gpu.activate():
            context_bytes = _MAX_FREE_MEMORY_FRACTION * self.gpu.get_free_memory() / self.context_count
        return min(_SATURATING_TILE_ELEMENTS, int(context_bytes / _BYTES_PER_ELEMENT))

    def get_max_input_size(self, sizes: ShapeProfile) -> int:
        return sys.maxsize

    def build_engine(self, program: Program, precision: Precision) -> AsyncEngine:
        program = self.prepare_program(expose_overflow(program, self.run_reference) if precision == "fp16" else program)
        with self.gpu.activate():
            factories = [self.compile_step(step) for step in program.steps]
        create_context = partial(CudaExecutionContext, self.gpu, program, factories, self._pool)
        return CudaEngine(create_context, self.context_count, self.release_cached_memory)

    def release_cached_memory(self) -> None:
        """Return to the system the memory that was kept for reuse."""
        self._pool.release_idle_buffers()

    def synchronize_stream(self, cuda_stream: int) -> None:
        with self.gpu.activate():
            driver.synchronize_stream(cuda_stream)

    def allocate_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self._pool.allocate(shape, dtype)

    def allocate_device(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        with self.gpu.activate():
            memory = self.gpu.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        return DeviceArray.from_pointer(memory.address, shape, dtype, memory, device_index=self.gpu.index)

    def copy_to_device(self, array: DeviceArray, out: DeviceArray | None = None) -> DeviceArray:
        copy = out or self.allocate_device(array.shape, array.dtype)
        with self.gpu.activate():
            self.gpu.synchronize_owner(array.address)
            driver.synchronize_stream(0)  # DLPack orders the producer's work before the default stream.
            stream = self.gpu.create_stream()
            copy_strided(stream, copy, array)
            stream.synchronize()
            del stream  # PyCUDA destroys it in the current context.
        return copy
