"""Compiles CUDA C++ at run time, and launches it. NVRTC comes with torch and needs no host compiler."""

import ctypes
from collections.abc import Sequence

from cuda.bindings import driver, nvrtc

from engines.cuda.bindings import check_status
from engines.errors import BackendError
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes


def compile_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Return the machine code of `source` for a compute capability, from the user's cache if it is there."""
    options = [b"--std=c++17", b"--gpu-architecture=sm_%d%d" % capability]
    entry = CacheEntry("kernels", f"{hash_bytes(repr((source, options, nvrtc.nvrtcVersion()[1:])).encode())}.cubin")
    if cubin := entry.read():
        return cubin
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            messages = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, messages)
            raise BackendError(f"NVRTC cannot compile a kernel: {messages.decode(errors='replace')[:500]}")
        buffer = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, buffer)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    entry.write(bytes(buffer))
    return bytes(buffer)


class CudaKernel:
    """The `extern "C"` function `name` of `source`. It stays loaded in the current context."""

    def __init__(self, source: str, name: str, capability: tuple[int, int]) -> None:
        module = check_status(driver.cuModuleLoadData(compile_cubin(source, capability)))
        self._function = check_status(driver.cuModuleGetFunction(module, name.encode()))

    def launch(self, block_count: int, thread_count: int, arguments: Sequence[int], stream: int) -> None:
        """Queue it on `stream`. Every parameter is 64 bits wide."""
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_void_p * len(arguments))(*range(first, first + ctypes.sizeof(values), 8))
        grid, block = (block_count, 1, 1), (thread_count, 1, 1)
        check_status(driver.cuLaunchKernel(self._function, *grid, *block, 0, stream, ctypes.addressof(pointers), 0))
