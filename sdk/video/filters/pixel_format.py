"""Converting frames to a pixel format that `Upscaler` takes, and inspecting their alpha."""

from collections.abc import Iterator

import av
from av.codec import find_best_pix_fmt_of_list
from av.video.reformatter import ColorRange, VideoReformatter

from sdk.adapters.pyav import is_supported, validate_frame
from sdk.video.filters.base import Clip
from sdk.video.filters.linear_light import encode_linear_frame, is_float_format

_CONVERSION_FORMATS = [
    "yuv420p", "yuv422p", "yuv444p", "yuv444p16le", "gray", "gray16le", "rgb24", "rgb48le", "rgba", "rgba64le",
]  # fmt: skip
_MIN_OPAQUE_ALPHA = 250
"""In 8 bits. Lossy coding and scaling between bit depths leave opaque alpha slightly below its maximum."""


def has_alpha(pixel_format: av.VideoFormat) -> bool:
    """Whether frames in `pixel_format` can be transparent."""
    return pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)


def is_transparent(frame: av.VideoFrame) -> bool:
    """Whether any pixel is not opaque. `frame` is in a format that `Upscaler` takes."""
    if not has_alpha(frame.format):
        return False
    alpha = frame.to_ndarray()[..., 3]
    return int(alpha.min()) >> 8 * (alpha.itemsize - 1) < _MIN_OPAQUE_ALPHA


def convert_for_upscaler(clip: Clip, *, keeps_highlights: bool) -> Clip:
    """Convert the frames that `Upscaler` does not take. `encode_linear_frame` documents `keeps_highlights`."""

    def convert_frames() -> Iterator[av.VideoFrame]:
        reformatter = VideoReformatter()
        for frame in clip.frames:
            validate_frame(frame, clip.name)
            if is_float_format(frame.format):
                frame = encode_linear_frame(frame, keeps_highlights=keeps_highlights)
            elif not is_supported(frame.format):
                target = find_best_pix_fmt_of_list(_CONVERSION_FORMATS, frame.format, has_alpha(frame.format))[0]
                frame = reformatter.reformat(frame, format=target, interpolation="BICUBIC", threads=1)
                if frame.format.is_rgb:
                    frame.colorspace, frame.color_range = 0, ColorRange.JPEG
            yield frame

    return clip.replace_frames(convert_frames(), "conversion")
