"""The adapter for PyAV's video frames, whose planes are read and written in place."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ChromaLocation, ColorRange, ColorTrc

from engines.device_array import Array
from sdk.adapters.base import view_as_bytes
from sdk.errors import InputError, InputTypeError
from sdk.pixel_formats.array import ArrayFormat
from sdk.pixel_formats.base import PixelFormat
from sdk.pixel_formats.yuv import YuvFormat

BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 6, 9
"""Matrix coefficients of H.273."""
RINGING_SENSITIVE_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.LOG, ColorTrc.LOG_SQRT)
"""On these curves a small overshoot is a large one in light: 5% of the PQ range is about 60% more luminance."""

_LUMA_COEFFICIENTS = {
    BT709: (0.2126, 0.0722),
    4: (0.3, 0.11),
    5: (0.299, 0.114),
    BT601: (0.299, 0.114),
    7: (0.212, 0.087),
    BT2020: (0.2627, 0.0593),
}
_MAX_SD_HEIGHT, _MAX_SD_WIDTH = 576, 1279
_PLANAR_PATTERN = re.compile(r"yuvj?(420|422|444|440)p((9|10|12|14|16)le)?")
_SUBSAMPLING = {"420": (2, 2), "422": (1, 2), "444": (1, 1), "440": (2, 1)}
_SEMI_PLANAR_ORDERS = {"nv12": "uv", "nv21": "vu", "p010le": "uv", "p016le": "uv"}
_PACKED_FORMATS = ("gray", "gray16le", "rgb24", "bgr24", "rgba", "bgra", "rgb48le", "bgr48le", "rgba64le", "bgra64le")
_COPIED_ATTRIBUTES = (
    "pts", "duration", "colorspace", "color_range", "color_trc", "color_primaries", "chroma_location", "opaque",
)  # fmt: skip


def is_supported(pixel_format: av.VideoFormat) -> bool:
    """Whether `Upscaler` takes frames in `pixel_format`."""
    name = pixel_format.name
    return bool(_PLANAR_PATTERN.fullmatch(name)) or name in _SEMI_PLANAR_ORDERS or name in _PACKED_FORMATS


def view_plane(plane: VideoPlane, dtype: np.dtype, channel_count: int = 1) -> np.ndarray:
    """Return `plane` as an H×W×C array that shares its memory. A flipped plane has a negative row stride."""
    strides = abs(plane.line_size), channel_count * dtype.itemsize, dtype.itemsize
    array = np.ndarray((plane.height, plane.width, channel_count), dtype, plane, strides=strides)
    return array[::-1] if plane.line_size < 0 else array


def infer_color_metadata(frame: av.VideoFrame) -> dict[str, int]:
    """Return a YUV frame's tags. Missing ones are what a player assumes at its size, which upscaling would change."""
    is_sd = frame.height <= _MAX_SD_HEIGHT and frame.width <= _MAX_SD_WIDTH
    return {
        "colorspace": frame.colorspace if frame.colorspace in _LUMA_COEFFICIENTS else BT601 if is_sd else BT709,
        "color_range": ColorRange.JPEG if "yuvj" in frame.format.name else frame.color_range or ColorRange.MPEG,
        "chroma_location": frame.chroma_location or ChromaLocation.LEFT,
    }


def validate_frame(frame: av.VideoFrame, description: str = "The frame") -> None:
    """Raise `InputError` if the models would give a wrong result for `frame`."""
    if frame.interlaced_frame:
        raise InputError(
            f"{description} is flagged as interlaced, expected a progressive frame. "
            "Use upscale_video, which deinterlaces, or FFmpeg's bwdif filter."
        )
    if frame.colorspace not in (0, UNSPECIFIED, *_LUMA_COEFFICIENTS):
        raise InputError(
            f"{description} has the H.273 color matrix {frame.colorspace}, expected one of "
            f"{', '.join(map(str, _LUMA_COEFFICIENTS))}. Convert it to BT.709 or BT.2020 first."
        )


