"""How the output is encoded: the options, completed from the input."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
from av.codec import find_best_pix_fmt_of_list
from av.video.reformatter import ChromaLocation, ColorPrimaries, ColorRange, ColorTrc

from sdk.adapters.pyav import BT601, BT709, BT2020, UNSPECIFIED, infer_color_metadata
from sdk.errors import InputError, OptionError
from sdk.video.containers import IMAGE_SEQUENCE, MPEG_TS, SEQUENCE_ENCODERS, Y4M, Location, is_stream
from sdk.video.filters.pixel_format import has_alpha
from sdk.video.options import MAX_SIDE_LENGTH, VideoOptions
from sdk.video.sizes import get_output_size
from sdk.video.source import VideoSource

log = logging.getLogger(__name__)

_ENCODERS = {
    "h264": "libx264", "hevc": "libx265", "h265": "libx265", "av1": "libsvtav1", "vp9": "libvpx-vp9",
    "prores": "prores_ks",
}  # fmt: skip
_ALPHA_ENCODERS = {"webm": "vp9", "mov": "prores", "matroska": "ffv1"}
_MPEG_TS_CODECS = ("h264", "hevc", "mpeg2video", "mpeg1video", "mpeg4")
"""The muxer accepts any codec, but stores the others as private data that no player reads."""
_DEFAULT_OPTIONS = {
    "libx264": {"crf": "14", "preset": "veryfast"},
    "libx265": {"crf": "14", "preset": "veryfast", "x265-params": "log-level=error"},
    "libsvtav1": {"crf": "14", "preset": "9"},
    "libvpx-vp9": {"crf": "14", "b": "0", "cpu-used": "5", "row-mt": "1"},
    "mjpeg": {"qmin": "2", "qmax": "2"},
    "exr": {"compression": "zip16", "format": "half"},
    "tiff": {"compression_algo": "deflate"},
}
_NVENC_OPTIONS = {"cq": "14", "rc": "vbr", "b": "0"}
"""Constant quality. NVENC's own default is 2 Mbit/s."""
_LOW_LATENCY_OPTIONS = {"libx264": {"tune": "zerolatency"}, "libx265": {"tune": "zerolatency"}}
_STREAM_KEYFRAME_SECONDS = 2
_RATE_OPTIONS = {"crf", "cq", "qp", "b", "lossless"}
"""Any of these replaces the default quality."""
_ODD_SIZE_ENCODERS = ("ffv1", "wrapped_avframe", "mjpeg")
"""The other encoders need whole chroma samples."""
_MIN_X265_WIDTH = 50
"""x265 writes past its buffers for narrower frames."""
_Y4M_FORMATS = [f"yuv{sampling}p{depth}" for sampling in (420, 422, 444) for depth in ("", "10le", "12le", "16le")]
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


@dataclass(frozen=True)
class EncoderConfig:
    """The parameters of the output's video stream. Picklable."""

    container: str
    codec: str
    options: Mapping[str, str]
    pixel_format: str
    height: int
    width: int
    frame_rate: Fraction
    pixel_aspect: Fraction
    color_tags: Mapping[str, int]
    """By their attribute names on a frame."""
    input_aspect: Fraction
    """The width of the input's first frame over its height. A frame of another shape is padded."""
    rejects_transparency: bool
    """Whether a transparent frame is an error, because `pixel_format` has no alpha and was not requested."""

    def __post_init__(self) -> None:
        if max(self.height, self.width) > MAX_SIDE_LENGTH:
            raise OptionError(
                f"The output would be {self.width}×{self.height}, over the limit of {MAX_SIDE_LENGTH} pixels a side. "
                "Set a smaller height (--height) or scale (--scale)."
            )
        if self.codec == "libx265" and self.width < _MIN_X265_WIDTH:
            raise OptionError(
                f"The output would be {self.width} pixels wide, but hevc needs at least {_MIN_X265_WIDTH}. "
                "Set a larger size, or choose another codec."
            )

    @property
    def segment_container(self) -> str:
        """The format of a job's segments."""
        return {IMAGE_SEQUENCE: "mov", MPEG_TS: "matroska"}.get(self.container, self.container)


def create_transparency_error(name: str) -> InputError:
    """Return the error for transparency that the output cannot hold."""
    return InputError(
        f"{name} has transparency, which this output would lose. Write a .webm, .mov, .mkv or PNG sequence with a "
        "pixel format that has alpha, or drop the transparency with pixel_format='yuv420p' (--pixel-format)."
    )


