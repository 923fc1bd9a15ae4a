"""ONNX Runtime's CPU provider."""

import numpy as np
import onnx

from engines.backends.onnxruntime.session import create_session_options, import_onnxruntime
from engines.cpu.base import CpuBackend
from engines.cpu.host import get_thread_limit
from engines.cpu.static_shape_cache import InferenceFactory
from engines.interfaces import Precision


class OnnxRuntimeCpuBackend(CpuBackend):
    """Runs any graph in FP32, or in INT8 where the CPU's sums do not saturate."""

    name = "onnxruntime"
    has_global_threads = False

    def __init__(self, context_count: int | None = None) -> None:
        super().__init__(context_count or 1)
        self._library = import_onnxruntime()

    def compile(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFactory:
        """Create a session, which all the execution contexts share."""
        options = create_session_options()
        options.intra_op_num_threads = get_thread_limit()
        session = self._library.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])
        outputs = [value.name for value in graph.graph.output]

        def infer(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return dict(zip(outputs, session.run(outputs, arrays), strict=True))

        return lambda: infer
