"""Encoding upscaled frames."""

import os
from collections.abc import Iterable
from pathlib import Path

import av
from av.container import OutputContainer
from av.video.frame import PictureType

from engines.cuda.driver import get_device_count
from sdk.errors import BackendError, OptionError
from sdk.video.av_io import open_output, translate_ffmpeg_errors
from sdk.video.encoder_config import EncoderConfig, create_transparency_error
from sdk.video.filters.pixel_format import is_transparent
from sdk.video.frame_converter import FrameConverter


class VideoEncoder:
    """Adds a video stream to `output`. The timestamps of its packets are frame indices."""

    def __init__(self, output: OutputContainer, config: EncoderConfig) -> None:
        os.environ.setdefault("SVT_LOG", "1")  # Errors only.
        self._config, self._converter, self._frame_count = config, FrameConverter(config), 0
        try:
            stream = output.add_stream(config.codec, config.frame_rate, dict(config.options))
        except ValueError as error:
            raise OptionError(f"{error}. Choose another codec, or write an .mkv.") from error
        assert isinstance(stream, av.VideoStream)
        self.stream, context = stream, stream.cctx
        context.height, context.width, context.pix_fmt = config.height, config.width, config.pixel_format
        context.thread_type, context.sample_aspect_ratio = "AUTO", config.pixel_aspect
        context.time_base = stream.time_base = 1 / config.frame_rate
        for name, value in config.color_tags.items():
            setattr(context, name.replace("chroma", "chroma_sample"), value)
        supported = context.supported_options
        if unknown := set(config.options) - {option.name for option in (*supported.generic, *supported.private)}:
            raise OptionError(f"{config.codec} has no option {', '.join(sorted(unknown))}. Omit it.")
        try:
            context.open()
        except av.FFmpegError as error:
            raise _create_open_error(config, error) from error

    def encode_frame(self, frame: av.VideoFrame | None) -> list[av.Packet]:
        """Return the packets that are ready. `None` flushes the encoder."""
        config = self._config
        with translate_ffmpeg_errors(
            OptionError, f"{config.codec} failed", "Check its options, or choose another codec."
        ):
            if frame is not None:
                if config.rejects_transparency and is_transparent(frame):
                    raise create_transparency_error(f"The frame at {frame.time:.2f} s")
                frame = self._converter.convert_frame(frame)
                frame.pts, frame.duration, frame.time_base = self._frame_count, 1, 1 / config.frame_rate
                frame.pict_type = PictureType.NONE
                self._frame_count += 1
            return self.stream.encode(frame)


def write_video(path: Path, frames: Iterable[av.VideoFrame], config: EncoderConfig) -> None:
    """Write `frames` at the nominal rate, with no other streams, in the format of a segment."""
    description = f"{config.segment_container} cannot hold {config.codec} in {config.pixel_format}"
    with open_output(path, config.segment_container) as output:
        encoder = VideoEncoder(output, config)
        with translate_ffmpeg_errors(OptionError, description, "Choose another codec, or write an .mkv."):
            output.start_encoding()
        for frame in frames:
            output.mux(encoder.encode_frame(frame))
        output.mux(encoder.encode_frame(None))


def _create_open_error(config: EncoderConfig, error: av.FFmpegError) -> BackendError | OptionError:
    hint = "Check the options, or choose another codec."
    if config.codec.endswith("_nvenc"):
        if not get_device_count():
            return BackendError(
                f"codec={config.codec!r} needs an NVIDIA GPU and its driver, and no driver was found. "
                f"Install the driver, or use codec={config.codec.removesuffix('_nvenc')!r}."
            )
        hint = "Check that the GPU has NVENC for this codec and size, and that its driver provides libnvidia-encode."
    return OptionError(
        f"{config.codec} cannot encode {config.width}×{config.height} {config.pixel_format} "
        f"with the options {dict(config.options)} ({error.strerror}). {hint}"
    )
