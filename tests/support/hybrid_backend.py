"""The torch backend on PyCUDA's device, which tests that device on a machine without TensorRT."""

from engines.backends.torch.cuda import TorchCudaBackend
from engines.cuda.base import GpuBackend
from engines.cuda.pycuda import PyCudaDevice


class HybridBackend(TorchCudaBackend):
    def __init__(self, index, context_count):
        GpuBackend.__init__(self, PyCudaDevice(index), context_count)
