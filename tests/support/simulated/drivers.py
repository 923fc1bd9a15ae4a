"""The simulated GPU, behind the parts of libcuda, PyCUDA and cuda-bindings that the project calls.

None of them can synchronize the primary context, which would block the application's own work.
"""

from types import SimpleNamespace

import numpy as np

from engines.device_array import DeviceArray
from tests.support.simulated.gpu import FOREIGN_CONTEXT, PRIMARY_CONTEXT, DeviceOutOfMemory, Gpu


def create_libcuda(gpu):
    def get_device_count(pointer):
        pointer.contents.value = 1
        return 0

    def synchronize_stream(handle):
        gpu.get_context()
        gpu.synchronize(gpu.record_event(handle.value or 0))
        return 0

    return SimpleNamespace(
        cuInit=lambda flags: 0, cuDeviceGetCount=get_device_count, cuStreamSynchronize=synchronize_stream
    )


def require_context(gpu, function):
    def call(*arguments):
        gpu.get_context()
        return function(*arguments)

    return call


def create_pycuda_driver(gpu):
    class Error(Exception):
        pass

    class MemoryError(Error):
        pass

    class Context:
        push, pop = gpu.push_context, gpu.pop_context

        def __del__(self):
            gpu.push_context()  # As in PyCUDA's `context::detach`, for a primary context.

    class Stream:
        def __init__(self, flags):
            gpu.get_context()
            assert flags == 1, "a blocking stream synchronizes with the default stream"
            self.handle = gpu.create_stream()

    class Event:
        def __init__(self, flags):
            gpu.get_context()

        def record(self, stream):
            self.recorded = gpu.record_event(stream.handle)
            return self

        def synchronize(self):
            gpu.synchronize(self.recorded)

    class Memcpy3D:
        __slots__ = (
            *("depth", "dst_height", "dst_pitch", "height", "source", "src_height", "src_pitch", "target"),
            "width_in_bytes",
        )

        def set_src_device(self, address):
            self.source = address

        def set_dst_device(self, address):
            self.target = address

        def __call__(self, stream):
            assert self.depth == 1 and min(self.src_height, self.dst_height) >= self.height
            endpoints = self.target, self.dst_pitch, self.source, self.src_pitch
            gpu.copy(stream.handle, *endpoints, self.width_in_bytes, self.height)

    def mem_alloc(size):
        try:
            return gpu.allocate(size)
        except DeviceOutOfMemory:
            raise MemoryError("cuMemAlloc failed: out of memory") from None

    functions = {
        "mem_alloc": mem_alloc,
        "memcpy_htod_async": lambda address, host, s: gpu.copy_bytes(s.handle, address, host.ctypes.data, host.nbytes),
        "memcpy_dtoh_async": lambda host, address, s: gpu.copy_bytes(s.handle, host.ctypes.data, address, host.nbytes),
    }
    return SimpleNamespace(
        init=lambda: None,
        Device=lambda index: SimpleNamespace(retain_primary_context=Context),
        event_flags=SimpleNamespace(BLOCKING_SYNC=1, DISABLE_TIMING=2),
        **{cls.__name__: cls for cls in (Error, MemoryError, Stream, Event, Memcpy3D)},
        **{name: require_context(gpu, function) for name, function in functions.items()},
    )


