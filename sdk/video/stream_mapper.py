"""The streams other than the video, and the metadata: copied if the output can hold them, else converted."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.codec import Properties
from av.container import OutputContainer
from av.stream import Stream

from sdk.errors import OptionError
from sdk.video.audio import AudioCutter, AudioTranscoder
from sdk.video.av_io import open_input, to_fraction
from sdk.video.containers import MPEG_TS, is_stream
from sdk.video.damage import AUDIO_PACKETS
from sdk.video.demuxer import Demuxer
from sdk.video.options import VideoOptions
from sdk.video.timeline import shift_packet

PacketHandler = Callable[[av.Packet], Iterable[av.Packet]]
"""Maps a packet of the input to packets of the output."""

_TEXT_ENCODERS = {"mp4": "mov_text", "mov": "mov_text", "matroska": "srt", "webm": "webvtt"}
_UNPLAYABLE_CODECS = {
    "mp4": ("vorbis", "truehd", "pcm_"),
    "mov": ("vorbis", "truehd", "opus", "flac"),
    "matroska": ("webvtt",),
}
"""FFmpeg reports that the container holds them, but it does not write them, or players do not read them."""
_MPEG_TS_CODECS = {"aac", "aac_latm", "mp2", "mp3", "ac3", "eac3", "opus", "dts", "dvb_subtitle"}
"""That muxer does not report its codecs."""
_STALE_TAGS = ("BPS", "DURATION", "NUMBER_OF_", "_STATISTICS_", "ENCODER", "ALPHA_MODE")
_MAX_PRIMING_SECONDS = 0.1
"""The audio before zero that a decoder needs. More than that has been trimmed by an edit list."""


class StreamMapper:
    """Adds a stream to `output` for each stream of `demuxer` but the video. `origin` becomes time zero."""

    def __init__(self, demuxer: Demuxer, output: OutputContainer, options: VideoOptions, origin: Fraction) -> None:
        self._demuxer, self._output, self._options, self._origin = demuxer, output, options, origin
        self._duration = demuxer.end and (Fraction(options.duration or 0) if options.start else demuxer.end)
        self._container = output.format.name
        unplayable = _UNPLAYABLE_CODECS.get(self._container, ())
        self._codecs = {name for name in output.supported_codecs if not name.startswith(unplayable)}
        self._codecs = _MPEG_TS_CODECS if self._container == MPEG_TS else self._codecs
        self._transcoders: list[AudioTranscoder] = []
        self.notes: list[str] = []
        """What is converted or omitted."""
        self._handlers = {
            stream.index: self._add_stream(stream) for stream in demuxer.streams if stream is not demuxer.video
        }
        output.metadata.update(self._filter_tags(demuxer.container.metadata))
        if not options.strip_metadata:
            output.set_chapters(list(self._cut_chapters()))

    @property
    def has_packets(self) -> bool:
        """Whether any stream needs the packets of the input."""
        return any(self._handlers.values())

    def copy_metadata(self, source: Stream, target: Stream) -> None:
        """Copy the tags and the disposition of a stream."""
        target.metadata.update(self._filter_tags(source.metadata))
        target.disposition = source.disposition

    def map_packet(self, packet: av.Packet) -> Iterable[av.Packet]:
        """Return the packets to mux for one packet of the input."""
        if not (handler := self._handlers.get(packet.stream_index)):
            return ()
        if self._origin and packet.stream and packet.stream.type != "video":
            shift_packet(packet, -round(self._origin / to_fraction(packet.time_base)))
        return handler(packet)

    def flush(self) -> Iterator[av.Packet]:
        """Yield the packets that the audio encoders still hold."""
        for transcoder in self._transcoders:
            yield from transcoder.encode_frames(None)

    def _filter_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        if self._options.strip_metadata:  # Players choose a track by its language.
            return {key: value for key, value in tags.items() if key == "language"}
        stale = (*_STALE_TAGS, "TIMECODE") if self._origin else _STALE_TAGS
        return {key: value for key, value in tags.items() if not key.upper().startswith(stale)}

    def _cut_span(self, start: int, end: int, time_base: Any) -> tuple[int, int] | None:
        """Clamp a span on the output's timeline to the requested range. `None` if it lies outside."""
        limit = max(start, end) + 1 if self._duration is None else round(self._duration / to_fraction(time_base))
        return None if start >= limit or (start < 0 and end <= 0) else (max(start, 0), min(end, limit))

    def _cut_chapters(self) -> Iterator[Any]:
        for chapter in self._demuxer.container.chapters():
            shift = round(self._origin / to_fraction(chapter["time_base"]))
            if span := self._cut_span(chapter["start"] - shift, chapter["end"] - shift, chapter["time_base"]):
                yield {**chapter, "start": span[0], "end": span[1]}

    def _add_stream(self, stream: Any) -> PacketHandler | None:
        if stream.type == "attachment" and self._container == "matroska":
            is_font = Path(stream.metadata.get("filename", "")).suffix.lower() in (".ttf", ".otf", ".ttc")
            if is_font or not self._options.strip_metadata:  # Subtitles need their fonts.
                self._output.add_stream_from_template(stream)
        elif stream.type in ("attachment", "data", "unknown"):
            # In MP4, chapters and a timecode are data streams. Both are carried as metadata.
            has_chapters = stream.type == "data" and self._demuxer.container.chapters()
            if not ("timecode" in stream.metadata or has_chapters or stream.name == "dvd_nav_packet"):
                self._add_note(stream, "is omitted: it is not audio, subtitles or video")
        elif stream.cctx is None:
            if stream.type == "audio":
                raise OptionError(
                    f"PyAV has no decoder for the audio stream {stream.index} of {self._demuxer.name}. "
                    "Convert or remove that stream with ffmpeg first."
                )
            self._add_note(stream, "is omitted: PyAV has no decoder for it")
        elif stream.type == "video":
            return None if self._options.strip_metadata else self._add_cover(stream)
        elif stream.type == "subtitle":
            return self._add_subtitles(stream)
        elif stream.cctx.sample_rate and stream.cctx.layout.nb_channels:
            return self._add_audio(stream)
        else:
            self._add_note(stream, "is omitted: it has no packets at the start of the input")
        return None

    def _add_note(self, stream: Stream, text: str) -> None:
        self.notes.append(f"the {stream.type} stream {stream.index} {text}.")

    def _can_copy(self, stream: Any) -> bool:
        codec = stream.cctx.codec
        is_listed = codec.canonical_name in self._codecs or codec.canonical_name == "dvd_subtitle"
        return is_listed and bool({codec.name, codec.canonical_name} & self._codecs)

    def _add_copy(self, stream: Any) -> Any:
        target = self._output.add_stream_from_template(stream, opaque=True)
        self.copy_metadata(stream, target)
        return target

    def _label_conversion(self, stream: Any, target: Stream) -> None:
        self.copy_metadata(stream, target)
        codec = stream.cctx.codec.canonical_name
        self._add_note(stream, f"is converted from {codec}, which {self._container} cannot hold")

    def _add_cover(self, stream: Any) -> PacketHandler | None:
        if self._container == "mp4":
            target = self._add_copy(stream)
            return lambda packet: [_assign_stream(packet, target)]
        if self._container == "matroska" and not is_stream(self._demuxer.location):
            image_format = "png" if stream.cctx.codec.canonical_name == "png" else "jpeg"
            with open_input(self._demuxer.location) as container:
                image = bytes(next(container.demux(container.streams[stream.index])))
            name = stream.metadata.get("filename", f"cover.{image_format}")
            self._output.add_attachment(name, f"image/{image_format}", image)
        else:
            self._add_note(stream, f"is omitted: it is cover art, which {self._container} cannot hold here")
        return None

    def _add_subtitles(self, stream: Any) -> PacketHandler | None:
        is_copied = self._can_copy(stream)
        target: Any
        if is_copied:
            target = self._add_copy(stream)
        elif self._container == MPEG_TS:
            self._add_note(stream, "is omitted: MPEG-TS holds only DVB subtitles")
            return None
        elif not stream.cctx.codec.properties & Properties.TEXT_SUB.value:
            raise OptionError(
                f"The subtitle stream {stream.index} is {stream.cctx.name}, bitmaps that {self._container} "
                "cannot hold. Write an .mkv."
            )
        else:
            target = self._output.add_stream(_TEXT_ENCODERS[self._container])
            stream.cctx.open(strict=False)
            target.cctx.subtitle_header = stream.cctx.subtitle_header
            target.cctx.time_base = target.time_base = Fraction(1, 1000)
            self._label_conversion(stream, target)
        cut_span, step, last_start = self._cut_span, int(self._container in ("mp4", "mov")), -1

        def handle_packet(packet: av.Packet) -> Iterator[av.Packet]:
            nonlocal last_start
            time_base, pts = packet.time_base, packet.pts
            if pts is None or not (span := cut_span(pts, pts + (packet.duration or 0), time_base)):
                return
            if not is_copied:
                subtitle = stream.cctx.decode2(packet)
                if not (subtitle and any(part.dialogue for part in subtitle)):
                    return
                packet = target.cctx.encode_subtitle(subtitle)
            # MP4 takes no two cues with the same start.
            last_start = max(span[0], last_start + step * round(Fraction(1, 1000) / to_fraction(time_base)))
            packet.stream, packet.time_base = target, time_base
            packet.pts, packet.dts, packet.duration = last_start, last_start, max(0, span[1] - last_start)
            yield packet

        return handle_packet

    def _add_audio(self, stream: Any) -> PacketHandler:
        lead, transcoder, target = _MAX_PRIMING_SECONDS, None, None
        if self._can_copy(stream):
            target = self._add_copy(stream)
            if self._container not in ("mp4", "mov"):  # Without an edit list, only the codec delay hides samples.
                lead = stream.cctx.initial_padding / stream.cctx.sample_rate
                if self._origin or lead > _MAX_PRIMING_SECONDS:
                    lead = 0
                    target.cctx.initial_padding *= stream.cctx.codec.canonical_name == "opus"
        else:
            self._transcoders.append(transcoder := AudioTranscoder(stream, self._output, self._duration))
            self._label_conversion(stream, transcoder.stream)
            lead = float("inf")  # The transcoder cuts the decoded samples.
        cutter, damage, origin = AudioCutter(stream, lead, self._duration), self._demuxer.damage, float(self._origin)
        # After packet loss, a broadcast's audio has invalid frames that a muxer or a player would reject.
        is_decoded = transcoder is not None or self._demuxer.is_broadcast

        def handle_packet(input_packet: av.Packet) -> Iterable[av.Packet]:
            if (packet := cutter.cut_packet(input_packet)) is None:
                return ()
            try:
                frames = stream.cctx.decode(packet) if is_decoded else []
            except av.FFmpegError:
                damage.record(AUDIO_PACKETS, origin + (packet.pts or 0) * float(packet.time_base))
                return ()
            return transcoder.encode_frames(frames) if transcoder else [_assign_stream(packet, target)]

        return handle_packet


def _assign_stream(packet: av.Packet, stream: Any) -> av.Packet:
    packet.stream = stream
    return packet
