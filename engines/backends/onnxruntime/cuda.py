"""ONNX Runtime's CUDA provider, bound to the scheduler's buffers and streams."""

import io
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import onnx

from engines.backends.onnxruntime.cpu import OnnxRuntimeCpuBackend
from engines.backends.onnxruntime.session import create_session_options, import_onnxruntime
from engines.cuda.base import GpuBackend
from engines.cuda.bindings import BindingsDevice
from engines.cuda.device import StepExecutor, StepExecutorFactory, Stream
from engines.cuda.verification import Arrays
from engines.device_array import DeviceArray
from engines.errors import BackendError, translate_errors
from engines.graph.program import ProgramStep
from engines.graph.tensor_spec import DimValues

log = logging.getLogger(__name__)

_PROVIDER = "CUDAExecutionProvider"
_NAME = "onnxruntime"
_redirect_lock = threading.Lock()


class OnnxRuntimeCudaBackend(GpuBackend):
    """`backend="onnxruntime"` on a GPU."""

    name = _NAME

    def __init__(self, index: int, context_count: int | None = None) -> None:
        library = import_onnxruntime()
        if _PROVIDER not in library.get_available_providers():
            raise BackendError("This onnxruntime is the CPU build. Uninstall it, and install sr-sdk's [gpu] extra.")
        _preload_libraries(library)
        super().__init__(BindingsDevice(index), context_count)

    def compile_step(self, step: ProgramStep) -> StepExecutorFactory:
        factory = partial(OnnxRuntimeStepExecutor, self.gpu, step)
        version = f"onnxruntime {import_onnxruntime().__version__}"
        self.verify_once(step, factory, step.graph.SerializeToString() + version.encode())
        return factory

    def run_reference(self, graph: onnx.ModelProto, inputs: Arrays) -> Mapping[str, np.ndarray]:
        return OnnxRuntimeCpuBackend().compile_function(graph, "fp32")(inputs)


def _preload_libraries(library: Any) -> None:
    """`preload_dlls` prints its diagnostics, which would corrupt a video that is written to standard output."""
    with _redirect_lock, redirect_stdout(io.StringIO()) as output:
        library.preload_dlls()
    log.debug("ONNX Runtime: %s", output.getvalue())


class OnnxRuntimeStepExecutor(StepExecutor):
    """A session of its own, so that no other stream reuses the memory that a captured graph refers to."""

    def __init__(self, gpu: BindingsDevice, step: ProgramStep, stream: Stream) -> None:
        self._gpu, self._step, self._stream = gpu, step, stream
        library, options = import_onnxruntime(), create_session_options()
        options.enable_mem_pattern = False  # It would allocate again on the second run of each size.
        settings = {
            "device_id": str(gpu.index),
            "user_compute_stream": str(stream.handle),
            "use_tf32": "0",  # TF32 has the precision of FP16.
            "cudnn_conv_algo_search": "HEURISTIC",  # The default times every algorithm again for each new size.
            "arena_extend_strategy": "kSameAsRequested",
        }
        with translate_errors(_NAME, "cannot load this model"):
            # Its fallback to the CPU would print to standard output.
            self._session = library.InferenceSession(
                step.graph.SerializeToString(), options, providers=[(_PROVIDER, settings)], enable_fallback=0
            )
        if _PROVIDER not in self._session.get_providers():
            raise BackendError(
                "ONNX Runtime's CUDA provider did not start, and would have dropped to the CPU. "
                "Install the CUDA and cuDNN that it needs: pip install 'onnxruntime-gpu[cuda,cudnn]'."
            )
        self._binding = self._session.io_binding()
        self._run_options = library.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def bind(self, tensors: Mapping[str, DeviceArray], sizes: DimValues) -> None:
        with translate_errors(_NAME, "failed to run the model"):
            for name, tensor in tensors.items():
                bind_tensor = self._binding.bind_input if name in self._step.inputs else self._binding.bind_output
                bind_tensor(name, "cuda", self._gpu.index, tensor.dtype.type, tensor.shape, tensor.address)

    def launch(self) -> None:
        with translate_errors(_NAME, "failed to run the model"):
            self._session.run_with_iobinding(self._binding, self._run_options)

    def capture(self) -> Callable[[], None] | None:
        # The provider's `enable_cuda_graph` captures in global mode, which makes other threads' CUDA calls fail.
        return self._gpu.capture_graph(self._stream, self.launch)