def resolve_encoder_config(
    source: VideoSource, model_scale: int, output: Location, container: str, *, is_transparent: bool
) -> EncoderConfig:
    """Return the encoder's parameters. Raises `OptionError` or `InputError` if the output cannot hold the input."""
    options, first = source.spec.options, source.clip.first
    keeps_alpha = is_transparent and not options.pixel_format
    if options.pixel_format in av.video.format.names:
        keeps_alpha = has_alpha(av.VideoFormat(options.pixel_format))
    codec = _find_encoder(_select_codec(options, first, output, container, keeps_alpha=keeps_alpha))
    if container == MPEG_TS and codec.canonical_name not in _MPEG_TS_CODECS:
        raise OptionError(f"MPEG-TS cannot hold codec={options.codec!r}. Choose another codec: h264 or hevc.")
    if codec.name == "exr" and first.color_trc in _HDR_TRANSFERS:
        raise OptionError(f"{source.clip.name} is PQ or HLG, which is not converted to EXR. Write PNG, TIFF or DPX.")
    pixel_format = _select_pixel_format(options, first, codec, container, keeps_alpha=keeps_alpha)
    holds_alpha = has_alpha(pixel_format) and not (codec.name.startswith("libvpx") and container in ("mp4", "mov"))
    if is_transparent and not holds_alpha and (keeps_alpha or not options.pixel_format):
        raise create_transparency_error(source.clip.name)

    height, width, pixel_aspect = get_output_size(source, model_scale)
    if codec.name not in _ODD_SIZE_ENCODERS:
        height += height % (2 // pixel_format.chroma_height(2))
        width += width % (2 // pixel_format.chroma_width(2))
    return EncoderConfig(
        container,
        codec.name,
        _resolve_options(source, codec.name, is_streamed=is_stream(output) and container == MPEG_TS),
        pixel_format.name,
        height,
        width,
        source.clip.frame_rate,
        pixel_aspect,
        _get_color_tags(first, pixel_format, codec.name, container),
        Fraction(first.width, first.height),
        rejects_transparency=not (holds_alpha or options.pixel_format),
    )


def _select_codec(
    options: VideoOptions, first: av.VideoFrame, output: Location, container: str, *, keeps_alpha: bool
) -> str:
    if container == Y4M:
        if options.codec or options.crf is not None or options.encoder_options:
            raise OptionError("Y4M is not compressed. Omit codec, crf and encoder_options, or write an .mp4.")
        return "wrapped_avframe"
    if container == IMAGE_SEQUENCE:
        assert isinstance(output, Path)
        if options.codec or options.crf is not None:
            raise OptionError(f"The suffix of {output} selects the encoder. Omit codec and crf.")
        return SEQUENCE_ENCODERS[output.suffix.lower()]
    if options.codec:
        return options.codec
    if keeps_alpha and container in _ALPHA_ENCODERS:
        return _ALPHA_ENCODERS[container]
    if first.color_trc == ColorTrc.SMPTE2084:
        return "av1" if container == "webm" else "hevc"  # Televisions expect HDR10 as HEVC.
    if _is_high_bit_depth(first):
        return "hevc" if container in ("mov", MPEG_TS) else "av1"  # Browsers play 10 bits as AV1, not as H.264.
    return "vp9" if container == "webm" else "h264"


def _find_encoder(name: str) -> av.Codec:
    try:
        codec = av.Codec(_ENCODERS.get(name, name), "w")
    except ValueError:
        codec = None
    if codec is None or codec.type != "video":
        raise OptionError(f"codec={name!r} is no video encoder. Expected {', '.join(_ENCODERS)}, or one of FFmpeg's.")
    return codec


def _select_pixel_format(
    options: VideoOptions, first: av.VideoFrame, codec: av.Codec, container: str, *, keeps_alpha: bool
) -> av.VideoFormat:
    formats = list(codec.video_formats or [first.format])
    names = _Y4M_FORMATS if container == Y4M else [candidate.name for candidate in formats]
    if options.pixel_format:
        if options.pixel_format not in names:
            raise OptionError(
                f"pixel_format={options.pixel_format!r} is not supported by {codec.name}. "
                f"Expected one of: {', '.join(names)}."
            )
        return av.VideoFormat(options.pixel_format)

    is_deep = _is_high_bit_depth(first)
    if codec.name.endswith("_nvenc"):  # Its 4:4:4 and RGB formats give streams that few decoders play.
        return av.VideoFormat("p010le" if is_deep and codec.name != "h264_nvenc" else "yuv420p")
    if codec.name.startswith("libvpx") and keeps_alpha:  # Its other formats with alpha are experimental.
        return av.VideoFormat("yuva420p")
    if container == IMAGE_SEQUENCE and codec.name != "mjpeg":
        is_gray = len(first.format.components) == 1 and codec.name != "exr"
        names = [name for name in names if av.VideoFormat(name).is_rgb or (is_gray and name.startswith("gray"))]
    elif not options.codec and container != Y4M and not keeps_alpha:
        return av.VideoFormat("yuv420p10le" if is_deep else "yuv420p")
    names = [name for name in names if not av.VideoFormat(name).has_palette] or names
    names = [name for name in names if has_alpha(av.VideoFormat(name)) == keeps_alpha] or names
    names = [name for name in names if ("yuvj" in name) == (codec.name == "mjpeg")] or names
    nearest = find_best_pix_fmt_of_list(names, first.format.name.replace("yuvj", "yuv"), keeps_alpha)[0]
    assert nearest
    return nearest


def _resolve_options(source: VideoSource, encoder: str, *, is_streamed: bool) -> dict[str, str]:
    is_nvenc = encoder.endswith("_nvenc")
    quality_option, crf = "cq" if is_nvenc else "crf", source.spec.options.crf
    requested = {str(key): str(value) for key, value in source.spec.options.encoder_options.items()}
    requested |= {} if crf is None else {quality_option: str(crf)}
    defaults = dict(_NVENC_OPTIONS if is_nvenc else _DEFAULT_OPTIONS.get(encoder, {}))
    if _RATE_OPTIONS & set(requested):
        defaults.pop(quality_option, None)
        defaults = {} if is_nvenc and "cq" not in requested else defaults
    if is_streamed:  # A client can join only at a keyframe.
        defaults |= _LOW_LATENCY_OPTIONS.get(encoder, {})
        defaults["g"] = str(max(1, round(_STREAM_KEYFRAME_SECONDS * source.clip.frame_rate)))
    options = defaults | requested

    if source.hdr_metadata and source.clip.first.color_trc in _HDR_TRANSFERS:
        if (hdr_options := source.hdr_metadata.format_encoder_options(encoder)) is None:
            log.warning(
                "warning: %s: %s cannot store its mastering display and light level. hevc, av1 and h264 do.",
                source.clip.name, "Y4M" if encoder == "wrapped_avframe" else encoder,
            )  # fmt: skip
        for key, value in (hdr_options or {}).items():
            options[key] = ":".join(filter(None, [value, options.get(key)]))
    return options


def _is_high_bit_depth(frame: av.VideoFrame) -> bool:
    return frame.format.components[0].bits > 8 or frame.color_trc == ColorTrc.SMPTE2084


def _get_color_tags(first: av.VideoFrame, pixel_format: av.VideoFormat, encoder: str, container: str) -> dict[str, int]:
    """Return the input's tags. Where it has none, return those that players assume for it."""
    tags: dict[str, int] = {"color_primaries": first.color_primaries, "color_trc": first.color_trc}
    is_yuv_input = not first.format.is_rgb and len(first.format.components) >= 3
    if container == IMAGE_SEQUENCE and is_yuv_input and first.color_primaries != ColorPrimaries.BT2020:
        tags = dict.fromkeys(tags, UNSPECIFIED)  # With a video gamma, image viewers would differ from players.
    if pixel_format.is_rgb or (container == IMAGE_SEQUENCE and len(pixel_format.components) < 3):
        tags |= {"colorspace": 0, "color_range": ColorRange.JPEG}
    elif encoder == "mjpeg":  # JFIF has one color space.
        tags |= {"colorspace": BT601, "color_range": ColorRange.JPEG, "chroma_location": ChromaLocation.CENTER}
    elif is_yuv_input:
        tags |= infer_color_metadata(first)
    else:
        defaults = {"color_primaries": ColorPrimaries.BT709, "color_trc": ColorTrc.BT709}
        tags = {name: defaults[name] if value == UNSPECIFIED else value for name, value in tags.items()}
        matrix = BT2020 if first.color_primaries == ColorPrimaries.BT2020 else BT709
        tags |= {"colorspace": matrix, "color_range": ColorRange.MPEG}
    return {name: int(value) for name, value in tags.items()}
