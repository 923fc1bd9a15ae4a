"""PyAV frames in CUDA memory, as NVDEC decodes them and NVENC encodes them. Their pixels never reach the host."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import av
from av.video.frame import CudaContext

from engines.device_array import Array, DeviceArray, from_dlpack
from engines.interfaces import AsyncBackend
from sdk.adapters.pyav import RINGING_SENSITIVE_TRANSFERS, VideoFrameAdapter
from sdk.errors import BackendError, InputTypeError

_FORMATS = ("nv12", "p010le", "p016le")
_PITCH_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class CudaFrameAdapter(VideoFrameAdapter):
    """An `ImageAdapter` for a frame whose format is `cuda`."""

    backend: AsyncBackend | None = None

    @classmethod
    def from_cuda_frame(cls, frame: av.VideoFrame, backend: AsyncBackend | None) -> Self:
        """Return the adapter of a caller's frame, once the decoder has written it."""
        if backend is None:
            raise BackendError("CUDA frames need a GPU backend. Pass device='cuda', or decode with is_hw_owned=False.")
        name = frame.sw_format.name if frame.sw_format else None
        if name not in _FORMATS or frame.height % 2 or frame.width % 2:
            raise InputTypeError(
                f"The CUDA frame is {frame.width}×{frame.height} {name}, expected an even size in "
                f"{', '.join(_FORMATS)}. Decode it with is_hw_owned=False."
            )
        if frame.color_trc in RINGING_SENSITIVE_TRANSFERS:
            raise InputTypeError(
                "The CUDA frame is HDR, whose highlights are clamped on the host. Decode it with is_hw_owned=False."
            )
        backend.synchronize_stream(0)  # FFmpeg copies each decoded frame on the default stream.
        return replace(cls.from_frame(frame), backend=backend)

    @property
    def pixel_format(self) -> av.VideoFormat:
        assert self.frame.sw_format
        return self.frame.sw_format

    def get_plane(self, index: int, channel_count: int) -> Array:
        plane = self._view_plane(index)
        return plane if plane.ndim == 3 else plane[:, :, None]

    def create_frame(self, height: int, width: int) -> av.VideoFrame:
        assert self.backend
        # NVENC takes one pointer and one pitch, so the chroma rows must follow the luma rows.
        row_length = width + -width % (_PITCH_ALIGNMENT // self.dtype.itemsize)
        rows = self.backend.allocate_device((height + height // 2, row_length), self.dtype)
        shape, strides = (height // 2, width // 2, 2), (rows.strides[0], 2 * self.dtype.itemsize, self.dtype.itemsize)
        chroma = DeviceArray.from_pointer(rows[height:].address, shape, self.dtype, rows, strides, rows.device_index)
        planes, context = (rows[:height, :width], chroma), _get_cuda_context(rows.device_index)
        return av.VideoFrame.from_dlpack(planes, self.pixel_format.name, cuda_context=context)

    def copy(self) -> Self:
        assert self.backend
        copy = replace(self, frame=self._create_tagged_frame(*self.size))
        for index in range(len(self.frame.planes)):
            self.backend.copy_to_device(self._view_plane(index), copy._view_plane(index))
        return copy

    def _view_plane(self, index: int) -> DeviceArray:
        plane = from_dlpack(self.frame.planes[index], synchronize=False)
        assert isinstance(plane, DeviceArray)
        return plane


@cache
def _get_cuda_context(device_index: int) -> CudaContext:
    """Frames share it, because an encoder accepts frames of one context only."""
    return CudaContext(device_index)
