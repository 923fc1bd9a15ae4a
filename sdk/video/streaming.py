"""Writing the output in one pass, for live input, pipes, URLs and Y4M. Memory does not grow with the length."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

import av

from sdk.errors import OptionError, SRError
from sdk.upscaler import Upscaler
from sdk.video.av_io import open_output, translate_ffmpeg_errors
from sdk.video.containers import IMAGE_SEQUENCE, Y4M, Location, Url, is_stream
from sdk.video.encoder import VideoEncoder
from sdk.video.encoder_config import EncoderConfig
from sdk.video.muxer import configure_video_stream, get_muxer_options
from sdk.video.sequence_writer import SequenceWriter
from sdk.video.source import VideoSource
from sdk.video.stream_mapper import StreamMapper

log = logging.getLogger(__name__)

_MAX_BACKLOG_PACKET_COUNT = 10_000
_STREAM_OPTIONS = {"flush_packets": "1", "max_interleave_delta": "3000000"}
"""The delay, in microseconds, that a sparse subtitle stream may cause."""
_MAX_FRAME_OFFSET = 0.75
"""How far, in frames, a frame may be from its position in a constant-rate output."""


class PacketRelay:
    """Passes audio and subtitle packets from the decoder's thread to the output, which opens after the first frame."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Guards the output."""
        self._backlog = deque[av.Packet](maxlen=_MAX_BACKLOG_PACKET_COUNT)
        self._receiver: Callable[[av.Packet], None] = self._backlog.append

    def send_packet(self, packet: av.Packet) -> None:
        """Pass `packet` to the receiver, or keep it until there is one."""
        with self.lock:
            self._receiver(packet)

    def connect(self, receiver: Callable[[av.Packet], None] = lambda packet: None) -> None:
        """Send all packets to `receiver` from now on. By default, discard them."""
        with self.lock:
            self._receiver = receiver
            while self._backlog:
                receiver(self._backlog.popleft())


class StreamWriter:
    """Upscales `source` into `output`."""

    def __init__(self, source: VideoSource, relay: PacketRelay, output: Location, config: EncoderConfig) -> None:
        self._source, self._relay, self._location, self._config = source, relay, output, config
        self._spans: dict[int, tuple[int, int]] = {}
        """The timestamp and the duration of each frame in the encoder, by its index."""
        self._mapper: StreamMapper | None = None
        self._sequence: SequenceWriter | None = None
        self.frame_count = 0
        self.is_playable = False
        """Whether the output has frames and was finalized, even if `write` then raised."""

    def write(self, upscaler: Upscaler, on_frame: Callable[[], None]) -> None:
        """Write all frames. After an error or an interrupt, finalize the output with the frames so far."""
        with self._translate_errors(), self._open_output() as self._output:
            try:
                encoder = self._start_output()
                frames = upscaler.stream(self._source.clip.frames, reuse=self._source.spec.options.reuse)
                with closing(frames):
                    try:
                        for frame in self._conform_rate(frames) if self._config.container == Y4M else frames:
                            self._spans[self.frame_count] = frame.pts or 0, frame.duration
                            self.frame_count += 1
                            self._mux_video(encoder.encode_frame(frame))
                            on_frame()
                    except BaseException:
                        with suppress(SRError, av.FFmpegError):
                            self._finish_output(encoder)
                        raise
                    self._finish_output(encoder)
            finally:
                self._relay.connect()

    def _translate_errors(self) -> AbstractContextManager[None]:
        hint = "Check the URL and the server." if isinstance(self._location, Url) else "Write an .mkv."
        return translate_ffmpeg_errors(
            OptionError, f"Writing {self._config.container} to {self._location} failed", hint, self._location
        )

    def _open_output(self) -> av.container.OutputContainer:
        container = self._config.container
        if container == IMAGE_SEQUENCE:
            return open_output(Path(os.devnull), "null")
        options = get_muxer_options(container, self._source.clip.time_base)
        options |= _STREAM_OPTIONS if is_stream(self._location) else {}
        options |= {"strict": "unofficial"} if container == Y4M else {}  # For more than 8 bits.
        return open_output(self._location, container, **options)

    def _start_output(self) -> VideoEncoder:
        source, output = self._source, self._output
        encoder = VideoEncoder(output, self._config)
        if self._config.container == IMAGE_SEQUENCE:
            assert isinstance(self._location, Path)
            self._sequence = SequenceWriter(self._location, source)
        elif self._config.container != Y4M:
            mapper = self._mapper = StreamMapper(source.demuxer, output, source.spec.options, source.origin)
            mapper.copy_metadata(source.demuxer.video, encoder.stream)
            configure_video_stream(encoder.stream, source, self._config)
            for note in mapper.notes:
                log.warning("warning: %s: %s", source.clip.name, note)
            output.start_encoding()
            self._relay.connect(lambda packet: output.mux(list(mapper.map_packet(packet))))
            return encoder
        self._relay.connect()
        return encoder

    def _finish_output(self, encoder: VideoEncoder) -> None:
        self._relay.connect()
        self._mux_video(encoder.encode_frame(None))
        if self._mapper:
            self._output.mux(list(self._mapper.flush()))
        if self._sequence:
            self._sequence.log_other_files()
        self._output.close()
        self.is_playable = self.frame_count > 0

    def _mux_video(self, packets: list[av.Packet]) -> None:
        if self._sequence:
            self._spans.clear()
            self._sequence.write_packets(packets)
            return
        for packet in packets:
            if self._config.container == Y4M:
                self._spans.clear()
            else:
                self._restore_timestamps(packet)
            with self._relay.lock:
                self._output.mux(packet)

    def _restore_timestamps(self, packet: av.Packet) -> None:
        """Replace the encoder's frame indices. A negative DTS lies that many frames before the first."""
        assert packet.pts is not None
        clip, decode_index = self._source.clip, packet.pts if packet.dts is None else packet.dts
        pts, duration = self._spans[packet.pts]
        if decode_index < 0:
            dts = self._spans[0][0] + decode_index * max(1, round(1 / (clip.frame_rate * clip.time_base)))
        else:
            dts = self._spans[decode_index][0]
            self._spans.pop(decode_index - 1, None)
        packet.time_base, packet.pts, packet.dts, packet.duration = clip.time_base, pts, dts, duration

    def _conform_rate(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """Repeat a frame where others are missing and drop those in excess, as Y4M has no timestamps."""
        rate, start, previous, count = float(self._config.frame_rate), None, None, 0
        for frame in frames:
            seconds = frame.time or 0
            start = seconds if start is None else start
            while previous is not None and (seconds - start) * rate - count > _MAX_FRAME_OFFSET:
                yield previous
                count += 1
            if count - (seconds - start) * rate <= _MAX_FRAME_OFFSET:
                yield frame
                previous, count = frame, count + 1
