"""Opening containers with PyAV, and translating FFmpeg's errors."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.rational import AVRational
from av.stream import Disposition

from sdk.errors import InputError, NotFoundError, SRError
from sdk.video.containers import IMAGE_SEQUENCE, STDIO_PATH, Y4M, Location, Url, is_image_sequence, is_stream
from sdk.video.sequences import ImageSequence

NETWORK_TIMEOUT_SECONDS = 30

_PLAYLIST_DEMUXERS = {".m3u8": "hls", ".m3u": "hls", ".ffconcat": "concat"}
"""A local playlist is opened only under its own suffix, so that no `.mp4` can stand for other files."""
_INDIRECT_DEMUXERS = {"hls", "concat", "dash", "imf", "sdp", "rtsp", "rtp", "sap", "vobsub", "webm_dash_manifest"}
_TEXT_DEMUXERS = {"tty", "bin", "xbin", "adf", "idf"}
"""These render arbitrary text or binary files as ANSI art."""
_LIVE_PROBE_OPTIONS = {"analyzeduration": "2000000"}
"""In microseconds. FFmpeg's default would delay the first frame of MPEG-TS by up to 7 s."""
_SUFFIX_OPTIONS = {
    # MPEG-PS has no stream table, so a stream is found only if the probe reaches its first packet.
    **{suffix: {"analyzeduration": "120000000", "probesize": "100000000"} for suffix in (".vob", ".mpg", ".mpeg")},
    # This reads by the index. Otherwise chunks are counted, and a lost one shifts the rest of its stream.
    ".avi": {"fflags": "+sortdts"},
}
_LOCAL_HLS_OPTIONS = {"live_start_index": "0", "max_reload": "3", "m3u8_hold_counters": "2"}
"""Without an end marker, FFmpeg would start near the end of a playlist and wait for more segments."""
_Y4M_SIGNATURE = b"YUV4MPEG2"
_PIPE_BUFFER_SIZE = 2**20


class _PipeReader:
    """A pipe whose first bytes have been read ahead. Unbuffered, so a blocked read holds no lock at exit."""

    def __init__(self, path: Path) -> None:
        self._descriptor = -1
        self._descriptor = os.dup(0) if path == STDIO_PATH else os.open(path, os.O_RDONLY)
        self.prefix = b""
        while (size := len(_Y4M_SIGNATURE) - len(self.prefix)) and (data := os.read(self._descriptor, size)):
            self.prefix += data

    def read(self, size: int, /) -> bytes:
        data, self.prefix = self.prefix[:size], self.prefix[size:]
        return data or os.read(self._descriptor, size)

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


def describe_input(location: Location) -> str:
    """Return the name of an input for messages, without credentials."""
    return "standard input" if location == STDIO_PATH else str(location)


def open_input(location: Location, frame_rate: Fraction | None = None) -> InputContainer:
    """Open an input. A local input cannot open a network address, nor a network input a local file.

    `frame_rate` applies to image sequences and elementary streams.
    """
    options = {"framerate": str(frame_rate)} if frame_rate else {}
    if isinstance(location, Url):
        options |= _LIVE_PROBE_OPTIONS | {"protocol_blacklist": "file,pipe,fd,unix,concat,concatf,subfile"}
        return av.open(location.address, "r", options=options, timeout=NETWORK_TIMEOUT_SECONDS)
    options |= {"format_whitelist": _list_self_contained_demuxers(), "protocol_whitelist": "file,crypto"}
    if is_stream(location):
        pipe = _PipeReader(location)
        demuxer = Y4M if pipe.prefix == _Y4M_SIGNATURE else None  # Probing would wait for 2 kB of frames.
        return av.open(pipe, "r", demuxer, options | _LIVE_PROBE_OPTIONS, buffer_size=_PIPE_BUFFER_SIZE)
    if is_image_sequence(location):
        options |= {"start_number": str(ImageSequence(location).find_range().start), "pattern_type": "sequence"}
        pattern = Path(str(location.parent).replace("%", "%%"), location.name)
        return av.open(f"file:{pattern}", "r", IMAGE_SEQUENCE, options)
    if not location.is_file():
        raise NotFoundError(f"{location} is not a file. Check the path.")
    if playlist_demuxer := _PLAYLIST_DEMUXERS.get(location.suffix.lower()):
        options["format_whitelist"] += f",{playlist_demuxer}"
        options |= _LOCAL_HLS_OPTIONS
    return av.open(location, "r", options=options | _SUFFIX_OPTIONS.get(location.suffix.lower(), {}))


def open_output(location: Location, container_format: str, **options: str) -> OutputContainer:
    """Open an output. A path is never interpreted as a URL."""
    if isinstance(location, Url):
        return av.open(location.address, "w", container_format, None, options, timeout=NETWORK_TIMEOUT_SECONDS)
    return av.open("pipe:1" if location == STDIO_PATH else location, "w", container_format, container_options=options)


def list_video_streams(container: InputContainer) -> list[av.VideoStream]:
    """Return the video streams that are not cover art."""
    return [stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition]


def is_video_file(path: Path) -> bool:
    """Whether FFmpeg finds a video in the file. False for still images, text, playlists and audio with cover art."""
    try:
        with open_input(path) as container:
            name = container.format.name
            is_still = name.startswith(IMAGE_SEQUENCE) or name.endswith("_pipe") or name == "ico"
            streams = [stream for stream in list_video_streams(container) if stream.cctx and stream.cctx.width]
            return any(stream.frames != 1 for stream in streams) and not is_still and name not in _INDIRECT_DEMUXERS
    except (av.FFmpegError, OSError, InputError):
        return False


def to_fraction(ratio: AVRational | Fraction) -> Fraction:
    """Convert one of FFmpeg's rationals."""
    return Fraction(ratio.numerator, ratio.denominator)


@contextmanager
def translate_ffmpeg_errors(
    error_type: type[SRError], description: str, hint: str, location: Location | None = None
) -> Iterator[None]:
    """Raise FFmpeg's errors as `error_type`. An `OSError`, such as a full disk, passes unless `location` is a URL."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(location, Url):
            # The cause is dropped because PyAV's exception quotes the URL with its credentials.
            raise error_type(f"{description} ({error.strerror}). {hint}") from None
        if isinstance(error, OSError) and error.errno != errno.EPERM:  # FFmpeg reports its own refusals as EPERM.
            raise
        raise error_type(f"{description} ({error.strerror}). {hint}") from error


@cache
def _list_self_contained_demuxers() -> str:
    names = av.formats_available - _INDIRECT_DEMUXERS - _TEXT_DEMUXERS
    return ",".join(sorted(name for name in names if av.ContainerFormat(name).is_input))
