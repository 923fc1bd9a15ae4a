"""`upscale_video`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from fractions import Fraction
from typing import Any, Literal

from sdk.errors import InputTypeError
from sdk.upscaler import Upscaler
from sdk.video.containers import parse_location
from sdk.video.job import ProgressCallback, VideoJob, VideoModel
from sdk.video.options import DeinterlaceMode, Number, VideoOptions
from sdk.video.sizes import select_video_model


def upscale_video(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    upscaler: Upscaler | None = None,
    codec: str | None = None,
    crf: float | None = None,
    encoder_options: Mapping[str, Any] | None = None,
    pixel_format: str | None = None,
    height: int | None = None,
    width: int | None = None,
    scale: Number | None = None,
    start: Number | None = None,
    duration: Number | None = None,
    deinterlace: DeinterlaceMode = "auto",
    filters: str | None = None,
    frame_rate: Number | None = None,
    strict: bool = False,
    strip_metadata: bool = False,
    container: Literal["y4m", "ts"] | None = None,
    reuse: bool = True,
    progress: ProgressCallback | None = None,
) -> None:
    """Write `source`, upscaled, with its timestamps, audio, subtitles and color. Call it again to resume.

    Args:
        source: A video file, a pattern such as `frame_%05d.png`, a URL as a `str`, or `-` for standard input.
        output: An `.mp4`, `.mov`, `.mkv`, `.webm`, `.ts` or `.y4m` file, which appears when it is complete; a pattern
            of PNG, TIFF, DPX, EXR or JPEG files; a URL that takes MPEG-TS; or `-` for standard output.
        upscaler: The model. The default is `fast_x4`, or the smallest `fast` scale that covers the requested size.
        codec: `h264`, `hevc`, `av1`, `vp9`, `prores`, or any encoder of FFmpeg, such as `hevc_nvenc`.
        crf: The encoder's quality; lower is better. NVENC takes it as `cq`.
        encoder_options: As FFmpeg names them, such as `{"preset": "slow"}`.
        pixel_format: As FFmpeg names it, such as `yuv444p`.
        height: The height of the upright output. Without `width`, its pixels are square.
        width: Likewise. The video keeps its shape on screen.
        scale: The factor on the input's height and width, such as `1.5`, in place of a size.
        start: The time of the first frame to upscale, in seconds or as `[HH:]MM:SS[.fraction]`.
        duration: The length to upscale, likewise.
        deinterlace: `auto` decides by the content. `field` gives one frame for each field, `frame` one for each
            frame, `ivtc` undoes 3:2 pulldown, and `off` leaves the frames unchanged.
        filters: An FFmpeg filter graph, such as `crop=640:360,atadenoise`. It runs before upscaling.
        frame_rate: The rate of an image sequence or an elementary stream, such as `30000/1001`. The default is 25.
        strict: Raise `InputError` at damaged data, instead of logging it and continuing.
        strip_metadata: Omit tags, chapters and cover art. Color, rotation and track languages stay.
        container: The format for standard output. The default is `ts` with a codec or a live input, else `y4m`.
        reuse: Copy the tiles that did not change since the previous frame. The output is the same.
        progress: Called with the number of frames done, and the estimated total or `None`.

    Raises:
        InputError: The input is not a video, is truncated, changes during the job, or has transparency that the
            output would lose.
        NotFoundError: The input does not exist.
        OptionError: An option is invalid, the output cannot hold a stream, or another job is writing it.
        BackendError: An NVENC encoder is requested without an NVIDIA driver.
    """
    for name, value in (("source", source), ("output", output)):
        if not isinstance(value, str | os.PathLike):
            raise InputTypeError(
                f"{name} must be a path or a URL, got {type(value).__name__}. For frames, use Upscaler.stream."
            )
    if not isinstance(upscaler, Upscaler | None):
        raise InputTypeError(f"upscaler must be an Upscaler, got {upscaler!r}. Pass Upscaler({upscaler!r}).")
    options = VideoOptions(
        codec=codec, crf=crf, encoder_options=encoder_options or {}, pixel_format=pixel_format, height=height,
        width=width, scale=scale, start=start, duration=duration, deinterlace=deinterlace, filters=filters,
        frame_rate=frame_rate, strict=strict, strip_metadata=strip_metadata, container=container, reuse=reuse,
    )  # fmt: skip
    with ExitStack() as stack:

        def load_model(required_scale: Fraction | None) -> VideoModel:
            name = select_video_model(required_scale)
            return VideoModel(upscaler or stack.enter_context(Upscaler(name)))

        job = VideoJob(options, load_model, progress or (lambda done, total: None))
        job.run(parse_location(source), parse_location(output))