def create_bindings_driver(gpu):
    """Its structures, enums and function names are the real library's."""
    from cuda.bindings import driver as real

    allocations, node_types = {}, real.CUgraphNodeType

    def allocate(size):
        memory = gpu.allocate(size)
        allocations[memory.address] = memory
        return memory.address

    def allocate_pinned(size, flags):
        array = gpu.allocate_pinned(size)
        allocations[array.ctypes.data] = array
        return array.ctypes.data

    def copy_3d(copy, stream):
        assert copy.Depth == 1 and min(copy.srcHeight, copy.dstHeight) >= copy.Height
        endpoints = int(copy.dstDevice), copy.dstPitch, int(copy.srcDevice), copy.srcPitch
        gpu.copy(stream, *endpoints, copy.WidthInBytes, copy.Height)

    def record_event(event, stream):
        event[:] = [gpu.record_event(stream)]

    def synchronize_context():
        assert gpu.get_context() == FOREIGN_CONTEXT
        gpu.synchronize(gpu.record_event(gpu.foreign_stream))

    def get_node_type(work):
        is_host = getattr(work, "is_host_function", False)
        return node_types.CU_GRAPH_NODE_TYPE_HOST if is_host else node_types.CU_GRAPH_NODE_TYPE_KERNEL

    def add_status(function):
        def call(*arguments):
            try:
                return real.CUresult.CUDA_SUCCESS, function(*arguments)
            except DeviceOutOfMemory:
                return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None

        return call

    without_context = {
        "cuInit": lambda flags: None,
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetName": lambda length, device: gpu.model.encode().ljust(length, b"\0"),
        "cuDeviceGetAttribute": lambda attribute, device: 8 if attribute.name.endswith("MAJOR") else 9,
        "cuDevicePrimaryCtxRetain": lambda device: PRIMARY_CONTEXT,
        "cuCtxPushCurrent": gpu.push_context,
    }
    with_context = {
        "cuCtxPopCurrent": gpu.pop_context,
        "cuCtxSynchronize": synchronize_context,
        "cuPointerGetAttribute": lambda attribute, address: gpu.find_memory(address).context,
        "cuMemGetInfo": lambda: gpu.capacity - gpu.used_bytes,
        "cuMemAlloc": allocate,
        "cuMemHostAlloc": allocate_pinned,
        "cuMemFree": allocations.__delitem__,
        "cuMemFreeHost": allocations.__delitem__,
        "cuStreamCreate": lambda flags: gpu.create_stream(),
        "cuStreamDestroy": lambda stream: None,
        "cuEventCreate": lambda flags: [],
        "cuEventDestroy": lambda event: None,
        "cuEventRecord": record_event,
        "cuEventSynchronize": lambda event: gpu.synchronize(event[0]),
        "cuMemcpyHtoDAsync": lambda address, host, size, stream: gpu.copy_bytes(
            stream, address, host.ctypes.data, size
        ),
        "cuMemcpyDtoHAsync": lambda host, address, size, stream: gpu.copy_bytes(
            stream, host.ctypes.data, address, size
        ),
        "cuMemcpyAsync": lambda target, source, size, stream: gpu.copy_bytes(stream, target, source, size),
        "cuMemcpy3DAsync": copy_3d,
        "cuStreamBeginCapture": lambda stream, mode: gpu.captures.update({stream: []}),
        "cuStreamEndCapture": gpu.captures.pop,
        "cuGraphNodeGetType": get_node_type,
        "cuGraphInstantiate": lambda graph, flags: list(graph),
        "cuGraphDestroy": list.clear,
        "cuGraphExecDestroy": list.clear,
        "cuGraphLaunch": lambda graph, stream: gpu.launch_graph(stream, graph),
    }
    functions = without_context | {name: require_context(gpu, function) for name, function in with_context.items()}
    functions = {name: add_status(function) for name, function in functions.items()}
    functions["cuGraphGetNodes"] = lambda graph, count=0: (real.CUresult.CUDA_SUCCESS, graph[:count], len(graph))
    assert all(hasattr(real, name) for name in functions)
    return SimpleNamespace(**functions, **{name: getattr(real, name) for name in dir(real) if name.startswith("CU")})


class GPUArray:
    """PyCUDA's array. `values` is its memory."""

    __module__ = "pycuda.gpuarray"

    def __init__(self, shape, dtype, context=PRIMARY_CONTEXT):
        self._memory = Gpu.current.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize, context)
        self.values = Gpu.current.view(self._memory.address, shape, dtype)

    @classmethod
    def from_host(cls, values):
        array = cls(values.shape, values.dtype)
        array.values[...] = values
        return array

    def create_view(self, transform):
        view = object.__new__(GPUArray)
        view._memory, view.values = self._memory, transform(self.values)
        return view

    def copy(self):
        array = GPUArray(self.values.shape, self.values.dtype)
        Gpu.current.queue(0, lambda: np.copyto(array.values, self.values))
        return array

    @property
    def __cuda_array_interface__(self):
        address = self._memory.address + self.values.ctypes.data - self._memory.bytes.ctypes.data
        return self.values.__array_interface__ | {"data": (address, False), "stream": None}


class DlpackArray:
    """A CUDA array of a library that offers nothing but DLPack."""

    def __init__(self, array):
        self._array = DeviceArray.from_cuda_array(array)
        self.requested_streams = []

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        self.requested_streams.append(stream)
        return self._array.__dlpack__()


def read_device_array(array):
    """Return a host copy of any array on the simulated GPU."""
    view = DeviceArray.from_cuda_array(array)
    return Gpu.current.view(view.address, view.shape, view.dtype, view.strides).copy()
