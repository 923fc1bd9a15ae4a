"""Joining the segments and the input's other streams into the output, without encoding the video again."""

import heapq
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np

from sdk.errors import InputError, OptionError
from sdk.video.av_io import open_output, translate_ffmpeg_errors
from sdk.video.damage import AUDIO_OVERLAP, AUDIO_PACKETS
from sdk.video.demuxer import Demuxer
from sdk.video.encoder_config import EncoderConfig
from sdk.video.source import VideoSource
from sdk.video.stream_mapper import StreamMapper

log = logging.getLogger(__name__)

_MAX_MOVIE_TIMESCALE = 1_000_000


class FrameTimes:
    """The timestamps of the output's frames, in the time base of the clip."""

    def __init__(self, default_duration: int) -> None:
        self.timestamps, self.last_duration = array("q"), max(1, default_duration)

    def __len__(self) -> int:
        return len(self.timestamps)

    def record_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """Yield `frames`, and append their timestamps."""
        for frame in frames:
            self.timestamps.append(frame.pts or 0)
            self.last_duration = frame.duration or self.last_duration
            yield frame


def get_muxer_options(container: str, time_base: Fraction) -> dict[str, str]:
    """Return the options of the muxer of a final output."""
    if container not in ("mp4", "mov"):
        return {}
    # A late start is stored in the movie's timescale, whose default would round it to milliseconds.
    timescale = time_base.denominator * -(-1000 // time_base.denominator)
    return {"movflags": "faststart", "movie_timescale": str(min(timescale, _MAX_MOVIE_TIMESCALE))}


def configure_video_stream(stream: av.VideoStream, source: VideoSource, config: EncoderConfig) -> None:
    """Set the container-level properties of the output's video stream."""
    stream.time_base, stream.cctx.sample_aspect_ratio = source.clip.time_base, config.pixel_aspect
    stream.set_display_matrix(source.display_matrix)
    if config.container in ("mp4", "mov") and stream.cctx.codec.canonical_name == "hevc":
        stream.cctx.codec_tag = "hvc1"  # Apple's players take no other tag.
    if config.codec.startswith("libvpx") and config.pixel_format.startswith("yuva"):
        stream.metadata["alpha_mode"] = "1"


def mux_segments(
    path: Path, segments: Sequence[Path], times: FrameTimes, source: VideoSource, config: EncoderConfig,
    *, logs_notes: bool = False,
) -> None:  # fmt: skip
    """Write the frames of `segments` at `times`, with the other streams and the metadata of `source`."""
    spec, time_base = source.spec, source.clip.time_base
    frame_indices = _get_presentation_order(segments, len(times), config)
    description = f"The streams of {source.clip.name} cannot be written as {config.container}"
    hint = "Remove the stream at fault with ffmpeg." if config.container == "matroska" else "Write an .mkv."
    with translate_ffmpeg_errors(OptionError, description, hint), ExitStack() as stack:
        demuxer = stack.enter_context(Demuxer(spec.location, spec.options))
        template = stack.enter_context(av.open(segments[0], "r", config.segment_container)).streams.video[0]
        output = stack.enter_context(
            open_output(path, config.container, **get_muxer_options(config.container, time_base))
        )
        stream = output.add_stream_from_template(template, opaque=True)
        stream.cctx.framerate = config.frame_rate
        mapper = StreamMapper(demuxer, output, spec.options, source.origin)
        mapper.copy_metadata(demuxer.video, stream)
        configure_video_stream(stream, source, config)

        packets = read_segment_packets(segments, config)
        video_packets = _restore_timestamps(packets, frame_indices, times, stream, time_base)
        input_packets = demuxer.read_packets(spec.entry) if mapper.has_packets else ()
        other_packets = chain(chain.from_iterable(map(mapper.map_packet, input_packets)), mapper.flush())
        for packet in heapq.merge(video_packets, other_packets, key=lambda p: (p.dts or 0) * float(p.time_base)):
            output.mux(packet)
    if logs_notes:
        for note in mapper.notes:
            log.warning("warning: %s: %s", demuxer.name, note)
        demuxer.damage.log_warnings(AUDIO_PACKETS, AUDIO_OVERLAP)


def read_segment_packets(segments: Sequence[Path], config: EncoderConfig) -> Iterator[av.Packet]:
    """Yield the packets of `segments` in the order stored."""
    for segment in segments:
        with (
            translate_ffmpeg_errors(InputError, f"{segment} is corrupt", "Delete it, and repeat the job."),
            av.open(segment, "r", config.segment_container, _SEGMENT_OPTIONS) as container,
        ):
            yield from (packet for packet in container.demux(video=0) if packet.size)


_SEGMENT_OPTIONS = {"codec_whitelist": "none"}
"""Keeps the probe from decoding a frame, which only the stream parameters need."""


def _get_presentation_order(segments: Sequence[Path], frame_count: int, config: EncoderConfig) -> np.ndarray:
    """Return the index of the frame of each packet, in the order stored."""
    parts, count = [], 0
    for segment in segments:
        parts.append(count + np.argsort(np.argsort([p.pts or 0 for p in read_segment_packets([segment], config)])))
        count += len(parts[-1])
    if count != frame_count:
        raise InputError(
            f"{segments[0].parent} has {count} frames, expected {frame_count}. Delete it, and repeat the job."
        )
    return np.concatenate(parts)


def _restore_timestamps(
    packets: Iterable[av.Packet],
    frame_indices: np.ndarray,
    times: FrameTimes,
    stream: av.VideoStream,
    time_base: Fraction,
) -> Iterator[av.Packet]:
    timestamps = np.array(times.timestamps)
    durations = np.diff(timestamps, append=timestamps[-1] + times.last_duration)
    # A packet is decoded when the frame `delay` positions before it is presented.
    delay = int((np.arange(len(frame_indices)) - frame_indices).max())
    decode_times = np.concatenate([timestamps[0] - durations[0] * np.arange(delay, 0, -1), timestamps])
    for packet, index, dts in zip(packets, frame_indices, decode_times, strict=False):
        packet.stream, packet.time_base = stream, time_base
        packet.pts, packet.dts, packet.duration = int(timestamps[index]), int(dts), int(durations[index])
        yield packet
