"""One video job: from an input to a resumable file, or in one pass where either end is a stream."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

import av

from engines.utils.files import hash_bytes, stage_atomic_write
from sdk.adapters.pyav import VideoFrameAdapter
from sdk.errors import InputError, OptionError
from sdk.upscaler import Upscaler
from sdk.utils.concurrency import prefetch_items
from sdk.video.containers import (
    IMAGE_SEQUENCE,
    MPEG_TS,
    Y4M,
    Location,
    get_container_format,
    is_image_sequence,
    is_stream,
)
from sdk.video.damage import UNREADABLE_DATA, VIDEO_FRAMES
from sdk.video.encoder import write_video
from sdk.video.encoder_config import EncoderConfig, resolve_encoder_config
from sdk.video.filters.pixel_format import has_alpha, is_transparent
from sdk.video.migration import adopt_version_1_segments
from sdk.video.muxer import FrameTimes, mux_segments, read_segment_packets
from sdk.video.options import VideoOptions
from sdk.video.scan import InputWatcher, PacketScan, scan_packets
from sdk.video.segments import SegmentStore, get_segment_length, lock_work_directory
from sdk.video.sequence_writer import SequenceWriter
from sdk.video.sequences import ImageSequence
from sdk.video.sizes import get_required_scale
from sdk.video.source import PacketCallback, SourceSpec, VideoSource
from sdk.video.streaming import PacketRelay, StreamWriter

log = logging.getLogger(__name__)

ProgressCallback = Callable[[int, int | None], None]
"""Takes the number of frames done, and the total or `None`."""
CompletionCallback = Callable[[Path], None]
"""Takes the complete output file, just before it gets its name."""
SegmentDispatcher = Callable[[SourceSpec, SegmentStore, Sequence[int]], Iterator[int]]
"""Has workers write the segments of these indices, and yields the index of each one that is done."""

_SEGMENT_VERSION = 2
"""Part of the key of a job's segments. Increase it when the same options give other frames."""


@dataclass(frozen=True)
class VideoModel:
    """The model of a job, and where it runs."""

    upscaler: Upscaler
    dispatcher: SegmentDispatcher | None = None
    precision: str = "auto"
    """The workers' option, which the fingerprint of `upscaler` does not cover."""


