"""Decoding packets into frames with increasing timestamps and complete color metadata."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorPrimaries, ColorTrc

from sdk.adapters.pyav import UNSPECIFIED, infer_color_metadata
from sdk.errors import InputError
from sdk.video.av_io import to_fraction
from sdk.video.containers import IMAGE_SEQUENCE
from sdk.video.damage import VIDEO_FRAMES
from sdk.video.demuxer import CONTEXT_SECONDS, Demuxer
from sdk.video.timeline import get_decode_time, get_presentation_time

_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's native decoders ignore the alpha plane of WebM."""
_DTS_ONLY_FORMATS = ("avi", "asf")
_MAX_GOP_PACKET_COUNT = 2000
_HISTORY_LENGTH = 64


class VideoDecoder:
    """Decodes the video of `demuxer`, and records its damage.

    It uses one thread: error concealment then gives the same frames on every machine, and no frame is held back.
    """

    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer, self._context = demuxer, _create_context(demuxer.video)
        self._time_base = to_fraction(demuxer.video.time_base)
        self._frame_ticks = max(1, round(1 / (demuxer.frame_rate * self._time_base)))
        self._uses_dts: bool | None = True if demuxer.container.format.name in _DTS_ONLY_FORMATS else None
        self._decode_times: list[int] = []
        """A heap. In a container without PTS, the n-th frame that is presented takes the n-th DTS."""
        self._aspect_changes = deque[tuple[int, Fraction]]()
        self._first_aspect: Fraction | None = None
        self._last_aspect: Fraction | None = None
        self._suspect_times = deque[int](maxlen=_HISTORY_LENGTH)
        """Times of packets that were flagged as corrupt or failed to decode. A gap next to one is lost frames."""
        self._damaged_indices = deque[int](maxlen=_HISTORY_LENGTH)

    @property
    def pixel_aspect(self) -> Fraction:
        """The pixel aspect ratio at the first decoded frame. The container's value overrides the codec's."""
        stream = self._demuxer.video
        if stream.sample_aspect_ratio and stream.sample_aspect_ratio != self._probed_aspect:
            return to_fraction(stream.sample_aspect_ratio)
        return self._first_aspect or Fraction(1)

    def decode_frames(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        """Yield the frames of the video packets among `packets`, in presentation order.

        A frame's `opaque` is the ratio of its pixel aspect to `pixel_aspect`, or `None` if they are equal.
        """
        self._probed_aspect = self._demuxer.video.cctx.sample_aspect_ratio
        nudge = math.ceil(Fraction(1, 1000) / self._time_base)  # Matroska stores milliseconds.
        previous: tuple[int, int] | None = None
        aspect, has_timestamps = None, self._demuxer.has_timestamps
        is_constant_rate = self._demuxer.container.format.name == "mxf"
        for frame in self._decode(self._select_packets(packets)):
            pts = (heapq.heappop(self._decode_times) if self._decode_times else None) if self._uses_dts else frame.pts
            if previous:
                last_pts, last_end = previous
                pts = pts if has_timestamps else None  # With pulldown flags, durations differ in decoding order.
                pts = last_end if pts is None else pts if pts > last_pts else last_pts + nudge
                earliest = last_pts - _HISTORY_LENGTH * self._frame_ticks
                if is_constant_rate or any(earliest <= time <= pts for time in self._suspect_times):
                    for time in range(last_end, pts - self._frame_ticks // 2, self._frame_ticks):
                        self._record_damage(time)
            frame.time_base, frame.pts = self._time_base, frame.dts or 0 if pts is None else pts
            if frame.repeat_pict or not frame.duration or self._demuxer.is_broadcast or not has_timestamps:
                frame.duration = self._frame_ticks * (2 + frame.repeat_pict) // 2
            previous = frame.pts, frame.pts + frame.duration
            if frame.is_corrupt or frame.decode_error_flags:
                self._record_damage(frame.pts)
            while self._aspect_changes and self._aspect_changes[0][0] <= frame.pts:
                aspect = self._aspect_changes.popleft()[1]
            if aspect and self._first_aspect and aspect != self._first_aspect:
                frame.opaque = aspect / self._first_aspect
            _complete_color_metadata(frame)
            yield frame

    def _select_packets(self, packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
        """Yield the video packets from the last keyframe before the requested range up to its end."""
        demuxer, tick = self._demuxer, float(self._time_base)
        index, start = demuxer.video.index, (float(demuxer.start or 0) - CONTEXT_SECONDS) / tick
        end = (float(demuxer.end or math.inf) + CONTEXT_SECONDS) / tick
        group: list[av.Packet] | None = [] if demuxer.start else None
        for packet in packets:
            if packet.stream_index != index or (get_decode_time(packet) or 0) > end:
                continue
            if group is None:
                yield packet
                continue
            time = get_presentation_time(packet)
            if packet.is_keyframe and time is not None and time <= start:
                group.clear()
            group.append(packet)
            if (time is not None and time > start) or len(group) > _MAX_GOP_PACKET_COUNT:
                yield from group
                group = None
        yield from group or ()

    def _decode(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        has_started, time = False, 0
        for packet in packets:
            time = get_presentation_time(packet) or time
            if self._uses_dts is None and packet.is_keyframe:
                self._uses_dts = packet.pts is None and self._demuxer.container.format.name != "mpeg"
            if self._uses_dts and packet.dts is not None:
                heapq.heappush(self._decode_times, packet.dts)
            if packet.is_corrupt:
                self._suspect_times.append(get_decode_time(packet) or time)
            try:
                frames = self._context.decode(packet)
            except av.FFmpegError as error:
                self._handle_error(error, packet, time, has_started=has_started)
                frames = []
            while len(self._decode_times) > len(frames) + self._context.reorder_depth:
                heapq.heappop(self._decode_times)  # Its packet gave no frame.
            self._track_pixel_aspect(time, has_started=has_started)
            has_started = has_started or bool(frames)
            yield from frames
        try:
            frames = self._context.decode(None)
        except av.FFmpegError:
            self._record_damage(time)
        else:
            yield from frames

    def _handle_error(self, error: av.FFmpegError, packet: av.Packet, time: int, *, has_started: bool) -> None:
        if isinstance(error, MemoryError):
            raise error
        if self._demuxer.container.format.name == IMAGE_SEQUENCE:
            raise InputError(
                f"Image {time + 1} of the sequence {self._demuxer.name} cannot be decoded. Replace that file."
            ) from error
        # A recording may start between keyframes. The packets before the first keyframe are no damage.
        if has_started or packet.is_keyframe:
            self._suspect_times.append(get_decode_time(packet) or time)
            if not has_started or self._uses_dts or packet.pts is not None:
                self._record_damage(time)

    def _track_pixel_aspect(self, time: int, *, has_started: bool) -> None:
        """PyAV exposes the pixel aspect only on the decoder, which runs ahead of its output frames."""
        if not self._context.sample_aspect_ratio:
            return
        aspect = to_fraction(self._context.sample_aspect_ratio)
        if not has_started or self._first_aspect is None:
            self._first_aspect = aspect
        elif aspect != self._last_aspect:
            self._aspect_changes.append((time, aspect))
        self._last_aspect = aspect

    def _record_damage(self, time: int) -> None:
        if (index := round(time / self._frame_ticks)) not in self._damaged_indices:
            self._damaged_indices.append(index)
            self._demuxer.damage.record(VIDEO_FRAMES, time * float(self._time_base))


def _create_context(stream: av.VideoStream) -> VideoCodecContext:
    context = stream.cctx
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and context.name in _ALPHA_DECODERS:
        alpha_context = av.CodecContext.create(_ALPHA_DECODERS[context.name], "r")
        assert isinstance(alpha_context, VideoCodecContext)
        for name in ("color_primaries", "color_trc", "colorspace", "color_range", "sample_aspect_ratio"):
            setattr(alpha_context, name, getattr(context, name))
        context = alpha_context
    context.thread_count = 1
    return context


def _complete_color_metadata(frame: av.VideoFrame) -> None:
    """Tag a YUV frame as a player interprets it, before a filter changes the size that the default depends on."""
    if frame.format.is_rgb or frame.format.has_palette or len(frame.format.components) < 3:
        return
    is_untagged = frame.colorspace in (0, UNSPECIFIED)
    if is_untagged and frame.color_primaries == UNSPECIFIED:
        frame.color_primaries = ColorPrimaries.BT709
    if is_untagged and frame.color_trc == UNSPECIFIED:
        frame.color_trc = ColorTrc.BT709
    for name, value in infer_color_metadata(frame).items():
        if is_untagged or name != "colorspace":
            setattr(frame, name, value)
