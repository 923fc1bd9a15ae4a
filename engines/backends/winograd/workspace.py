"""Memory for the buffers of a run."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from engines.backends.winograd.kernels.specs import CACHE_LINE_BYTES


def allocate_aligned(byte_count: int) -> np.ndarray:
    """Return zeroed bytes that start on a cache line."""
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:byte_count]


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a C-contiguous copy that starts on a cache line."""
    result = allocate_aligned(array.nbytes).view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


class WorkspacePool:
    """Keeps one allocation for each concurrent run, as large as the largest run so far, whatever its program."""

    def __init__(self) -> None:
        self._idle_workspaces: deque[np.ndarray] = deque()

    @contextmanager
    def acquire(self, byte_count: int) -> Iterator[np.ndarray]:
        """Yield at least `byte_count` bytes. After an exception they are not reused: a thread may hold them."""
        memory = allocate_aligned(0)
        with suppress(IndexError):
            memory = self._idle_workspaces.pop()
        if len(memory) < byte_count:
            del memory
            memory = allocate_aligned(byte_count)
        yield memory
        self._idle_workspaces.append(memory)

    def clear(self) -> None:
        """Free the workspaces that no run is using."""
        self._idle_workspaces.clear()
