"""An input as progressive frames for `Upscaler`: the demuxer, the decoder and the filters before upscaling."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Self

import av
import numpy as np

from sdk.errors import InputError
from sdk.video.containers import Location
from sdk.video.decoder import VideoDecoder
from sdk.video.demuxer import Demuxer, EntryPoint
from sdk.video.filters.base import Clip
from sdk.video.filters.deinterlace import deinterlace, detect_cadence
from sdk.video.filters.ffmpeg import apply_user_graph
from sdk.video.filters.field_analysis import Cadence
from sdk.video.filters.pixel_format import convert_for_upscaler, has_alpha, is_transparent
from sdk.video.filters.presentation import crop_clip, rotate_clip
from sdk.video.filters.trim import trim_clip
from sdk.video.hdr import read_hdr_metadata
from sdk.video.options import VideoOptions

log = logging.getLogger(__name__)

PacketCallback = Callable[[av.Packet], None]

_UNCARRIED_SIDE_DATA = {
    "A53_CC": "closed captions",
    "ICC_PROFILE": "ICC profile",
    "DYNAMIC_HDR_PLUS": "HDR10+ metadata",
    "DOVI_METADATA": "Dolby Vision metadata",
}


@dataclass(frozen=True)
class SourceSpec:
    """Everything that determines the frames of a `VideoSource`. Picklable."""

    location: Location
    options: VideoOptions
    entry: EntryPoint | None = None
    cadence: Cadence | None = None
    """`None` for input that can be read only once."""
    applies_rotation: bool = False
    """Whether the frames are turned upright, for an output that has no rotation tag."""
    keeps_highlights: bool = False
    """Whether floating-point values above 1 are kept, for an output that can hold them."""

    def detect_cadence(self) -> Self:
        """Return the spec with the cadence at the start of the file."""
        with Demuxer(self.location, self.options) as demuxer:
            frames = VideoDecoder(demuxer).decode_frames(demuxer.read_packets(self.entry))
            start = float(demuxer.start or -np.inf) - 1
            in_range = (frame for frame in frames if (frame.time or 0) >= start)
            return replace(self, cadence=detect_cadence(in_range, self.options.deinterlace))

    def find_transparency(self) -> bool:
        """Whether any frame is transparent. It decodes up to the first one that is."""
        with VideoSource(self) as source:
            return has_alpha(source.clip.first.format) and any(map(is_transparent, source.clip.frames))


class VideoSource:
    """Opening it filters the first frame, so that an unusable input or filter is rejected at once.

    Args:
        spec: The input and its filters.
        on_packet: Receives the packets of the other streams, in the thread that reads `clip.frames`.
        logs_decisions: Whether to log what is done to the frames. One pass of a job sets it.
    """

    def __init__(
        self, spec: SourceSpec, *, on_packet: PacketCallback | None = None, logs_decisions: bool = False
    ) -> None:
        self.spec = spec
        self.demuxer = Demuxer(spec.location, spec.options)
        try:
            self.clip = self._build_clip(on_packet, logs_decisions=logs_decisions)
        except BaseException:
            self.demuxer.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the input, and release the decoder and the filter graphs."""
        self.demuxer.close()
        self.clip = replace(self.clip, frames=iter(()))

    def _build_clip(self, on_packet: PacketCallback | None, *, logs_decisions: bool) -> Clip:
        spec, options, demuxer = self.spec, self.spec.options, self.demuxer
        packets = demuxer.read_packets(spec.entry if spec.cadence else demuxer.get_seek_point())
        decoder = VideoDecoder(demuxer)
        frames = decoder.decode_frames(_tap_packets(packets, demuxer.video.index, on_packet) if on_packet else packets)
        if (first := next(frames, None)) is None:
            raise InputError(f"{demuxer.name} has no frame that can be decoded. Check that it plays.")
        clip = Clip(demuxer.name, first, chain([first], frames), demuxer.frame_rate, decoder.pixel_aspect)

        side_data = demuxer.video.cctx.coded_side_data
        matrix = side_data.get("display_matrix")
        self.display_matrix: list[int] | None = np.frombuffer(matrix, np.int32).tolist() if matrix else None
        """The rotation that the output has to store."""
        self.hdr_metadata = read_hdr_metadata(first, demuxer.video)
        for key, description in _UNCARRIED_SIDE_DATA.items():
            if logs_decisions and key in first.side_data:
                log.warning("warning: %s: the output omits its %s.", demuxer.name, description)

        clip = deinterlace(
            clip, options.deinterlace, spec.cadence, is_broadcast=demuxer.is_broadcast, logs_decisions=logs_decisions
        )
        self.origin = Fraction(0)
        """The time on the demuxer's timeline that is zero in the output."""
        if demuxer.start or demuxer.end:
            clip, self.origin = trim_clip(clip, demuxer.start, demuxer.end)
        if cropping := side_data.get("frame_cropping"):
            clip = crop_clip(clip, cropping)
        if self.display_matrix and (spec.applies_rotation or options.filters):  # As in ffmpeg, filters see it upright.
            clip, self.display_matrix = rotate_clip(clip, self.display_matrix), None
        if options.filters:
            clip = apply_user_graph(clip, options.filters)
        return convert_for_upscaler(clip, keeps_highlights=spec.keeps_highlights)


@contextmanager
def open_clip(path: Path) -> Iterator[Clip]:
    """Open a file as a job with the default options does, before upscaling."""
    with VideoSource(SourceSpec(path, VideoOptions()).detect_cadence()) as source:
        yield source.clip


def _tap_packets(packets: Iterator[av.Packet], video_index: int, on_packet: PacketCallback) -> Iterator[av.Packet]:
    for packet in packets:
        if packet.stream_index == video_index:
            yield packet
        else:
            on_packet(packet)
