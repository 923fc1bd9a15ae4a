"""Writing encoded frames as the files of an image sequence."""

import logging
from collections.abc import Iterable
from pathlib import Path

import av

from engines.utils.files import write_atomically
from sdk.video.containers import is_image_sequence
from sdk.video.sequences import ImageSequence
from sdk.video.source import VideoSource

log = logging.getLogger(__name__)


class SequenceWriter:
    """Numbers the files as those of an input sequence, and otherwise from 1, as FFmpeg does."""

    def __init__(self, pattern: Path, source: VideoSource) -> None:
        self._sequence, self._name, location = ImageSequence(pattern), source.clip.name, source.spec.location
        self._first_number = 1
        if isinstance(location, Path) and is_image_sequence(location):
            skipped_count = round(source.origin * source.demuxer.frame_rate)
            self._first_number = ImageSequence(location).find_range().start + skipped_count
        self._number = self._first_number
        if any(stream.type in ("audio", "subtitle") for stream in source.demuxer.streams):
            log.warning("warning: %s: an image sequence omits its audio and subtitles.", self._name)

    def write_packets(self, packets: Iterable[av.Packet]) -> None:
        """Write one file for each packet."""
        for packet in packets:
            write_atomically(self._sequence.get_path(self._number), bytes(packet))
            self._number += 1

    def log_other_files(self) -> None:
        """Warn of older files that match the pattern, which a reader would take for frames of this output."""
        written = range(self._first_number, self._number)
        if others := [number for number in self._sequence.find_numbers() if number not in written]:
            log.warning(
                "warning: %d older files also match %s and are not part of this output, first %s.",
                len(others), self._sequence.pattern, self._sequence.get_path(others[0]).name,
            )  # fmt: skip
