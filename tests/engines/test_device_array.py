import gc
import weakref

import numpy as np
import pytest

from engines.device_array import DeviceArray, from_dlpack
from sdk import Upscaler
from tests.support.models import compute_max_abs_error
from tests.support.simulated.drivers import DlpackArray, GPUArray, read_device_array


class Owner:
    pass


def test_dlpack_round_trip_keeps_layout_device_and_owner():
    owner = Owner()
    reference = weakref.ref(owner)
    original = DeviceArray.from_pointer(1 << 50, (6, 8, 3), np.uint16, owner, device_index=2)[1:, ::2]
    expected = original.address, original.shape, original.strides, original.dtype, 2
    view = from_dlpack(original)
    del owner, original
    assert (view.address, view.shape, view.strides, view.dtype, view.device_index) == expected
    assert reference() is not None
    del view
    gc.collect()
    assert reference() is None


def test_from_dlpack_views_host_memory():
    array = np.arange(6).reshape(2, 3).T
    assert np.shares_memory(from_dlpack(array), array)


def test_numpy_refuses_to_read_an_exported_device_array():
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(DeviceArray.from_pointer(1 << 50, (4,), np.uint8, None))


def test_upscaler_keeps_dlpack_arrays_on_the_device(simulated_gpu, tiny_model_path, sample_image):
    upscaler, image = Upscaler(tiny_model_path), DlpackArray(GPUArray.from_host(sample_image))
    expected = upscaler.run(sample_image)
    simulated_gpu.counts.clear()
    for result in (upscaler.run(image), *upscaler.stream([image])):
        np.testing.assert_array_equal(read_device_array(from_dlpack(result)), expected)
    assert simulated_gpu.counts["downloaded_bytes"] <= 8
    assert set(image.requested_streams) == {1}, "the producer must order its work before the default stream"


@pytest.mark.cuda
def test_upscaler_exchanges_dlpack_with_torch(tiny_model_path, sample_image):
    import torch

    class Wrapper:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    upscaler, image = Upscaler(tiny_model_path, device="cuda"), Wrapper(torch.tensor(sample_image).cuda())
    for result in (upscaler.run(image), *upscaler.stream([image])):
        np.testing.assert_array_equal(torch.from_dlpack(result).cpu(), upscaler.run(sample_image))


@pytest.mark.cuda
def test_upscaler_accepts_bfloat16_that_requires_gradients(tiny_model_path, sample_image):
    import torch

    upscaler = Upscaler(tiny_model_path, device="cuda")
    image = torch.tensor(sample_image / 255, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    for result in (upscaler.run(image), *upscaler.stream([image])):
        assert (result.dtype, result.device) == (image.dtype, image.device)
        assert compute_max_abs_error(result.float().cpu().numpy() * 255, upscaler.run(sample_image)) <= 3
