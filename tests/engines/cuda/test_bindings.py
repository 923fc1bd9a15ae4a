"""The driver calls that no backend exercises on a GPU that has only torch."""

import numpy as np
import pytest

from engines.cuda.bindings import BindingsDevice, check_status
from engines.cuda.device import Copy2D
from engines.device_array import get_address

pytestmark = pytest.mark.cuda


def test_capture_graph_replays_kernels_and_rejects_host_copies():
    from engines.cuda.nvrtc import CudaKernel

    gpu = BindingsDevice(0)
    with gpu.activate():
        kernel = CudaKernel('extern "C" __global__ void run(char* count) { ++*count; }', "run", gpu.capability)
        stream, counter, host = gpu.create_stream(), gpu.allocate(1), gpu.allocate_pinned(1)
        host[:] = 5
        assert gpu.capture_graph(stream, lambda: stream.upload(counter.address, host)) is None
        stream.upload(counter.address, host)
        replay = gpu.capture_graph(stream, lambda: kernel.launch(1, 1, [counter.address], stream.handle))
        replay()
        replay()
        stream.download(host, counter.address)
        stream.synchronize()
    assert host[0] == 7


def test_copy_2d_accepts_any_pitch(rng):
    gpu = BindingsDevice(0)
    with gpu.activate():
        stream, source, target = gpu.create_stream(), gpu.allocate(4096), gpu.allocate(4096)
        host = gpu.allocate_pinned(4096)
        host[:] = values = rng.integers(256, size=4096)
        stream.upload(source.address, host)
        stream.copy_2d(Copy2D(target.address + 3, 13, source.address + 1, 37, 11, 100))
        stream.copy_2d(Copy2D(get_address(host), 11, target.address + 3, 13, 11, 100))
        stream.synchronize()
    np.testing.assert_array_equal(host[:1100].reshape(100, 11), values[1:3701].reshape(100, 37)[:, :11])


def test_synchronize_owner_waits_for_another_context():
    from engines.cuda.nvrtc import CudaKernel

    gpu = BindingsDevice(0)
    cuda, source = (
        gpu.cuda,
        'extern "C" __global__ void run(char* x) { while (clock64() % (1ll << 29) > 1 << 20); *x = 9; }',
    )
    context = check_status(cuda.cuCtxCreate(None, 0, 0))
    address = int(check_status(cuda.cuMemAlloc(1)))
    check_status(cuda.cuMemsetD8(address, 0, 1))
    CudaKernel(source, "run", gpu.capability).launch(1, 1, [address], 0)
    cuda.cuCtxPopCurrent()
    with gpu.activate():
        stream, host = gpu.create_stream(), gpu.allocate_pinned(1)
        gpu.synchronize_owner(address)
        stream.copy_2d(Copy2D(get_address(host), 1, address, 1, 1, 1))
        stream.synchronize()
    cuda.cuCtxDestroy(context)
    assert host[0] == 9
