"""Converting upscaled frames to the size and the pixel format of the output."""

from fractions import Fraction

import av
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from sdk.adapters.pyav import BT601, RINGING_SENSITIVE_TRANSFERS
from sdk.video.encoder_config import EncoderConfig
from sdk.video.filters.ffmpeg import FilterGraph, get_frame_layout
from sdk.video.filters.linear_light import decode_linear_frame, is_float_format
from sdk.video.filters.pixel_format import has_alpha

_MAX_STRETCH = 0.015
"""A smaller change of shape, such as from 1080 to 1088 rows, is not padded."""
_ACCURATE = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP


class FrameConverter:
    """Resizes frames to the output size. A frame of another shape than the first is fitted and padded."""

    def __init__(self, config: EncoderConfig) -> None:
        self._config, self._reformatter = config, VideoReformatter()
        self._format = av.VideoFormat(config.pixel_format)
        self._is_linear = is_float_format(self._format)
        if self._is_linear:
            self._format = av.VideoFormat("rgba64le" if has_alpha(self._format) else "rgb48le")
        self._padder: tuple[object, FilterGraph] | None = None

    def convert_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Return `frame` as the encoder takes it. The result may be `frame` itself."""
        config, tags = self._config, self._config.color_tags
        height, width = self._get_fitted_size(frame)
        # Lanczos would add the ringing that upscaling has kept out of HDR highlights.
        kernel = Interpolation.BILINEAR if frame.color_trc in RINGING_SENSITIVE_TRANSFERS else Interpolation.LANCZOS
        flags = kernel | _ACCURATE | (Interpolation.FULL_CHR_H_INT if self._format.is_rgb else 0)
        matrix = None
        if not self._format.is_rgb and (frame.format.is_rgb or frame.colorspace != tags["colorspace"]):
            # libswscale numbers the matrices as H.273 does, but has one number for both kinds of BT.601.
            matrix = Colorspace.ITU601 if tags["colorspace"] == BT601 else tags["colorspace"] or None
        frame = self._reformatter.reformat(
            frame, width, height, self._format, interpolation=flags,
            dst_colorspace=matrix, dst_color_range=tags["color_range"],
        )  # fmt: skip
        if (height, width) != (config.height, config.width):
            frame = self._pad_frame(frame)
        if self._is_linear:
            return decode_linear_frame(frame)
        frame.color_primaries, frame.color_trc = tags["color_primaries"], tags["color_trc"]
        return frame

    def _get_fitted_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        config = self._config
        pixel_ratio = frame.opaque if isinstance(frame.opaque, Fraction) else 1
        stretch = Fraction(frame.width, frame.height) * pixel_ratio / config.input_aspect
        if abs(stretch - 1) <= _MAX_STRETCH:
            return config.height, config.width
        if stretch > 1:
            return max(2, int(config.height / stretch / 2 + 0.5) * 2), config.width
        return config.height, max(2, int(config.width * stretch / 2 + 0.5) * 2)

    def _pad_frame(self, frame: av.VideoFrame) -> av.VideoFrame:
        if self._padder is None or self._padder[0] != get_frame_layout(frame):
            pad = f"pad={self._config.width}:{self._config.height}:-1:-1:black@0"
            self._padder = get_frame_layout(frame), FilterGraph(f"{pad},format={self._format.name}", frame)
        (padded,) = self._padder[1].filter_frame(frame)
        return padded
