"""Compiles the fused kernels, and launches them on torch tensors."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import torch

from engines.cuda.nvrtc import CudaKernel

VECTOR_BYTES = 16
"""The widest load or store of one thread. Every tensor that a kernel accesses is aligned to it."""
VECTOR_SOURCE = "template <typename T, int N> struct alignas(sizeof(T) * N) Vector { T items[N]; };\n"


class Kernel(Protocol):
    """A compiled `run` function, whose parameters are pointers and `long long`."""

    def __call__(self, block_count: int, thread_count: int, arguments: Sequence[torch.Tensor | int]) -> None:
        """Launch it on torch's current stream."""


class KernelCompiler(Protocol):
    """Compiles CUDA C++ that may use `primitives.cuh` and `Vector`."""

    has_tensor_cores: bool
    """Whether the matrix instructions of `primitives.cuh` are available."""

    def compile_kernel(self, source: str) -> Kernel:
        """Return the function `run` of `source`."""


class NvrtcCompiler:
    """The `KernelCompiler` for one GPU, whose context must be current."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self.has_tensor_cores = capability >= (8, 0)
        self._capability = capability
        self._kernels: dict[str, CudaKernel] = {}

    def compile_kernel(self, source: str) -> Kernel:
        """Return the function `run` of `source`, which is loaded once."""
        if source not in self._kernels:
            self._kernels.setdefault(source, CudaKernel(add_prelude(source), "run", self._capability))
        kernel = self._kernels[source]

        def launch(block_count: int, thread_count: int, arguments: Sequence[torch.Tensor | int]) -> None:
            values = [value if isinstance(value, int) else value.data_ptr() for value in arguments]
            kernel.launch(block_count, thread_count, values, torch.cuda.current_stream().cuda_stream)

        return launch


@cache
def get_compiler(device_index: int, capability: tuple[int, int]) -> KernelCompiler:
    """Return the compiler of a GPU. Engines share it, so that no kernel is loaded twice."""
    return NvrtcCompiler(capability)


def add_prelude(source: str) -> str:
    """Return `source` as a complete translation unit for NVRTC."""
    return read_source("primitives.cuh") + VECTOR_SOURCE + source


@cache
def read_source(file_name: str) -> str:
    """Return the text of a CUDA source file in this package."""
    return Path(__file__).with_name(file_name).read_text(encoding="utf-8")
