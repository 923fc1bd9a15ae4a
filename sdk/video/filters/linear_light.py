"""Floating-point frames, such as those of OpenEXR, to and from the gamma-encoded integers that the models take."""

import av
import numpy as np
from av.video.reformatter import ColorRange, ColorTrc

from sdk.adapters.pyav import view_plane

_MAX_CODE = 65535
_MAX_HALF_FLOAT = 65504.0
_GAMMA = 2.2
_SRGB_KNEE, _SRGB_SLOPE = 0.0031308, 12.92


def is_float_format(pixel_format: av.VideoFormat) -> bool:
    """Whether the components are floating point, which by convention are linear and premultiplied by alpha."""
    return pixel_format.name.endswith(("f16le", "f32le"))


def encode_linear_frame(frame: av.VideoFrame, *, keeps_highlights: bool) -> av.VideoFrame:
    """Return a floating-point frame as 16-bit RGB or RGBA.

    The curve is sRGB, which clips at 1. With `keeps_highlights` it is `g / (1 + g)` of the gamma-encoded value `g`,
    which holds the whole range of half floats. Such a frame is tagged `LOG`, for `decode_linear_frame` to invert.
    """
    values = np.clip(np.nan_to_num(_read_components(frame)), 0, _MAX_HALF_FLOAT)
    color, alpha = values[..., :3], np.minimum(values[..., 3:], 1)
    if alpha.size:
        color = np.minimum(color / np.where(alpha > 0, alpha, 1), _MAX_HALF_FLOAT)
    if keeps_highlights:
        color = 1 - 1 / (1 + color ** (1 / _GAMMA))
    else:
        color = np.where(color <= _SRGB_KNEE, _SRGB_SLOPE * color, 1.055 * np.minimum(color, 1) ** (1 / 2.4) - 0.055)
    codes = np.rint(_MAX_CODE * np.concatenate([color, alpha], axis=2)).astype(np.uint16)
    result = av.VideoFrame.from_ndarray(codes, "rgba64le" if alpha.size else "rgb48le")
    result.time_base, result.pts, result.duration = frame.time_base, frame.pts, frame.duration
    result.color_trc = ColorTrc.LOG if keeps_highlights else ColorTrc.UNSPECIFIED
    result.color_range = ColorRange.JPEG
    return result


def decode_linear_frame(frame: av.VideoFrame) -> av.VideoFrame:
    """Return a 16-bit RGB or RGBA frame as floating point. This inverts `encode_linear_frame`."""
    values = frame.to_ndarray().astype(np.float32) / _MAX_CODE
    color, alpha = values[..., :3], values[..., 3:]
    if frame.color_trc == ColorTrc.LOG:
        color = np.minimum((color / np.maximum(1 - color, 1 / _MAX_CODE)) ** _GAMMA, _MAX_HALF_FLOAT)
    else:
        color = np.where(color <= _SRGB_KNEE * _SRGB_SLOPE, color / _SRGB_SLOPE, ((color + 0.055) / 1.055) ** 2.4)
    linear = np.concatenate([color * alpha if alpha.size else color, alpha], axis=2, dtype=np.float32)
    return av.VideoFrame.from_ndarray(linear, "gbrapf32le" if alpha.size else "gbrpf32le")


def _read_components(frame: av.VideoFrame) -> np.ndarray:
    """Return H×W×3 or H×W×4 values. libswscale would clip them to [0, 1]."""
    components = frame.format.components
    dtype, depth = np.dtype(f"<f{components[0].bits // 8}"), len(components) // len(frame.planes)
    planes = [view_plane(plane, dtype, depth) for plane in frame.planes]
    values = np.concatenate([planes[component.plane] for component in components] if depth == 1 else planes, axis=2)
    return (values if len(components) >= 3 else values[..., [0, 0, *range(len(components))]]).astype(np.float32)
