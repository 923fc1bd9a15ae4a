"""OpenVINO's CPU plugin."""

import ctypes
import math
import os
import sys
import threading
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from engines.cpu.base import CpuBackend
from engines.cpu.host import get_thread_limit
from engines.cpu.static_shape_cache import InferenceFactory, InferenceFunction
from engines.interfaces import Precision

_FLOAT_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}
"""The layers around INT8 layers hold pixel values, so they stay FP32."""
_PRIMITIVE_CACHE_CAPACITY = 400
"""OpenVINO compiles each layer for each input size. Its default of 5,000 entries grows by hundreds of megabytes."""
_core_lock = threading.Lock()


@cache
def import_openvino() -> Any:
    """Return the `openvino` module, imported with its telemetry package hidden so that it sends nothing."""
    name = "openvino_telemetry"
    is_hidden = sys.modules.setdefault(name, None) is None  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if is_hidden:
            del sys.modules[name]
    return openvino


@cache
def _get_core() -> Any:
    """One for the process: each core swaps the signal stack, and two freed out of order leave a dangling one."""
    openvino = import_openvino()
    core = openvino.Core()
    # The first shared tensor initializes a C++ static and releases the GIL meanwhile, which deadlocks two threads.
    openvino.Tensor(np.zeros(1, np.float32), shared_memory=True).data.copy()
    if hasattr(os, "register_at_fork"):
        # A forked child leaks it: the destructor would wait at exit for threads that the child does not have.
        os.register_at_fork(after_in_child=partial(ctypes.pythonapi.Py_IncRef, ctypes.py_object(core)))
    return core


class OpenVinoBackend(CpuBackend):
    """Runs any graph, in FP32, or in INT8, BF16 or FP16 where the CPU has instructions for them."""

    name = "openvino"
    prefers_static_shapes = True

    def __init__(self, context_count: int | None = None) -> None:
        super().__init__(context_count)
        with _core_lock:
            self._core = _get_core()

    def supports_precision(self, precision: Precision) -> bool:
        """Return whether this CPU computes in `precision` natively and correctly."""
        if precision in ("fp16", "bf16"):
            return precision.upper() in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        return super().supports_precision(precision)

    def get_max_tensor_size(self, graph: onnx.ModelProto) -> int:
        """Return the element count of a static-shape graph's largest tensor. ONNX's inference fails in attention."""
        operations = self._core.read_model(graph.SerializeToString()).get_ops()
        shapes = [output.get_partial_shape() for operation in operations for output in operation.outputs()]
        return max(math.prod(shape.to_shape()) for shape in shapes if shape.is_static)

    def compile(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFactory:
        """Compile `graph` for latency. Each function of the factory has its own inference request."""
        properties = {
            "INFERENCE_PRECISION_HINT": _FLOAT_TYPES[precision],
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": str(get_thread_limit()),
            "ENABLE_CPU_PINNING": "NO",
            "CPU_RUNTIME_CACHE_CAPACITY": str(_PRIMITIVE_CACHE_CAPACITY),
        }
        compiled = self._core.compile_model(self._core.read_model(graph.SerializeToString()), "CPU", properties)
        inputs, outputs = ([value.name for value in values] for values in (graph.graph.input, graph.graph.output))

        def create_function() -> InferenceFunction:
            request = compiled.create_infer_request()

            def infer(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
                results = request.infer([arrays[name] for name in inputs], share_inputs=True, share_outputs=True)
                return dict(zip(outputs, results.to_tuple(), strict=True))

            return infer

        return create_function
