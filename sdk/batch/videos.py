"""Upscaling the videos of a batch, locally or segment by segment on Ray."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from rich.progress import Progress

from sdk.batch.ray_executor import RayExecutor
from sdk.batch.worker import get_cached_upscaler
from sdk.config import UpscalerConfig
from sdk.errors import NotFoundError
from sdk.upscaler import Upscaler
from sdk.video.av_io import describe_input
from sdk.video.containers import Location
from sdk.video.job import CompletionCallback, VideoJob, VideoModel
from sdk.video.options import VideoOptions
from sdk.video.segments import IndexedFrame, SegmentStore
from sdk.video.sizes import get_required_scale, select_video_model
from sdk.video.source import SourceSpec, VideoSource

_VERSION_1_OPTIONS = ("codec", "crf", "pixel_format", "height", "width", "encoder_options")
"""Journals store a hash of these, in this order. Newer options join the key only when they are set."""


class VideoProcessor:
    """Writes videos with the same options, and keeps their models loaded. Its methods are thread-safe.

    With `select_model`, each video gets the default model for its requested size instead of `config.model`.
    """

    def __init__(
        self,
        config: UpscalerConfig,
        options: VideoOptions,
        progress: Progress,
        executor: RayExecutor | None,
        *,
        select_model: bool,
    ) -> None:
        self._config, self._options, self._progress, self._executor = config, options, progress, executor
        self._selects_model = select_model and bool(options.scale or options.height or options.width)
        self._models: dict[UpscalerConfig, VideoModel] = {}
        self._lock, self._stack = threading.Lock(), ExitStack()

    def __enter__(self) -> Self:
        if not self._selects_model:
            self._load_model(None)  # An unusable model fails the batch once, not each file.
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def get_journal_key(self, source: Path) -> object:
        """Return a value whose `repr` changes with the model and with each option that affects the output."""
        required_scale = None
        if self._selects_model:
            with VideoSource(SourceSpec(source, replace(self._options, deinterlace="off"))) as video:
                required_scale = get_required_scale(video)
        options = {name: getattr(self._options, name) for name in _VERSION_1_OPTIONS}
        for field in fields(VideoOptions):
            value = getattr(self._options, field.name)
            if field.name not in (*options, "reuse") and value != field.default:
                options[field.name] = value
        return self._load_model(required_scale).upscaler.fingerprint, self._config.precision, options

    def write(self, source: Location, output: Location, on_complete: CompletionCallback) -> None:
        """Upscale one video, with a progress bar."""
        bar = self._progress.add_task(source.name if isinstance(source, Path) else describe_input(source), total=None)

        def update_bar(frame_count: int, total: int | None) -> None:
            self._progress.update(bar, completed=frame_count, total=total)

        try:
            VideoJob(self._options, self._load_model, update_bar).run(source, output, on_complete)
        finally:
            self._progress.remove_task(bar)

    def _load_model(self, required_scale: Fraction | None) -> VideoModel:
        config, executor = self._config, self._executor
        if self._selects_model:
            config = replace(config, model=select_video_model(required_scale))
        with self._lock:
            if config not in self._models:
                # With Ray, this process needs only the model's properties, and may lack the workers' hardware.
                local_config = replace(config, backend="auto", device="cpu", precision="auto") if executor else config
                upscaler = self._stack.enter_context(Upscaler.from_config(local_config))
                dispatcher = partial(_dispatch_segments, executor, config) if executor else None
                self._models[config] = VideoModel(upscaler, dispatcher, config.precision)
            return self._models[config]


def _dispatch_segments(
    executor: RayExecutor, config: UpscalerConfig, spec: SourceSpec, store: SegmentStore, indices: Sequence[int]
) -> Iterator[int]:
    """Segments are submitted in order, so that each worker's decoder only moves forward."""
    return executor.map_unordered(partial(process_segment, config, spec, store), indices)


@dataclass
class _OpenVideo:
    directory: Path
    source: VideoSource
    frames: Iterator[IndexedFrame]
    next_index: int = 0


_open_videos: list[_OpenVideo] = []
"""In a worker, the video of its latest segment."""


def process_segment(config: UpscalerConfig, spec: SourceSpec, store: SegmentStore, index: int) -> int:
    """Write one segment in a worker, and return its index.

    The worker decodes and filters onward from its previous segment. After a seek, filters would have another state.
    """
    if not store.directory.is_dir():
        raise NotFoundError(f"A Ray worker cannot access {store.directory}. Mount it at that path on every machine.")
    start = index * store.length
    video = _open_videos.pop() if _open_videos else None
    if video is None or video.directory != store.directory or video.next_index > start:
        if video:
            video.source.close()
        source = VideoSource(spec)
        video = _OpenVideo(store.directory, source, enumerate(source.clip.frames))
    skipped_count = start - video.next_index
    store.write_segments(islice(video.frames, skipped_count, skipped_count + store.length), get_cached_upscaler(config))
    video.next_index = start + store.length
    _open_videos.append(video)
    return index
