"""What a file's packets reveal without decoding, and detecting that the file changes afterwards."""

import hashlib
from array import array
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdk.errors import InputError
from sdk.video.containers import is_image_sequence
from sdk.video.demuxer import Demuxer, EntryPoint
from sdk.video.options import VideoOptions
from sdk.video.sequences import ImageSequence
from sdk.video.timeline import get_presentation_time


@dataclass(frozen=True)
class PacketScan:
    """The video packets of the requested range."""

    entry: EntryPoint | None
    frame_count: int
    """An estimate: decoding may give fewer frames."""
    is_constant_frame_rate: bool
    digest: str
    """A hash of the packets and their timestamps."""


def scan_packets(path: Path, options: VideoOptions) -> PacketScan:
    """Read the requested range of `path`. Raises `InputError` if it is truncated."""
    entry = None
    if options.start:
        with Demuxer(path, options) as demuxer:
            entry = demuxer.find_entry_point()
    with Demuxer(path, options) as demuxer:
        video, times, count = demuxer.video, array("q"), 0
        digest, tick = hashlib.sha256(video.cctx.extradata or b""), float(video.time_base)
        start, end = float(demuxer.start or -np.inf) / tick, float(demuxer.end or np.inf) / tick
        for packet in demuxer.read_packets(entry):
            if packet.stream_index == video.index:
                digest.update(packet)
                for side_data in packet.iter_sidedata():  # Such as the alpha plane of VP9.
                    digest.update(side_data)
                time = get_presentation_time(packet)
                if not packet.is_discard and (time is None or start - 0.5 <= time < end - 0.5):
                    count += 1
                    times.extend([] if time is None else [time])
        tolerance = 1 + 0.25 / (demuxer.frame_rate * tick)
    digest.update(times)
    ordered = np.sort(times or [0])
    drift = np.abs(ordered - np.linspace(ordered[0], ordered[-1], len(ordered))).max()
    # The timestamps of a broadcast format are sparse or per field, and its gaps are lost frames.
    return PacketScan(entry, count, demuxer.is_broadcast or bool(drift <= tolerance), digest.hexdigest())


class InputWatcher:
    """Detects that an input is replaced or modified, which would mix two videos in one output."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._signature = self._get_signature()

    def validate_unchanged(self) -> None:
        """Raise `InputError` if the input has changed since construction."""
        if self._get_signature() != self._signature:
            raise InputError(f"{self._path} was replaced or modified during the job. Repeat it once the file is final.")

    def _get_signature(self) -> int:
        paths = [self._path]
        if is_image_sequence(self._path):
            sequence = ImageSequence(self._path)
            paths = [sequence.get_path(number) for number in sequence.find_numbers()]
        statuses = (path.stat() for path in paths if path.exists())
        return hash(tuple((status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses))
