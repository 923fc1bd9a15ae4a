"""A device on NVIDIA's `cuda-bindings`, which installs from a wheel."""

import ctypes
import logging
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np

from engines.cuda.device import Copy2D, Stream
from engines.device_array import DeviceArray
from engines.errors import BackendError, OutOfMemoryError

log = logging.getLogger(__name__)

NON_BLOCKING_STREAM = 1
_BLOCKING_EVENT_WITHOUT_TIMING = 3
_OUT_OF_MEMORY = 2


def check_status(results: tuple[Any, ...]) -> Any:
    """Return the first result of a `cuda.bindings` driver call, or raise the error that its status stands for."""
    status = results[0]
    if not status:
        return results[1] if len(results) > 1 else None
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError("The GPU ran out of memory.")
    raise BackendError(f"CUDA failed with {status!r}. Check the GPU with nvidia-smi, and restart the process.")


@cache
def retain_primary_context(index: int) -> Any:
    """Return the context that torch and CuPy share. It is never released, as results may outlive their `Upscaler`."""
    from cuda.bindings import driver

    check_status(driver.cuInit(0))
    return check_status(driver.cuDevicePrimaryCtxRetain(check_status(driver.cuDeviceGet(index))))


class _ContextScope:
    """Re-entrant, and cheaper than a generator-based context manager: every frame enters it twice."""

    def __init__(self, cuda: Any, context: Any) -> None:
        self._cuda, self._context = cuda, context

    def __enter__(self) -> None:
        check_status(self._cuda.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        self._cuda.cuCtxPopCurrent()


class BindingsDevice:
    """The `Device` of the GPU `index`."""

    def __init__(self, index: int) -> None:
        from cuda.bindings import driver

        self.cuda, self.index = driver, index
        self._context = retain_primary_context(index)
        self._scope = _ContextScope(driver, self._context)
        device = check_status(driver.cuDeviceGet(index))
        self.model: str = check_status(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        major, minor = (
            check_status(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.capability: tuple[int, int] = major, minor

    def activate(self) -> AbstractContextManager[object]:
        return self._scope

    def get_free_memory(self) -> int:
        return int(check_status(self.cuda.cuMemGetInfo()))

    def allocate(self, size: int) -> DeviceArray:
        memory = Resource(self, check_status(self.cuda.cuMemAlloc(size)), self.cuda.cuMemFree)
        return DeviceArray.from_pointer(int(memory.handle), (size,), np.uint8, memory)

    def allocate_pinned(self, size: int) -> np.ndarray:
        memory = Resource(self, check_status(self.cuda.cuMemHostAlloc(size, 0)), self.cuda.cuMemFreeHost)
        buffer: Any = (ctypes.c_uint8 * size).from_address(int(memory.handle))
        buffer.owner = memory
        return np.frombuffer(buffer, np.uint8)

    def create_stream(self) -> Stream:
        return _BindingsStream(self)

    def capture_graph(self, stream: Stream, launch: Callable[[], None]) -> Callable[[], None] | None:
        cuda = self.cuda
        # In the other modes, memory that the garbage collector frees during the capture would invalidate it.
        check_status(cuda.cuStreamBeginCapture(stream.handle, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        is_complete = False
        try:
            launch()
            is_complete = True
        except BackendError as error:
            log.debug("The step cannot be captured as a CUDA graph: %s", error)
        finally:
            status, handle = cuda.cuStreamEndCapture(stream.handle)
        if status:
            return None
        graph = Resource(self, handle, cuda.cuGraphDestroy)
        if not is_complete or self._may_use_host_memory(graph.handle):
            return None
        executable = Resource(self, check_status(cuda.cuGraphInstantiate(graph.handle, 0)), cuda.cuGraphExecDestroy)
        return lambda: check_status(cuda.cuGraphLaunch(executable.handle, stream.handle))

    def synchronize_owner(self, address: int) -> None:
        attribute = self.cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        status, context = self.cuda.cuPointerGetAttribute(attribute, address)
        if not status and int(context) not in (0, int(self._context)):  # Pooled and virtual memory have no context.
            with _ContextScope(self.cuda, context):
                check_status(self.cuda.cuCtxSynchronize())

    def release(self, destroy: Callable[[Any], object], handle: Any) -> None:
        """Destroy `handle` from any thread. In a forked child the context is unusable, and nothing is done."""
        if not self.cuda.cuCtxPushCurrent(self._context)[0]:
            destroy(handle)
            self.cuda.cuCtxPopCurrent()

    def _may_use_host_memory(self, graph: Any) -> bool:
        """A runtime frees its temporary host buffers after one run, so a replay would read freed memory."""
        cuda, node_types = self.cuda, self.cuda.CUgraphNodeType
        node_count = cuda.cuGraphGetNodes(graph)[2]
        for node in check_status(cuda.cuGraphGetNodes(graph, node_count)):
            node_type = check_status(cuda.cuGraphNodeGetType(node))
            if node_type == node_types.CU_GRAPH_NODE_TYPE_HOST:
                return True
            if node_type == node_types.CU_GRAPH_NODE_TYPE_MEMCPY:
                copy = check_status(cuda.cuGraphMemcpyNodeGetParams(node))
                if {copy.srcMemoryType, copy.dstMemoryType} != {cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE}:
                    return True
        return False


class Resource:
    """A CUDA handle that is destroyed with its last reference."""

    def __init__(self, device: BindingsDevice, handle: Any, destroy: Callable[[Any], object]) -> None:
        self.handle = handle
        weakref.finalize(self, device.release, destroy, handle).atexit = False


class _BindingsStream:
    def __init__(self, device: BindingsDevice) -> None:
        cuda = self._cuda = device.cuda
        self._stream = Resource(device, check_status(cuda.cuStreamCreate(NON_BLOCKING_STREAM)), cuda.cuStreamDestroy)
        event = check_status(cuda.cuEventCreate(_BLOCKING_EVENT_WITHOUT_TIMING))
        self._event = Resource(device, event, cuda.cuEventDestroy)
        self.handle = int(self._stream.handle)

    def upload(self, address: int, source: np.ndarray) -> None:
        check_status(self._cuda.cuMemcpyHtoDAsync(address, source, source.nbytes, self._stream.handle))

    def download(self, target: np.ndarray, address: int) -> None:
        check_status(self._cuda.cuMemcpyDtoHAsync(target, address, target.nbytes, self._stream.handle))

    def copy_2d(self, copy: Copy2D) -> None:
        cuda = self._cuda
        if copy.height == 1:
            check_status(cuda.cuMemcpyAsync(copy.target, copy.source, copy.width, self._stream.handle))
            return
        # cuMemcpy2DAsync may reject pitches that cuMemAllocPitch did not choose. The 3-D copy has no such rule.
        parameters = cuda.CUDA_MEMCPY3D()
        parameters.srcMemoryType = parameters.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        parameters.srcDevice, parameters.srcPitch, parameters.srcHeight = copy.source, copy.source_pitch, copy.height
        parameters.dstDevice, parameters.dstPitch, parameters.dstHeight = copy.target, copy.target_pitch, copy.height
        parameters.WidthInBytes, parameters.Height, parameters.Depth = copy.width, copy.height, 1
        check_status(cuda.cuMemcpy3DAsync(parameters, self._stream.handle))

    def synchronize(self) -> None:
        # cuStreamSynchronize would spin on a CPU core.
        check_status(self._cuda.cuEventRecord(self._event.handle, self._stream.handle))
        check_status(self._cuda.cuEventSynchronize(self._event.handle))
