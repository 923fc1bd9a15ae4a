"""Timestamp repair: one continuous timeline for the packets of all streams.

Joined recordings and broadcasts reset their clock. Each reset starts an epoch, whose offset makes the video continue
one frame after its latest frame. The other streams take the same offsets, which keeps them in sync.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import av

from sdk.video.av_io import to_fraction
from sdk.video.damage import AUDIO_OVERLAP, AUDIO_PACKETS, DamageLog

_MAX_JITTER_SECONDS = 0.5
_MAX_GAP_SECONDS = 10
"""In a broadcast format, a longer gap in all streams is a clock jump. This is FFmpeg's `dts_delta_threshold`."""
_MAX_INTERLEAVE_SECONDS = 3
_REORDER_PACKET_COUNT = 8
_INTERLEAVE_PACKET_COUNT = 64
_MAX_LOOKAHEAD_PACKET_COUNT = 2000


def get_decode_time(packet: av.Packet) -> int | None:
    """Return the DTS, or else the PTS."""
    return packet.pts if packet.dts is None else packet.dts


def get_presentation_time(packet: av.Packet) -> int | None:
    """Return the PTS, or else the DTS."""
    return packet.dts if packet.pts is None else packet.pts


def shift_packet(packet: av.Packet, ticks: int) -> None:
    """Add `ticks` to the timestamps that `packet` has."""
    if ticks:
        packet.pts, packet.dts = (None if time is None else time + ticks for time in (packet.pts, packet.dts))


class _PacketQueue:
    """An iterator with lookahead."""

    def __init__(self, packets: Iterator[av.Packet]) -> None:
        self._packets, self._buffer = packets, deque[av.Packet]()

    def __iter__(self) -> Iterator[av.Packet]:
        while (packet := self._buffer.popleft() if self._buffer else next(self._packets, None)) is not None:
            yield packet

    def peek(self, stream_index: int, count: int) -> list[av.Packet]:
        """Return up to `count` upcoming packets of one stream that have a timestamp."""
        matches: list[av.Packet] = []
        for position in range(_MAX_LOOKAHEAD_PACKET_COUNT):
            if position == len(self._buffer):
                if (packet := next(self._packets, None)) is None:
                    break
                self._buffer.append(packet)
            packet = self._buffer[position]
            if packet.stream_index == stream_index and get_decode_time(packet) is not None:
                matches.append(packet)
                if len(matches) == count:
                    break
        return matches


@dataclass
class _StreamClock:
    epoch: int = 0
    start: float = -math.inf
    end: float = -math.inf
    """`start` and `end` are those of the latest packet, in seconds."""
    is_joining: bool = False
    """Whether no packet of the current epoch has been kept yet."""