class VideoJob:
    """Upscales one video.

    Args:
        options: The options of `upscale_video`.
        load_model: Takes the scale that covers the requested size, or `None`, and returns the model to use.
        progress: Receives the progress.
    """

    def __init__(
        self, options: VideoOptions, load_model: Callable[[Fraction | None], VideoModel], progress: ProgressCallback
    ) -> None:
        self._options, self._load_model, self._progress = options, load_model, progress
        self._done_count = self._resumed_count = 0
        self._total_count: int | None = None
        self._scan: PacketScan | None = None
        self._watcher: InputWatcher | None = None

    def run(self, location: Location, output: Location, on_complete: CompletionCallback = lambda path: None) -> None:
        """Write `output`. It can be called once."""
        container = get_container_format(output, self._options.container)
        _validate_output(location, output)
        is_single_pass = is_stream(location) or is_stream(output) or container == Y4M
        relay = PacketRelay()
        with self._open_source(location, output, container, relay.send_packet if is_single_pass else None) as source:
            container = container or self._select_pipe_format(source)
            model = self._load_model(get_required_scale(source))
            start_time = time.perf_counter()
            config = resolve_encoder_config(
                source, model.upscaler.scale, output, container, is_transparent=_is_transparent(source, container)
            )
            if self._scan:
                self._total_count = round(self._scan.frame_count * config.frame_rate / source.demuxer.frame_rate)
            if is_single_pass:
                try:
                    self._write_in_one_pass(source, relay, model.upscaler, output, config, on_complete)
                finally:
                    source.demuxer.damage.log_warnings()
            else:
                assert isinstance(output, Path)
                self._write_in_segments(source, model, output, config, on_complete)
                source.demuxer.damage.log_warnings(VIDEO_FRAMES, UNREADABLE_DATA)
        if self._total_count not in (None, self._done_count):
            self._progress(self._done_count, self._done_count)
        self._log_summary(source.clip.name, model, time.perf_counter() - start_time)

    def _open_source(
        self, location: Location, output: Location, container: str | None, on_packet: PacketCallback | None
    ) -> VideoSource:
        spec = SourceSpec(
            location,
            self._options,
            applies_rotation=container in (None, Y4M, MPEG_TS, IMAGE_SEQUENCE),
            keeps_highlights=container == IMAGE_SEQUENCE and str(output).lower().endswith(".exr"),
        )
        if isinstance(location, Path) and not is_stream(location):
            self._watcher = InputWatcher(location)
            self._scan = scan_packets(location, self._options)
            spec = replace(spec, entry=self._scan.entry).detect_cadence()
            return VideoSource(spec, on_packet=on_packet, logs_decisions=True)
        # FFmpeg retries a read that a signal interrupts, so Ctrl-C works only while another thread waits for data.
        sources = (VideoSource(spec, on_packet=on_packet, logs_decisions=True) for _ in range(1))
        with closing(prefetch_items(sources, 1)) as opened:
            return next(opened)

    def _select_pipe_format(self, source: VideoSource) -> str:
        """Return Y4M, unless it would contradict the options or lose the other streams of a live input."""
        options = self._options
        is_compressed = options.codec or options.crf is not None or options.encoder_options
        is_live = is_stream(source.spec.location) and source.demuxer.container.format.name != Y4M
        return MPEG_TS if is_compressed or is_live else Y4M

    def _advance(self, frame_count: int = 1) -> None:
        self._done_count += frame_count
        total = self._total_count
        self._progress(self._done_count, None if total is None else max(total, self._done_count))

    def _log_summary(self, name: str, model: VideoModel, seconds: float) -> None:
        info, count = model.upscaler.info, self._done_count
        execution = (
            f"Ray workers, precision {model.precision}" if model.dispatcher else f"{info.backend}, {info.precision}"
        )
        resumed = f" ({self._resumed_count} resumed)" if self._resumed_count else ""
        rate = (count - self._resumed_count) / seconds
        log.info("%s: %s on %s, %d frames%s, %.1f frames/s", name, info.model, execution, count, resumed, rate)

    def _write_in_one_pass(
        self,
        source: VideoSource,
        relay: PacketRelay,
        upscaler: Upscaler,
        output: Location,
        config: EncoderConfig,
        on_complete: CompletionCallback,
    ) -> None:
        if config.container == Y4M:
            self._validate_y4m(source, output)
        if not isinstance(output, Path) or is_stream(output) or config.container == IMAGE_SEQUENCE:
            StreamWriter(source, relay, output, config).write(upscaler, self._advance)
            if self._watcher:
                self._watcher.validate_unchanged()
            return
        with lock_work_directory(output) as directory, stage_atomic_write(output, directory) as partial:
            writer = StreamWriter(source, relay, partial, config)
            try:
                writer.write(upscaler, self._advance)
            except BaseException as error:
                if writer.is_playable and not self._watcher:  # A live input cannot be read again.
                    is_stopped = isinstance(error, KeyboardInterrupt)
                    path = partial.replace(output if is_stopped else output.with_stem(f"{output.stem}.incomplete"))
                    log.warning("%s: the first %d frames are in %s", source.clip.name, writer.frame_count, path)
                raise
            if self._watcher:
                self._watcher.validate_unchanged()
            on_complete(partial)

    def _validate_y4m(self, source: VideoSource, output: Location) -> None:
        is_progressive = source.clip.frame_rate == source.demuxer.frame_rate
        has_other_streams = any(stream.type in ("audio", "subtitle") for stream in source.demuxer.streams)
        losses = {
            "variable frame rate": self._scan and not self._scan.is_constant_frame_rate and is_progressive,
            "audio or subtitles": has_other_streams
            and not is_stream(output),  # A pipe's reader takes them from the file.
        }
        if names := [name for name, is_lost in losses.items() if is_lost]:
            raise InputError(f"Y4M cannot hold the {names[0]} of {source.clip.name}. Write an .mp4 or .mkv.")

    def _write_in_segments(
        self,
        source: VideoSource,
        model: VideoModel,
        output: Path,
        config: EncoderConfig,
        on_complete: CompletionCallback,
    ) -> None:
        with ExitStack() as stack:
            directory = stack.enter_context(lock_work_directory(output))
            _run_preflight(source, config, directory)
            store = self._open_store(source, model, config, directory)
            validate_input = self._create_input_validator(store)
            try:
                times = self._write_missing_segments(source, model, store, validate_input)
                segments = [store.get_path(index) for index in store.list_indices(len(times))]
                if config.container == IMAGE_SEQUENCE:
                    validate_input()
                    writer = SequenceWriter(output, source)
                    writer.write_packets(read_segment_packets(segments, config))
                    writer.log_other_files()
                    return
                partial = stack.enter_context(stage_atomic_write(output, directory))
                mux_segments(partial, segments, times, source, config)
            finally:
                validate_input()  # A changed input is also the likely cause of any other error.
            on_complete(partial)

    def _open_store(
        self, source: VideoSource, model: VideoModel, config: EncoderConfig, directory: Path
    ) -> SegmentStore:
        assert self._scan
        spec, options, length = source.spec, self._options, get_segment_length(self._total_count or 0)
        model_key = model.upscaler.fingerprint, model.precision
        side_data = source.demuxer.video.cctx.coded_side_data
        filter_key = (
            options.start, options.duration, options.deinterlace, options.filters, spec.cadence,
            side_data.get("frame_cropping"), side_data.get("display_matrix"),
        )  # fmt: skip
        key = _SEGMENT_VERSION, self._scan.digest, filter_key, model_key, config, length, av.library_versions
        store = SegmentStore(directory / hash_bytes(repr(key).encode())[:24], length, config, options.reuse)
        store.directory.mkdir(exist_ok=True)
        adopt_version_1_segments(store, spec, model_key)
        return store

    def _create_input_validator(self, store: SegmentStore) -> Callable[[], None]:
        """Return a function that raises if the input has changed, and deletes the segments that may show the change."""
        watcher, valid = self._watcher, store.list_finished()
        assert watcher

        def validate_input() -> None:
            finished = store.list_finished()
            try:
                watcher.validate_unchanged()
            except InputError:
                for index in finished - valid:
                    store.get_path(index).unlink()
                raise
            valid.update(finished)

        return validate_input

    def _write_missing_segments(
        self, source: VideoSource, model: VideoModel, store: SegmentStore, validate_input: Callable[[], None]
    ) -> FrameTimes:
        """Every frame is decoded and filtered here, whoever upscales it, which gives the timestamps of the output."""
        clip, finished = source.clip, store.list_finished()
        times = FrameTimes(round(1 / (clip.frame_rate * clip.time_base)))
        frames = enumerate(times.record_frames(clip.frames))
        # Checking an image sequence reads the status of every file, so it is done only at the end.
        on_segment = (lambda: None) if is_image_sequence(source.spec.location) else validate_input
        if model.dispatcher:
            self._total_count = sum(1 for _ in frames)
        self._resumed_count = min(len(finished) * store.length, self._total_count or 0)
        if finished:
            log.info("%s: %d of %d frames are already done", clip.name, self._resumed_count, self._total_count)
        self._advance(self._resumed_count)
        if model.dispatcher:
            assert isinstance(source.spec.location, Path)
            spec = replace(source.spec, location=source.spec.location.absolute())
            for index in model.dispatcher(spec, store, sorted(set(store.list_indices(len(times))) - finished)):
                on_segment()
                self._advance(min(store.length, len(times) - index * store.length))
        else:
            missing = (item for item in frames if item[0] // store.length not in finished)
            store.write_segments(missing, model.upscaler, self._advance, on_segment)
        self._done_count = len(times)
        return times


def _validate_output(location: Location, output: Location) -> None:
    if not isinstance(output, Path) or is_stream(output):
        return
    if output.is_dir():
        raise OptionError(f"output {output} is a directory, expected the name of a file.")
    if isinstance(location, Path) and not is_stream(location):
        input_path, output_path = location, output
        if is_image_sequence(location) and is_image_sequence(output):
            number = ImageSequence(location).find_range()[-1]
            input_path, output_path = (ImageSequence(pattern).get_path(number) for pattern in (location, output))
        if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
            raise OptionError(f"output {output} would replace the input {location}. Choose another name.")


def _is_transparent(source: VideoSource, container: str) -> bool:
    """A live input counts as transparent if it has an alpha channel, unless that alone would get it rejected."""
    first = source.clip.first
    if not has_alpha(first.format) or is_transparent(first):
        return has_alpha(first.format)
    if is_stream(source.spec.location):
        return container not in ("mp4", MPEG_TS, Y4M) and not source.spec.options.codec
    return not source.spec.options.pixel_format and source.spec.find_transparency()


def _run_preflight(source: VideoSource, config: EncoderConfig, directory: Path) -> None:
    """Write one frame with all the other streams, so that whatever would fail at the end fails now."""
    with tempfile.TemporaryDirectory(dir=directory) as name:
        times, segment = FrameTimes(1), Path(name, "frame")
        write_video(segment, times.record_frames([VideoFrameAdapter(source.clip.first).copy().frame]), config)
        if config.container != IMAGE_SEQUENCE:
            mux_segments(Path(name, "output"), [segment], times, source, config, logs_notes=True)