@dataclass(frozen=True, eq=False)
class VideoFrameAdapter:
    """An `ImageAdapter`. A subclass for device memory overrides `pixel_format`, `get_plane` and `create_frame`."""

    frame: av.VideoFrame
    range_source: "VideoFrameAdapter | None" = None
    """The input of an HDR output. `unwrap` clamps the output to its local range, so that highlights do not ring."""

    @classmethod
    def from_frame(cls, frame: av.VideoFrame) -> Self:
        """Return the adapter of a caller's frame, after validating it."""
        adapter = cls(frame)
        if not is_supported(adapter.pixel_format):
            raise InputTypeError(
                f"Frames in {adapter.pixel_format.name} are not supported. "
                "Convert them with frame.reformat(format=...) to yuv420p, yuv444p10le, nv12 or rgb24."
            )
        if not frame.width * frame.height:
            raise InputError(f"The frame is {frame.width}×{frame.height}, expected at least 1×1. Check its source.")
        validate_frame(frame)
        return adapter

    @property
    def pixel_format(self) -> av.VideoFormat:
        """The layout of the frame's planes."""
        return self.frame.format

    @cached_property
    def format(self) -> PixelFormat:
        """The conversion between the planes and RGB."""
        name, components = self.pixel_format.name, self.pixel_format.components
        if name in _PACKED_FORMATS:
            alpha = "soft" if len(components) == 4 else "none"
            return ArrayFormat(self.dtype, len(components), name.startswith("bgr"), alpha=alpha)
        tags, planar, bits = self._attributes, _PLANAR_PATTERN.fullmatch(name), components[0].bits
        return YuvFormat(
            bits=bits,
            subsampling=_SUBSAMPLING[planar[1] if planar else "420"],
            cosited=(
                tags["chroma_location"] in (ChromaLocation.TOPLEFT, ChromaLocation.TOP),
                tags["chroma_location"] in (ChromaLocation.LEFT, ChromaLocation.TOPLEFT, ChromaLocation.BOTTOMLEFT),
            ),
            luma_coefficients=_LUMA_COEFFICIENTS[tags["colorspace"]],
            full_range=tags["color_range"] == ColorRange.JPEG,
            shift=0 if planar else 8 * self.dtype.itemsize - bits,
            interleaved_chroma=_SEMI_PLANAR_ORDERS.get(name),
        )

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        return self.frame.height, self.frame.width

    @property
    def dtype(self) -> np.dtype:
        """The type of one component."""
        return np.dtype("<u2" if self.pixel_format.components[0].bits > 8 else np.uint8)

    @cached_property
    def planes(self) -> dict[str, Array]:
        """Views of the planes, shaped as the graphs of `format` take them."""
        views = [self.get_plane(index, count) for index, count in enumerate(self._channel_counts)]
        if len(views) == 1:
            return {"pixels": view_as_bytes(views[0][None])}
        names = ["y", "uv"] if len(views) == 2 else "yuv"
        return {
            name: view_as_bytes(view[None] if name == "uv" else view[None, None, :, :, 0])
            for name, view in zip(names, views, strict=True)
        }

    def get_plane(self, index: int, channel_count: int) -> Array:
        """Return a view of one plane as H×W×C."""
        return view_plane(self.frame.planes[index], self.dtype, channel_count)

    def create_frame(self, height: int, width: int) -> av.VideoFrame:
        """Return an uninitialized frame in the same format and kind of memory."""
        return av.VideoFrame(width, height, self.pixel_format.name)

    def allocate_output(self, size: tuple[int, int]) -> Self:
        """Return an uninitialized frame of this height and width, with the same timestamp and color tags."""
        frame = self._create_tagged_frame(*size)
        return type(self)(frame, self if self.frame.color_trc in RINGING_SENSITIVE_TRANSFERS else None)

    def copy(self) -> Self:
        """Return a copy with its own memory."""
        copy = type(self)(self._create_tagged_frame(*self.size))
        for name, plane in copy.planes.items():
            assert isinstance(plane, np.ndarray)
            plane[...] = self.planes[name]
        return copy

    def unwrap(self) -> av.VideoFrame:
        """Return the frame for the caller."""
        for index, count in enumerate(self._channel_counts if self.range_source else ()):
            assert self.range_source
            output, source = self.get_plane(index, count), self.range_source.get_plane(index, count)
            if isinstance(output, np.ndarray) and isinstance(source, np.ndarray):
                _clamp_to_local_range(output, source)
        return self.frame

    @property
    def _channel_counts(self) -> list[int]:
        name = self.pixel_format.name
        if name in _PACKED_FORMATS:
            return [len(self.pixel_format.components)]
        return [1, 2] if name in _SEMI_PLANAR_ORDERS else [1, 1, 1]

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        attributes = {name: getattr(self.frame, name) for name in _COPIED_ATTRIBUTES}
        return attributes | ({} if self.pixel_format.name in _PACKED_FORMATS else infer_color_metadata(self.frame))

    def _create_tagged_frame(self, height: int, width: int) -> av.VideoFrame:
        frame = self.create_frame(height, width)
        for name, value in self._attributes.items():
            setattr(frame, name, value)
        if self.frame.time_base:
            frame.time_base = self.frame.time_base
        return frame


def _clamp_to_local_range(output: np.ndarray, source: np.ndarray) -> None:
    """Clamp each pixel of `output`, in place, to the range of the 3×3 pixels of `source` around it."""
    import cv2

    kernel, size = np.ones((3, 3), np.uint8), (output.shape[1], output.shape[0])
    for get_extremum, clamp in ((cv2.erode, np.maximum), (cv2.dilate, np.minimum)):
        limit = cv2.resize(get_extremum(source, kernel), size, interpolation=cv2.INTER_NEAREST_EXACT)
        clamp(output, limit.reshape(output.shape), out=output)
