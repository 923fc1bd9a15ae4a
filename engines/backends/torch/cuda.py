"""PyTorch on a GPU: the merged graph with fused kernels, channels-last, replayed as one CUDA graph."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx
import torch

from engines.backends.torch.fusion.interpreter import FusingInterpreter
from engines.backends.torch.fusion.kernels import get_compiler, read_source
from engines.backends.torch.interpreter import OnnxInterpreter
from engines.cuda.base import GpuBackend
from engines.cuda.bindings import BindingsDevice, check_status
from engines.cuda.device import StepExecutor, StepExecutorFactory, Stream
from engines.cuda.verification import Arrays
from engines.device_array import DeviceArray
from engines.errors import BackendError, translate_errors
from engines.graph.program import ProgramStep
from engines.graph.tensor_spec import DimValues

log = logging.getLogger(__name__)

Interpreter = FusingInterpreter | OnnxInterpreter

_capture_lock = threading.Lock()
"""PyTorch allows one capture at a time in a process."""


class TorchCudaBackend(GpuBackend):
    """`backend="torch"` on a GPU."""

    name = "torch"

    def __init__(self, index: int, context_count: int | None = None) -> None:
        if not torch.cuda.is_available():
            raise BackendError(f"torch {torch.__version__} cannot use the GPU. Install a CUDA build for this driver.")
        super().__init__(TorchDevice(index), context_count)

    def compile_step(self, step: ProgramStep) -> StepExecutorFactory:
        index, device = self.gpu.index, torch.device("cuda", self.gpu.index)
        with _use_device(index):
            graph = OnnxInterpreter(step.graph, device)
        try:
            with _use_device(index):
                fused = FusingInterpreter(graph, get_compiler(index, self.gpu.capability))
            return self._create_verified_factory(step, fused, read_source("convolution.cu"))
        except BackendError as error:
            factory = self._create_verified_factory(step, graph, "unfused")
            log.warning("The fused kernels cannot be used here, so torch's slower operators run. %s", error)
            return factory

    def _create_verified_factory(
        self, step: ProgramStep, interpreter: Interpreter, version: str
    ) -> StepExecutorFactory:
        with _use_device(self.gpu.index):
            torch.cuda.current_stream().synchronize()  # The weights are uploaded on it, and read on other streams.
        factory = partial(TorchStepExecutor, self.gpu, interpreter, step)
        self.verify_once(
            step, factory, step.graph.SerializeToString() + f"torch {torch.__version__} {version}".encode()
        )
        return factory

    def run_reference(self, graph: onnx.ModelProto, inputs: Arrays) -> Mapping[str, np.ndarray]:
        with translate_errors("torch", "failed to run the model"):
            interpreter = OnnxInterpreter(graph, torch.device("cpu"))
            results = interpreter({name: torch.from_numpy(array) for name, array in inputs.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    def release_cached_memory(self) -> None:
        super().release_cached_memory()
        with _capture_lock:
            torch.cuda.empty_cache()  # torch caches memory for each stream, and could never reuse that of a closed one.


@contextmanager
def _use_device(index: int) -> Iterator[None]:
    with translate_errors("torch", "failed on the GPU"), torch.cuda.device(index):
        yield


class TorchDevice(BindingsDevice):
    """Allocates through torch, which can then release its cache to make room."""

    def get_free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        return super().get_free_memory() + cached

    def allocate(self, size: int) -> DeviceArray:
        with _use_device(self.index):
            memory = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", self.index))
            torch.cuda.current_stream().synchronize()  # The block may be recycled from work that is still queued.
        return DeviceArray.from_pointer(memory.data_ptr(), (size,), np.uint8, memory)


class TorchStepExecutor(StepExecutor):
    """Runs an interpreter on the scheduler's stream and buffers."""

    def __init__(self, gpu: BindingsDevice, interpreter: Interpreter, step: ProgramStep, stream: Stream) -> None:
        self._gpu, self._interpreter, self._step, self._stream = gpu, interpreter, step, stream
        self._torch_stream = torch.cuda.ExternalStream(stream.handle, gpu.index)
        self._tensors: dict[str, torch.Tensor] = {}

    def bind(self, tensors: Mapping[str, DeviceArray], sizes: DimValues) -> None:
        with _use_device(self._gpu.index):
            self._tensors = {name: torch.as_tensor(array, device="cuda") for name, array in tensors.items()}

    def launch(self) -> None:
        inputs = {name: self._tensors[name] for name in self._step.inputs}
        outputs = {name: self._tensors[name] for name in self._step.outputs}
        with _use_device(self._gpu.index), torch.cuda.stream(self._torch_stream):
            self._interpreter.run(inputs, outputs)

    def capture(self) -> Callable[[], None]:
        # torch's own capture gives the graph a private memory pool. `torch.cuda.graph` would synchronize the device.
        graph, cuda, stream = torch.cuda.CUDAGraph(), self._gpu.cuda, self._stream
        with _capture_lock, _use_device(self._gpu.index), torch.cuda.stream(self._torch_stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                self.launch()
            finally:
                graph.capture_end()
        # `replay` would need torch's current stream to be switched, which takes longer than the launch.
        return lambda: check_status(cuda.cuGraphLaunch(graph.raw_cuda_graph_exec(), stream.handle))
