"""A device whose memory, streams and copies are PyCUDA's. PyCUDA has no CUDA graphs, so those are inherited."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from engines.cuda.bindings import NON_BLOCKING_STREAM, BindingsDevice
from engines.cuda.device import Copy2D, Stream
from engines.device_array import DeviceArray
from engines.errors import BackendError, OutOfMemoryError


@cache
def retain_pycuda_context(index: int) -> Any:
    """Return the primary context, and keep it: when PyCUDA drops one, it pushes it and never pops it."""
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver.Device(index).retain_primary_context()


class PyCudaDevice(BindingsDevice):
    """The `Device` of the GPU `index`. It leaves the context pushed in no thread, which would abort the process."""

    def __init__(self, index: int) -> None:
        import pycuda.driver

        super().__init__(index)
        self._pycuda = pycuda.driver
        with self._translate_errors():
            self._pycuda_context = retain_pycuda_context(index)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._translate_errors():
            self._pycuda_context.push()
            try:
                yield
            finally:
                self._pycuda_context.pop()

    def allocate(self, size: int) -> DeviceArray:
        memory = self._pycuda.mem_alloc(size)
        return DeviceArray.from_pointer(int(memory), (size,), np.uint8, memory)

    def create_stream(self) -> Stream:
        return _PyCudaStream(self._pycuda)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._pycuda.MemoryError as error:
            raise OutOfMemoryError("The GPU ran out of memory.") from error
        except self._pycuda.Error as error:
            raise BackendError(
                f"CUDA failed: {error}. Check the GPU with nvidia-smi, and restart the process."
            ) from error


class _PyCudaStream:
    def __init__(self, pycuda: Any) -> None:
        self._pycuda, self._stream = pycuda, pycuda.Stream(NON_BLOCKING_STREAM)
        self._event = pycuda.Event(pycuda.event_flags.DISABLE_TIMING | pycuda.event_flags.BLOCKING_SYNC)
        self.handle: int = self._stream.handle

    def upload(self, address: int, source: np.ndarray) -> None:
        self._pycuda.memcpy_htod_async(address, source, self._stream)

    def download(self, target: np.ndarray, address: int) -> None:
        self._pycuda.memcpy_dtoh_async(target, address, self._stream)

    def copy_2d(self, copy: Copy2D) -> None:
        parameters = self._pycuda.Memcpy3D()
        # With unified addressing, the address of pinned memory is also its device pointer.
        parameters.set_src_device(copy.source)
        parameters.set_dst_device(copy.target)
        parameters.src_pitch, parameters.src_height = copy.source_pitch, copy.height
        parameters.dst_pitch, parameters.dst_height = copy.target_pitch, copy.height
        parameters.width_in_bytes, parameters.height, parameters.depth = copy.width, copy.height, 1
        parameters(self._stream)

    def synchronize(self) -> None:
        self._event.record(self._stream).synchronize()