class Timeline:
    """Repairs the timestamps of one pass over an input. `offset` is that of the first epoch, in seconds."""

    def __init__(
        self, video: av.VideoStream, frame_rate: Fraction, offset: Fraction, damage: DamageLog, *, is_broadcast: bool
    ) -> None:
        self._video_index, self._time_base = video.index, to_fraction(video.time_base)
        self._frame_ticks = max(1, round(1 / (frame_rate * self._time_base)))
        self._reorder_ticks = self._frame_ticks * video.cctx.reorder_depth
        self._damage, self._is_broadcast = damage, is_broadcast
        self.offsets = [offset]
        """The offset of each epoch so far."""

    def repair_packets(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yield `packets` in their order with repaired timestamps, without the audio packets that overlap."""
        return self._align_other_streams(_PacketQueue(self._repair_video(_PacketQueue(packets))))

    def _repair_video(self, queue: _PacketQueue) -> Iterator[av.Packet]:
        tick_rate = float(1 / self._time_base)
        shift, jitter = round(self.offsets[0] / self._time_base), _MAX_JITTER_SECONDS * tick_rate
        last_dts: int | None = None
        max_pts, end, lacks_pts = 0, 0, False
        audio_seconds: dict[int, float] = defaultdict(float)  # Since the previous video packet.
        for packet in queue:
            if packet.stream_index != self._video_index:
                if self._is_broadcast and packet.duration:
                    audio_seconds[packet.stream_index] += packet.duration * float(packet.time_base)
                yield packet
                continue
            shift_packet(packet, shift)
            dts, pts = get_decode_time(packet), get_presentation_time(packet)
            if dts is None or pts is None or packet.is_discard:
                yield packet
                continue

            if last_dts is not None:
                step = dts - last_dts
                # Reordering never puts a keyframe before an earlier packet.
                is_backward = step < -jitter or (packet.is_keyframe and packet.pts is not None and pts < max_pts)
                if is_backward or (self._is_broadcast and step > jitter):
                    upcoming = queue.peek(self._video_index, _REORDER_PACKET_COUNT if is_backward else 1)
                    next_steps = [(get_decode_time(later) or 0) + shift - last_dts for later in upcoming[:1]]
                    gap_seconds = step / tick_rate - max(audio_seconds.values(), default=0)
                    correction = 0
                    if self._is_broadcast and abs(step) > jitter and any(0 < s < jitter for s in next_steps):
                        correction = self._frame_ticks - step  # One corrupt timestamp; the clock itself goes on.
                    elif is_backward or gap_seconds > _MAX_GAP_SECONDS:
                        upcoming = queue.peek(self._video_index, _REORDER_PACKET_COUNT)
                        times = [(get_presentation_time(later) or 0) + shift for later in upcoming]
                        if not is_backward or min(times, default=pts) <= max_pts:
                            correction = end - min([pts, *(time for time in times if time > pts - jitter)])
                            shift += correction
                            self.offsets.append(shift * self._time_base)
                    shift_packet(packet, correction)
                    dts, pts = dts + correction, pts + correction
            if last_dts is None or pts > max_pts:
                max_pts, end = pts, pts + (packet.duration or self._frame_ticks)
            if lacks_pts := lacks_pts or packet.pts is None:  # MPEG-PS stores a PTS for only some frames.
                end = max(end, dts + self._reorder_ticks + self._frame_ticks)
            last_dts = dts
            audio_seconds.clear()
            yield packet

    def _align_other_streams(self, queue: _PacketQueue) -> Iterator[av.Packet]:
        clocks: dict[int, _StreamClock] = defaultdict(_StreamClock)
        video_seconds: float | None = None
        for packet in queue:
            ticks, tick = get_decode_time(packet), float(packet.time_base)
            if ticks is None or packet.stream_index == self._video_index:
                video_seconds = video_seconds if ticks is None else ticks * tick
                yield packet
                continue
            assert packet.stream
            clock, is_audio = clocks[packet.stream_index], packet.stream.type == "audio"
            seconds = ticks * tick + self.offsets[clock.epoch]
            has_jumped = clock.end > -math.inf and not clock.start <= seconds <= clock.end + 2 * _MAX_JITTER_SECONDS
            if is_audio and has_jumped and (self._is_broadcast or seconds < clock.start):
                queue.peek(self._video_index, _INTERLEAVE_PACKET_COUNT)  # The video may reach the same reset later.
            if clock.epoch < len(self.offsets) - 1 and video_seconds is not None:
                expected = max(clock.end, video_seconds - 1)
                epochs = range(clock.epoch, len(self.offsets))
                epoch = min(epochs, key=lambda index: abs(ticks * tick + self.offsets[index] - expected))
                clock.is_joining, clock.epoch = clock.is_joining or epoch != clock.epoch, epoch
                seconds = ticks * tick + self.offsets[epoch]

            duration = (packet.duration or 0) * tick
            if is_audio and not packet.is_discard:
                if clock.is_joining and seconds < clock.end - duration / 2:
                    continue  # The audio before a reset outlasted its video.
                if seconds < clock.start or (seconds == clock.start and duration > 2 * tick):
                    self._damage.record(AUDIO_OVERLAP, clock.end)
                    continue
                is_ahead = video_seconds is not None and seconds > video_seconds + _MAX_INTERLEAVE_SECONDS
                if self._is_broadcast and is_ahead and seconds > clock.end + _MAX_INTERLEAVE_SECONDS > -math.inf:
                    self._damage.record(AUDIO_PACKETS, clock.end)
                    continue
            if not packet.is_discard:
                clock.start, clock.end, clock.is_joining = seconds, seconds + duration, False
            if offset := self.offsets[clock.epoch]:
                shift_packet(packet, round(offset / to_fraction(packet.time_base)))
            yield packet
