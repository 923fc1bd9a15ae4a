"""A bounded pool of pinned host memory for results, which the GPU writes with no second copy."""

import math
import threading
from collections import deque
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from engines.cuda.device import Device
from engines.device_array import get_address
from engines.errors import OutOfMemoryError

MAX_BYTES = 2**30
MAX_BUFFER_COUNT = 64
"""With `MAX_BYTES`, the limit on pinned memory, which the system cannot swap out."""
_MAX_IDLE_COUNT = 8
_TRAILER_BYTES = 1024
"""Spare bytes after each array, so that one download brings a result and its status flags."""


@dataclass(eq=False)
class _Buffer:
    memory: np.ndarray
    address: int
    array_size: int = 0
    """The bytes of the array that uses it, or last did."""


class _Lease:
    """The base of an array and of all its views. When the last is dropped, the buffer returns to the pool."""

    __slots__ = ("_returned", "buffer")

    def __init__(self, buffer: _Buffer, returned: deque[_Buffer]) -> None:
        self.buffer, self._returned = buffer, returned

    def __buffer__(self, flags: int) -> memoryview:
        return self.buffer.memory.data

    def __del__(self) -> None:
        self._returned.append(self.buffer)  # It takes no lock, as the collector may run while one is held.


class PinnedBufferPool:
    """Allocates arrays from any thread. A buffer is reused only when no array refers to it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._buffers: dict[int, _Buffer] = {}
        self._idle: deque[_Buffer] = deque()

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized array. It is in pageable memory if the pool is at its limit."""
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            buffer = self._acquire_buffer(_get_capacity(size))
        if buffer is None:
            return np.empty(shape, dtype)
        buffer.array_size = size
        return np.ndarray(shape, dtype, _Lease(buffer, self._idle))

    def find_buffer(self, array: np.ndarray) -> np.ndarray | None:
        """Return the bytes of the buffer, with its trailer, if `array` is all of an array from `allocate`."""
        base = array.base.base if isinstance(array.base, np.ndarray) else array.base
        if base is None:
            return None
        # Another base may be a torch tensor or a video frame that wraps pooled memory.
        buffer = base.buffer if isinstance(base, _Lease) else self._buffers.get(get_address(array))
        return buffer.memory if buffer and buffer.array_size == array.nbytes and array.flags.c_contiguous else None

    def contains(self, array: np.ndarray) -> bool:
        """Return whether `array` is a view of pooled memory."""
        address = get_address(array)
        with self._lock:
            return any(0 <= address - start < buffer.array_size for start, buffer in self._buffers.items())

    def release_idle_buffers(self) -> None:
        """Free the buffers that no array uses."""
        with self._lock:
            while self._idle:
                self._release_oldest()

    def _acquire_buffer(self, capacity: int) -> _Buffer | None:
        for buffer in reversed(self._idle.copy()):
            if buffer.memory.size == capacity:
                self._idle.remove(buffer)
                return buffer
        while self._idle and (len(self._idle) >= _MAX_IDLE_COUNT or not self._has_room(capacity)):
            self._release_oldest()
        if not self._has_room(capacity):
            return None
        try:
            with self._device.activate():
                memory = self._device.allocate_pinned(capacity)
        except OutOfMemoryError:
            return None
        buffer = _Buffer(memory, get_address(memory))
        self._buffers[buffer.address] = buffer
        return buffer

    def _has_room(self, capacity: int) -> bool:
        total = sum(buffer.memory.size for buffer in self._buffers.values())
        return total + capacity <= MAX_BYTES and len(self._buffers) < MAX_BUFFER_COUNT

    def _release_oldest(self) -> None:
        del self._buffers[self._idle.popleft().address]


@lru_cache(64)
def _get_capacity(size: int) -> int:
    """Round up to one of four capacities for each power of two, so that similar sizes share buffers."""
    granularity = 2 ** max(12, size.bit_length() - 3)
    return -(-(size + _TRAILER_BYTES) // granularity) * granularity
