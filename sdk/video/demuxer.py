"""One pass over the packets of an input: seeking, timestamp repair, and the end of the requested range."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import av
from av.container import Flags as ContainerFlags
from av.format import Flags as FormatFlags
from av.stream import Discard, Stream

from sdk.errors import InputError, OptionError
from sdk.utils.validation import validate_image_size
from sdk.video.av_io import describe_input, list_video_streams, open_input, to_fraction, translate_ffmpeg_errors
from sdk.video.containers import IMAGE_SEQUENCE, Location, Url, is_stream
from sdk.video.damage import UNREADABLE_DATA, DamageLog
from sdk.video.options import VideoOptions
from sdk.video.timeline import Timeline, get_decode_time, get_presentation_time
from sdk.video.truncation import validate_complete

CONTEXT_SECONDS = 0.5
"""Frames this far outside the requested range are decoded, for frame reordering and for the deinterlacer."""

_DEFAULT_FRAME_RATE, _MAX_FRAME_RATE = Fraction(25), 240
_SUBTITLE_LEAD_SECONDS = 30
"""A cue that is on screen at `start` is found if it began within this time."""
_MAX_INTERLEAVE_SECONDS = 10
_MAX_CONSECUTIVE_ERRORS = 100
_MAX_BLOCK_OVERHEAD = 200
"""The bytes of Matroska headers between two packets."""


@dataclass(frozen=True)
class EntryPoint:
    """The position at which a pass starts."""

    timestamp: int | None = None
    """In the time base of the video stream, for a container with an index."""
    byte_position: int | None = None
    offset: Fraction | None = None
    """The offset of the timeline at `byte_position`, in seconds."""


class Demuxer:
    """An open input. Times are in seconds on its repaired timeline."""

    def __init__(self, location: Location, options: VideoOptions) -> None:
        self.location, self.name = location, describe_input(location)
        frame_rate = Fraction(options.frame_rate) if options.frame_rate else None
        self._is_rate_requested = frame_rate is not None
        description = f"{self.name} is not a video that FFmpeg can read"
        hint = "Check that it plays. A playlist needs the suffix .m3u8 or .ffconcat, and may list only local files."
        if is_stream(location):
            hint = "A pipe takes Y4M, MPEG-TS, Matroska or NUT."
        if isinstance(location, Url):
            description, hint = f"{self.name} cannot be opened", "Check the URL, its credentials and the server."
        with translate_ffmpeg_errors(InputError, description, hint, location):
            self.container = open_input(location, frame_rate)
        try:
            self.video, self.streams = self._select_streams()
            self.frame_rate = self._get_frame_rate(frame_rate)
        except BaseException:
            self.close()
            raise
        # Generated timestamps follow the storage order, which is wrong for H.264 with B-frames.
        self.container.flags &= ~ContainerFlags.gen_pts.value
        self.is_broadcast = bool(self.container.format.flags & FormatFlags.ts_discont.value)
        """Whether the format's clock may start anywhere and jump, as in MPEG-TS and MPEG-PS."""

        first_time = Fraction(self.container.start_time or 0, av.time_base)
        self._offset = -first_time if self.is_broadcast or is_stream(location) else Fraction(0)
        start = max(first_time + self._offset, Fraction(0)) + Fraction(options.start or 0)
        self.start = start if options.start else None
        self.end = start + Fraction(options.duration) if options.duration else None
        self.damage = DamageLog(
            self.name, strict=options.strict, start=float(self.start or -math.inf), end=float(self.end or math.inf)
        )
        self._timeline: Timeline | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the input. If another thread is blocked in a read, the input closes when that read returns."""
        with suppress(RuntimeError):
            self.container.close()

    def read_packets(self, entry: EntryPoint | None = None) -> Iterator[av.Packet]:
        """Yield the packets of `streams` from `entry` to shortly after `end`. It can be called once.

        Raises `InputError` at the end of a truncated input.
        """
        entry, last_packet, end = entry or EntryPoint(), None, 0.0
        offset = self._offset if entry.offset is None else entry.offset
        self._timeline = Timeline(self.video, self.frame_rate, offset, self.damage, is_broadcast=self.is_broadcast)
        stop = math.inf if self.end is None else float(self.end) + CONTEXT_SECONDS
        unfinished = {self.video.index, *(stream.index for stream in self.streams if stream.type == "audio")}
        with self.translate_errors():
            if entry.byte_position is not None:
                self.container.seek(entry.byte_position, unsupported_byte_offset=True)
            elif entry.timestamp is not None:
                self.container.seek(entry.timestamp, stream=self.video)
            for packet in self._timeline.repair_packets(self._flag_skipped_data(self._demux())):
                last_packet, tick = packet, float(packet.time_base)
                if (pts := get_presentation_time(packet)) is not None and not packet.is_corrupt:
                    end = max(end, (pts + (packet.duration or 0)) * tick)
                if (seconds := (get_decode_time(packet) or 0) * tick) > stop and packet.stream_index in unfinished:
                    unfinished.remove(packet.stream_index)
                if not unfinished or (self.video.index not in unfinished and seconds > stop + _MAX_INTERLEAVE_SECONDS):
                    return
                yield packet
        if end < stop:
            validate_complete(self.location, self.container, self.video, last_packet, end)

    def get_seek_point(self) -> EntryPoint | None:
        """Return the entry point for `start` by the container's index, or `None` if there is none to use."""
        if self.start is None or self.is_broadcast or not self.has_timestamps:
            return None
        seconds = self._get_entry_time() - self._offset
        is_seekable = self.container.size or not is_stream(self.location)
        return (
            EntryPoint(math.floor(seconds / to_fraction(self.video.time_base))) if seconds > 0 and is_seekable else None
        )

    def find_entry_point(self) -> EntryPoint | None:
        """Return a verified position before `start`, or `None` for the beginning. This uses up the pass."""
        if self.start is None or self._get_entry_time() <= 0:
            return None
        if self.is_broadcast:
            return self._find_byte_position()
        with suppress(InputError, av.FFmpegError):
            entry = self.get_seek_point()
            for packet in self.read_packets(entry) if entry else ():
                if packet.stream_index == self.video.index and packet.is_keyframe:
                    ticks = get_presentation_time(packet)
                    return entry if ticks is not None and ticks * float(packet.time_base) <= self.start else None
        return None

    def translate_errors(self) -> AbstractContextManager[None]:
        """Return a context that raises FFmpeg's read errors as `InputError`."""
        hint = "Check the connection." if isinstance(self.location, Url) else "Copy it again."
        return translate_ffmpeg_errors(InputError, f"Reading {self.name} failed", hint, self.location)

    def _find_byte_position(self) -> EntryPoint | None:
        """A clock that may reset cannot be searched by timestamp, so this reads the packets before `start`."""
        if self.container.format.name not in ("mpegts", "mpeg"):
            return None
        entry, limit, epoch_count = None, float(self._get_entry_time()), 1
        for packet in self.read_packets():
            if packet.stream_index == self.video.index and packet.is_keyframe and packet.pts is not None:
                if packet.pts * float(packet.time_base) > limit:
                    break
                assert self._timeline
                offsets = self._timeline.offsets
                # Next to a reset, the lookahead may already have started the following epoch.
                if len(offsets) == epoch_count and packet.pos is not None:
                    entry = EntryPoint(byte_position=packet.pos, offset=offsets[-1])
                epoch_count = len(offsets)
        return entry

    def _get_entry_time(self) -> Fraction:
        """Broadcast formats store audio up to a few seconds before the video of the same time."""
        has_subtitles = any(stream.type == "subtitle" for stream in self.streams)
        lead = _SUBTITLE_LEAD_SECONDS if has_subtitles else _MAX_INTERLEAVE_SECONDS if self.is_broadcast else 1
        return (self.start or Fraction(0)) - lead

    def _flag_skipped_data(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Flag as corrupt the video packet after data that the Matroska demuxer has skipped without an error.

        Without the flag, the missing frames would pass for a variable frame rate.
        """
        if not self.container.format.name.startswith("matroska"):
            yield from packets
            return
        block_position, block_end, has_skipped = None, math.inf, False
        for packet in packets:
            if packet.pos is not None:
                if packet.pos != block_position:  # Laced packets share a block.
                    has_skipped |= packet.pos - block_end > _MAX_BLOCK_OVERHEAD
                    block_position = block_end = packet.pos
                block_end += packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())
            if has_skipped and packet.stream_index == self.video.index:
                packet.is_corrupt, has_skipped = True, False
            yield packet

    def _demux(self) -> Iterator[av.Packet]:
        """Yield the packets that have data, and continue after invalid data."""
        error_count, next_dts = 0, Fraction(0)
        seconds, has_timestamps = 0.0, self.has_timestamps
        frame_ticks = 1 / (self.frame_rate * to_fraction(self.video.time_base))
        while True:
            try:
                for packet in self.container.demux(*self.streams):
                    if not packet.size:
                        continue
                    error_count = 0
                    if packet.stream_index == self.video.index:
                        if not has_timestamps:
                            duration = frame_ticks if self._is_rate_requested else packet.duration or frame_ticks
                            packet.pts, packet.dts, packet.duration = None, round(next_dts), round(duration)
                            next_dts += duration
                        seconds = (get_decode_time(packet) or 0) * float(packet.time_base)
                    yield packet
                return
            except av.InvalidDataError:
                if error_count == _MAX_CONSECUTIVE_ERRORS:
                    raise
                if not error_count and self._timeline:
                    self.damage.record(UNREADABLE_DATA, seconds + float(self._timeline.offsets[-1]))
                error_count += 1

    @property
    def has_timestamps(self) -> bool:
        """False for an elementary stream, whose packets get a DTS from their durations."""
        container_format = self.container.format
        return container_format.name == IMAGE_SEQUENCE or not container_format.flags & FormatFlags.no_timestamps.value

    def _get_frame_rate(self, requested_rate: Fraction | None) -> Fraction:
        if requested_rate:
            if self.has_timestamps and self.container.format.name != IMAGE_SEQUENCE:
                raise OptionError(
                    f"frame_rate={requested_rate} applies to image sequences and elementary streams, but {self.name} "
                    f"has its own timestamps. Omit it, or convert the rate with filters='fps={requested_rate}' (--vf)."
                )
            return requested_rate
        rate, context = self.video.guessed_rate, self.video.cctx
        if not self.has_timestamps and context.framerate:
            rate = context.framerate
        # With field pictures or pulldown flags, FFmpeg may guess the field rate.
        has_fields = context.name == "mpeg2video" or context.field_order > 1
        if has_fields and rate and context.framerate and to_fraction(rate) == 2 * to_fraction(context.framerate):
            rate = context.framerate
        return to_fraction(rate) if rate and 0 < rate <= _MAX_FRAME_RATE else _DEFAULT_FRAME_RATE

    def _select_streams(self) -> tuple[av.VideoStream, list[Stream]]:
        videos, streams = list_video_streams(self.container), list(self.container.streams)
        if len(videos) > 1 and self.container.format.name in ("hls", "dash"):  # These are variants of one video.
            best = max(videos, key=lambda stream: stream.cctx.height if stream.cctx else 0)
            program = next((program.streams for program in self.container.programs if best in program.streams), streams)
            streams = [stream for stream in program if stream is best or stream not in videos]
            videos = [best]
            for stream in self.container.streams:
                stream.discard = stream.discard if stream in streams else Discard.all
        if len(videos) != 1:
            hint = "Extract one: ffmpeg -i IN -map 0:v:0 -map 0:a? -c copy OUT.mkv" if videos else "Pass a video."
            raise InputError(f"{self.name} has {len(videos)} video streams, expected 1. {hint}")
        if not videos[0].cctx:
            raise InputError(f"PyAV has no decoder for the video in {self.name}. Convert it with ffmpeg first.")
        validate_image_size(videos[0].cctx.height, videos[0].cctx.width, self.name)
        return videos[0], streams
