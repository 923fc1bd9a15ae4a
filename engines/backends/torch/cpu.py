"""PyTorch on the CPU. It is the slowest backend there, and runs the same operators as on a GPU."""

import numpy as np
import onnx
import torch

from engines.backends.torch.interpreter import OnnxInterpreter
from engines.cpu.base import CpuBackend
from engines.cpu.static_shape_cache import InferenceFactory
from engines.interfaces import Precision


class TorchCpuBackend(CpuBackend):
    name = "torch"

    def __init__(self, context_count: int | None = None) -> None:
        super().__init__(context_count or 1)

    def supports_precision(self, precision: Precision) -> bool:
        return precision == "fp32"

    def compile(self, graph: onnx.ModelProto, precision: Precision) -> InferenceFactory:
        interpreter = OnnxInterpreter(graph, torch.device("cpu"))

        def infer(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            results = interpreter({name: torch.tensor(array) for name, array in arrays.items()})
            return {name: tensor.numpy() for name, tensor in results.items()}

        return lambda: infer
