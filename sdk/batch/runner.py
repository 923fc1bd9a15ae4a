"""Running file tasks. A file that fails is reported, and the batch continues."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import Progress

from engines.utils.files import stage_atomic_write
from sdk.batch.images import ImageOptions, upscale_image_file
from sdk.batch.journal import BatchJournal, TaskKey
from sdk.batch.model_selection import LOSSY_IMAGE_FAMILY, select_image_model
from sdk.batch.output_paths import BatchPlan, FileTask
from sdk.batch.ray_executor import RayExecutor
from sdk.batch.worker import WorkerConfig, process_image
from sdk.config import UpscalerConfig
from sdk.errors import SRError, format_file_error
from sdk.image_io.formats import get_image_format
from sdk.upscaler import Upscaler, create_no_references_error
from sdk.utils.concurrency import run_ordered
from sdk.video.options import VideoOptions

log = logging.getLogger(__name__)

_IMAGES_PER_WORKER = 3
"""One image each can be decoded, upscaled and encoded at the same time."""

type CompletionCallback = Callable[[Path], None]
"""Receives a complete output before it is renamed into place."""


class Outcome(StrEnum):
    """What happened to a file. The values appear in the summary."""

    UPSCALED = "upscaled"
    UP_TO_DATE = "already done"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class BatchRunner:
    """Upscales files locally or on Ray, and counts their outcomes."""

    progress: Progress
    journal: BatchJournal | None
    executor: RayExecutor | None
    outcome_counts: Counter[Outcome] = field(default_factory=Counter)

    def process_images(
        self, tasks: Sequence[FileTask], config: WorkerConfig, options: ImageOptions, *, select_model: bool
    ) -> None:
        """Upscale images. With `select_model`, each file's content and size choose its model instead of `config`."""
        groups = self._group_by_model(tasks, config, options) if select_model else {config: tasks}
        with self._show_progress("upscaling", sum(map(len, groups.values()))) as advance:
            for group_config, group in groups.items():
                for outcome in self._upscale_images(group, group_config, options):
                    self.outcome_counts[outcome] += 1
                    advance()

    def process_videos(
        self, plan: BatchPlan, config: UpscalerConfig, options: VideoOptions, *, select_model: bool
    ) -> None:
        """Upscale the videos of `plan`. With `select_model`, each file's output size chooses its model."""
        from sdk.batch.videos import VideoProcessor

        executor = self.executor
        with VideoProcessor(config, options, self.progress, executor, select_model=select_model) as processor:

            def write_video(task: FileTask, on_complete: CompletionCallback) -> None:
                processor.write(task.source, task.output_path, on_complete)

            if plan.stream_task:
                processor.write(plan.stream_task.source, plan.stream_task.output, lambda staged_path: None)
                self.outcome_counts[Outcome.UPSCALED] += 1
            calls = (
                partial(self._run_task, task, partial(processor.get_journal_key, task.source), write_video)
                for task in plan.tasks
                if task.is_video
            )
            self.outcome_counts.update(
                run_ordered(calls, executor.worker_count) if executor else (call() for call in calls)
            )

    def _group_by_model(
        self, tasks: Sequence[FileTask], config: WorkerConfig, options: ImageOptions
    ) -> dict[WorkerConfig, Sequence[FileTask]]:
        groups = defaultdict[str, list[FileTask]](list)
        with self._show_progress("reading headers", len(tasks)) as advance:
            for task in tasks:
                try:
                    groups[select_image_model(task.source, config, options)].append(task)
                except (SRError, OSError) as error:
                    self.outcome_counts[_report_failure(task, error)] += 1
                advance()
        for model, group in groups.items():
            if model.startswith(LOSSY_IMAGE_FAMILY):
                subject = f"{len(group)} images" if len(group) > 1 else group[0].source
                log.info("Using %s for %s with lossy compression. Pass -m to choose another model.", model, subject)
        return {replace(config, upscaler=replace(config.upscaler, model=name)): group for name, group in groups.items()}

    def _upscale_images(
        self, tasks: Sequence[FileTask], config: WorkerConfig, options: ImageOptions
    ) -> Iterator[Outcome]:
        executor = self.executor
        with self._create_upscaler(config) as upscaler:
            if config.references and not upscaler.info.accepts_references:
                raise create_no_references_error(upscaler.info)
            upscale = upscaler.run if executor else config.bind_references(upscaler)

            def write_image(task: FileTask, on_complete: CompletionCallback) -> None:
                image_format = get_image_format(task.output_path)
                if executor:
                    output = executor.run(process_image, config, task.source.absolute(), image_format, options)
                else:
                    output = upscale_image_file(upscale, upscaler.scale, task.source, image_format, options)
                with stage_atomic_write(task.output_path) as staged_path:
                    staged_path.write_bytes(output.data)
                    on_complete(staged_path)
                for warning in output.warnings:
                    log.warning("warning: %s: %s", task.source, warning)

            # Journals store the hash of this tuple's repr, so newer options are appended only when they are set.
            settings = (
                *(upscaler.fingerprint, config.upscaler.precision, options.quality, config.get_references_key()),
                *((name, value) for name, value in asdict(options).items() if value and name != "quality"),
            )
            calls = (partial(self._run_task, task, lambda: settings, write_image) for task in tasks)
            yield from run_ordered(calls, _IMAGES_PER_WORKER * (executor.worker_count if executor else 1))

    def _create_upscaler(self, config: WorkerConfig) -> Upscaler:
        """With Ray, the driver needs only the model's properties, and may lack the workers' hardware."""
        overrides: dict[str, Any] = {"backend": "auto", "device": "cpu", "precision": "auto"} if self.executor else {}
        upscaler = Upscaler.from_config(replace(config.upscaler, **overrides))
        log.debug("Loaded %r", upscaler)
        return upscaler

    def _run_task(
        self,
        task: FileTask,
        get_settings: Callable[[], object],
        write_output: Callable[[FileTask, CompletionCallback], None],
    ) -> Outcome:
        start_time = time.perf_counter()
        try:
            if self.journal is None:
                write_output(task, lambda staged_path: None)
            elif self.journal.is_up_to_date(task, key := TaskKey.compute(task, get_settings())):
                log.debug("%s: %s is up to date", task.source, task.output_path)
                return Outcome.UP_TO_DATE
            else:
                write_output(task, partial(self.journal.append_entry, task, key))
        except (SRError, OSError, MemoryError) as error:
            return _report_failure(task, error)
        log.debug("%s: wrote %s in %.2f s", task.source, task.output_path, time.perf_counter() - start_time)
        return Outcome.UPSCALED

    @contextmanager
    def _show_progress(self, description: str, total: int) -> Iterator[Callable[[], None]]:
        bar = self.progress.add_task(description, total=total)
        try:
            yield partial(self.progress.advance, bar)
        finally:
            self.progress.remove_task(bar)


def _report_failure(task: FileTask, error: Exception) -> Outcome:
    log.debug("%s failed", task.source, exc_info=error)
    log.error("error: %s", format_file_error(task.source, error if str(error) else MemoryError("out of memory")))
    return Outcome.FAILED
