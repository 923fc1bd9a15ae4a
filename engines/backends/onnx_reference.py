"""ONNX's reference evaluator, for verification. It is slow, but computes FP16 and INT8 graphs as written on any CPU."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_conv

from engines.cpu.base import CpuBackend
from engines.cpu.static_shape_cache import InferenceFactory
from engines.interfaces import Precision


class Conv(op_conv.Conv):
    """Accumulates in FP32, as a GPU does. NumPy's FP16 products are also a hundred times slower."""

    op_domain = ""

    def _run(self, *tensors: Any, **options: Any) -> tuple[np.ndarray]:
        fp32_tensors = [None if tensor is None else tensor.astype(np.float32) for tensor in tensors]
        return (super()._run(*fp32_tensors, **options)[0].astype(tensors[0].dtype),)


class OnnxReferenceBackend(CpuBackend):
    """Not in the registry: users cannot select it."""

    name = "ONNX's reference evaluator"
    has_global_threads = False

    def supports_precision(self, precision: Precision) -> bool:
        """Return whether `precision` has a graph of its own."""
        return precision != "bf16"

    def compile(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFactory:
        """Create an evaluator, which all the execution contexts share."""
        # Its quantization operators start at opset 19, which changed nothing that these graphs use.
        opsets = {opset.domain: max(opset.version, 0 if opset.domain else 19) for opset in graph.opset_import}
        evaluator = ReferenceEvaluator(graph.graph, opsets, new_ops=[Conv])

        def infer(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            with np.errstate(all="ignore"):
                return dict(zip(evaluator.output_names, evaluator.run(None, arrays), strict=True))

        return lambda: infer
