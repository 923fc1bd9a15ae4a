"""Calls to the NVIDIA driver that need no CUDA package, so that backend selection imports none."""

import ctypes
import sys
from functools import cache
from typing import Any

from engines.errors import BackendError

_NO_GPU_STATUSES = (34, 100)
"""CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE"""


@cache
def load_driver() -> Any:
    """Return libcuda, or None if no driver is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def get_device_count() -> int:
    """Return the number of GPUs. Raises `BackendError` if a driver is installed but does not initialize."""
    if not load_driver():
        return 0
    count = ctypes.c_int()
    status = load_driver().cuInit(0) or load_driver().cuDeviceGetCount(ctypes.pointer(count))
    if status and status not in _NO_GPU_STATUSES:
        raise BackendError(
            f"The NVIDIA driver is installed but does not start (CUDA error {status}). Check it with nvidia-smi; "
            "in a forked process, use the spawn method. To run without it, pass device='cpu'."
        )
    return count.value


def synchronize_stream(handle: int) -> None:
    """Wait for a stream of any library."""
    if status := load_driver().cuStreamSynchronize(ctypes.c_void_p(handle)):
        raise BackendError(f"The caller's CUDA stream failed (CUDA error {status}). Check the work queued on it.")
