"""PyAV's CUDA frames: a stand-in for them on the simulated device, and the real ones on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest

from engines.device_array import DeviceArray, from_dlpack
from sdk import BackendError, Upscaler
from tests.support.models import compute_max_abs_error
from tests.support.simulated.drivers import GPUArray, read_device_array

av = pytest.importorskip("av")
HostFrame = av.VideoFrame


class SimulatedPlane:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, *, stream=None):
        assert stream is None, "PyAV cannot synchronize a stream"
        return self.array.__dlpack__()


class SimulatedCudaFrame:
    """PyAV cannot create a CUDA frame without a driver. The attributes are those of a host frame."""

    format = SimpleNamespace(name="cuda")

    @classmethod
    def from_dlpack(cls, planes, format, cuda_context=None):
        frame, luma = cls(), planes[0]
        frame._host_frame, frame.sw_format = HostFrame(luma.shape[1], luma.shape[0], format), av.VideoFormat(format)
        frame.planes = [SimulatedPlane(from_dlpack(plane)) for plane in planes]
        return frame

    def __getattr__(self, name):
        return getattr(self._host_frame, name)


def read_planes(frame, read_array=np.asarray):
    return [read_array(from_dlpack(plane, synchronize=False)) for plane in frame.planes]


def assert_cuda_frames_match_host(upscaler, host_frame, create_frame, read_array):
    expected, frame = read_planes(upscaler.run(host_frame)), create_frame(read_planes(host_frame))
    frame.pts = 7
    for result in (upscaler.run(frame), *upscaler.stream([frame])):
        assert (result.format.name, result.sw_format.name, result.pts) == ("cuda", host_frame.format.name, 7)
        luma, chroma = read_planes(result, lambda plane: plane)
        assert chroma.address == luma.address + luma.shape[0] * luma.strides[0], "the layout that NVENC reads"
        for actual_plane, expected_plane in zip(read_planes(result, read_array), expected, strict=True):
            np.testing.assert_array_equal(actual_plane, expected_plane)
    return frame


@pytest.mark.parametrize("pixel_format", ["nv12", "p010le"])
def test_simulated_cuda_frame_stays_on_the_device(
    simulated_gpu, tiny_model_path, sample_image, monkeypatch, pixel_format
):
    def create_frame(planes):
        monkeypatch.setattr(av, "VideoFrame", SimulatedCudaFrame)
        monkeypatch.setattr("sdk.adapters.pyav_cuda._get_cuda_context", lambda device_index: None)
        simulated_gpu.counts.clear()
        arrays = [DeviceArray.from_cuda_array(GPUArray.from_host(plane)) for plane in planes]
        return SimulatedCudaFrame.from_dlpack(arrays, pixel_format)

    host_frame = HostFrame.from_ndarray(sample_image, "rgb24").reformat(format=pixel_format)
    frame = assert_cuda_frames_match_host(Upscaler(tiny_model_path), host_frame, create_frame, read_device_array)
    assert simulated_gpu.counts["uploaded_bytes"] + simulated_gpu.counts["downloaded_bytes"] <= 16
    with pytest.raises(BackendError, match="is_hw_owned=False"):
        Upscaler(tiny_model_path, device="cpu").run(frame)


@pytest.mark.cuda
@pytest.mark.parametrize("pixel_format", ["nv12", "p010le"])
def test_cuda_frame_matches_host_frame(tiny_model_path, sample_image, pixel_format):
    import torch

    assert_cuda_frames_match_host(
        Upscaler(tiny_model_path, device="cuda"),
        HostFrame.from_ndarray(sample_image, "rgb24").reformat(format=pixel_format),
        lambda planes: HostFrame.from_dlpack(tuple(torch.tensor(plane).cuda() for plane in planes), pixel_format),
        lambda plane: torch.from_dlpack(plane).cpu().numpy(),
    )


@pytest.mark.cuda
def test_nvdec_frames_match_software_decoding(tiny_model_path, sample_image, tmp_path):
    import torch

    with av.open(path := tmp_path / "clip.mp4", "w") as output:
        stream = output.add_stream("libx264", 25, width=260, height=200)
        images = [np.roll(np.tile(sample_image, (5, 5, 1)), shift, axis=1) for shift in range(8)]
        for frame in (*(HostFrame.from_ndarray(image, "rgb24") for image in images), None):
            output.mux(stream.encode(frame))
    upscaler, decoder = Upscaler(tiny_model_path, device="cuda"), av.codec.hwaccel.HWAccel("cuda", is_hw_owned=True)
    with av.open(path, hwaccel=decoder) as hardware, av.open(path) as software:
        results = list(upscaler.stream(hardware.decode(video=0)))
        if results[0].format.name != "cuda":
            pytest.skip("NVDEC is not available")
        for result, frame in zip(results, software.decode(video=0), strict=True):
            expected = read_planes(upscaler.run(frame.reformat(format="nv12")))[0]
            assert (
                compute_max_abs_error(torch.from_dlpack(read_planes(result, lambda p: p)[0]).cpu().numpy(), expected)
                <= 1
            )
