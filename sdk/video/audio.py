"""Cutting and transcoding audio streams."""

import re
from collections.abc import Iterator
from fractions import Fraction

import av
from av.container import OutputContainer

from sdk.video.av_io import to_fraction

_BITS_PER_CHANNEL = 96_000
_OPUS_SAMPLE_RATE = 48_000
_AAC_SAMPLE_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_PCM_PATTERN = re.compile(r"pcm_[suf](8|16|24|32|64)([lb]e)?")
_ROUNDING_SECONDS = 0.001


class AudioCutter:
    """Keeps the packets of one stream from `-lead` to `duration` seconds. PCM is cut to the sample."""

    def __init__(self, stream: av.AudioStream, lead: float, duration: Fraction | None) -> None:
        self._lead, self._duration, self._sample_rate = lead, duration, stream.cctx.sample_rate
        pcm = _PCM_PATTERN.fullmatch(stream.cctx.name)
        self._sample_size = int(pcm[1]) // 8 * stream.cctx.layout.nb_channels if pcm else None

    def cut_packet(self, packet: av.Packet) -> av.Packet | None:
        """Return the part of `packet` to keep."""
        if packet.pts is None:
            return packet
        if packet.is_discard and packet.pts >= 0:  # An edit list excludes it.
            return None
        seconds = packet.pts * float(packet.time_base)
        if self._duration is not None and seconds >= self._duration:
            return None
        if self._sample_size and (seconds < 0 or self._duration is not None):
            return self._cut_samples(packet, seconds, self._sample_size)
        return packet if seconds >= -self._lead - (_ROUNDING_SECONDS if self._lead else 0) else None

    def _cut_samples(self, packet: av.Packet, seconds: float, sample_size: int) -> av.Packet | None:
        first, end = _get_sample_range(seconds, packet.size // sample_size, self._sample_rate, self._duration)
        if first >= end:
            return None
        part = av.Packet(bytes(packet)[first * sample_size : end * sample_size])
        part.stream, part.time_base, part.is_keyframe = packet.stream, packet.time_base, True
        part.pts = part.dts = max(packet.pts or 0, 0)
        part.duration = round((end - first) / (self._sample_rate * to_fraction(packet.time_base)))
        return part


class AudioTranscoder:
    """Adds an AAC stream, or an Opus stream in WebM, for the samples of `source` from zero to `duration` seconds."""

    def __init__(self, source: av.AudioStream, output: OutputContainer, duration: Fraction | None) -> None:
        self._duration = duration
        sample_rate, channel_count = source.cctx.sample_rate, source.cctx.layout.nb_channels
        is_opus = output.format.name == "webm"
        sample_rate = _OPUS_SAMPLE_RATE if is_opus or sample_rate not in _AAC_SAMPLE_RATES else sample_rate
        self.stream = output.add_stream("libopus" if is_opus else "aac", sample_rate)
        self.stream.cctx.layout, self.stream.cctx.bit_rate = f"{channel_count}c", _BITS_PER_CHANNEL * channel_count
        self._resampler: tuple[object, av.AudioResampler] | None = None

    def encode_frames(self, frames: list[av.AudioFrame] | None) -> Iterator[av.Packet]:
        """Yield the packets that are ready. `None` flushes the encoder."""
        context = self.stream.cctx
        for frame in [None] if frames is None else frames:
            # Broadcasts switch between stereo and 5.1, and a resampler takes one input format.
            input_format = frame and (frame.format.name, frame.layout.name, frame.sample_rate)
            if self._resampler and self._resampler[0] != input_format:
                yield from self._encode(self._resampler[1].resample(None))
                self._resampler = None
            if frame is not None:
                if self._resampler is None:
                    resampler = av.AudioResampler(context.format, context.layout, context.sample_rate)
                    self._resampler = input_format, resampler
                yield from self._encode(self._resampler[1].resample(frame))
        if frames is None:
            yield from self.stream.encode(None)

    def _encode(self, frames: list[av.AudioFrame]) -> Iterator[av.Packet]:
        for frame in frames:
            seconds = frame.time or 0
            first, end = _get_sample_range(seconds, frame.samples, frame.sample_rate, self._duration)
            if (first, end) == (0, frame.samples):
                yield from self.stream.encode(frame)
            elif first < end:
                step = 1 if frame.format.is_planar else frame.layout.nb_channels
                samples = frame.to_ndarray()[:, first * step : end * step].copy()
                part = av.AudioFrame.from_ndarray(samples, frame.format.name, frame.layout.name)
                part.sample_rate, part.time_base, part.pts = frame.sample_rate, frame.time_base, max(frame.pts or 0, 0)
                yield from self.stream.encode(part)


def _get_sample_range(seconds: float, count: int, sample_rate: int, duration: Fraction | None) -> tuple[int, int]:
    """Return the indices between which `count` samples that start at `seconds` lie from zero to `duration`."""
    end = count if duration is None else min(count, round((duration - seconds) * sample_rate))
    return max(0, round(-seconds * sample_rate)), end
