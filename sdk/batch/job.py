"""One run of `sr-upscale`."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from rich.progress import Progress

from engines.utils.files import remove_stale_partial_files
from sdk.batch.directory_lock import lock_output_directory
from sdk.batch.images import ImageOptions
from sdk.batch.journal import BatchJournal
from sdk.batch.output_paths import BatchPlan, plan_batch
from sdk.batch.ray_executor import connect_to_ray
from sdk.batch.runner import BatchRunner, Outcome
from sdk.batch.worker import WorkerConfig
from sdk.config import UpscalerConfig
from sdk.errors import InputError, OptionError
from sdk.models.catalog import DEFAULT_VIDEO_MODEL
from sdk.video.containers import STDIO_PATH, Url, is_stream
from sdk.video.options import VideoOptions

log = logging.getLogger(__name__)

_VIDEO_FLAG_NAMES = {"encoder_options": "encoder-option", "filters": "vf"}


@dataclass(frozen=True)
class RayOptions:
    """Where to run Ray tasks."""

    address: str | None = None
    """`None` starts Ray on this machine."""
    cores_per_worker: int | None = None


@dataclass(frozen=True)
class BatchOptions:
    """The options of `sr-upscale`."""

    upscaler: UpscalerConfig = field(default_factory=UpscalerConfig)
    select_model: bool = True
    """Whether each file gets the pretrained model that suits it, instead of `upscaler.model`."""
    references: Path | None = None
    image: ImageOptions = field(default_factory=ImageOptions)
    """Its size and `strip_metadata` apply to videos too."""
    video: VideoOptions = field(default_factory=VideoOptions)
    output_format: str | None = None
    overwrite: bool = False
    ray: RayOptions | None = None


@dataclass(frozen=True)
class BatchResult:
    """The plan of a finished job, and how many files had each outcome."""

    plan: BatchPlan
    outcome_counts: Counter[Outcome]


def run_batch(input_names: Sequence[str], output_name: str, options: BatchOptions, progress: Progress) -> BatchResult:
    """Upscale files and directories, as `plan_batch` maps them to outputs. Skipped and failed files are logged.

    Raises:
        SRError: The options or the model are unusable, or there is no file to upscale.
    """
    plan = plan_batch(input_names, output_name, options.output_format)
    for entry in plan.skipped:
        log.warning("skipped: %s (%s)", entry.path, entry.reason)
    if not (plan.tasks or plan.stream_task):
        raise InputError(f"There are no images or videos in {', '.join(input_names)}. Check the path.")
    images = [task for task in plan.tasks if not task.is_video]
    has_videos = bool(plan.stream_task) or len(images) < len(plan.tasks)
    _validate_options(options, plan, has_images=bool(images), has_videos=has_videos)
    video_options = _merge_video_options(options, plan) if has_videos else None

    upscaler, directory = options.upscaler, plan.output_directory
    if options.ray and Path(upscaler.model).is_file():  # Workers have another working directory.
        upscaler = replace(upscaler, model=str(Path(upscaler.model).absolute()))
    config = WorkerConfig(upscaler, options.references and options.references.absolute())
    journal = BatchJournal(directory, overwrite=options.overwrite) if directory else None
    for parent in {task.output_path.parent for task in plan.tasks}:
        remove_stale_partial_files(parent)

    with ExitStack() as stack:
        executor = None
        if ray := options.ray:
            connection = connect_to_ray(ray.address, ray.cores_per_worker, gpus=not upscaler.is_cpu_only)
            executor = stack.enter_context(connection)
        runner = BatchRunner(progress, journal, executor)
        if images:
            # Each video has its own lock, so that a long encode does not block the directory.
            with lock_output_directory(directory) if directory else nullcontext():
                runner.process_images(images, config, options.image, select_model=options.select_model)
        if video_options:
            upscaler = replace(upscaler, model=DEFAULT_VIDEO_MODEL) if options.select_model else upscaler
            runner.process_videos(plan, upscaler, video_options, select_model=options.select_model)
    return BatchResult(plan, runner.outcome_counts + Counter({Outcome.SKIPPED: len(plan.skipped)}))


def _merge_video_options(options: BatchOptions, plan: BatchPlan) -> VideoOptions:
    image, has_suffix = options.image, not (isinstance(plan.output, Url) or plan.output == STDIO_PATH)
    return replace(
        options.video,
        scale=image.scale,
        height=image.height,
        width=image.width,
        strip_metadata=image.strip_metadata,
        container=None if has_suffix else options.output_format and options.output_format.lower().lstrip("."),
    )


def _validate_options(options: BatchOptions, plan: BatchPlan, *, has_images: bool, has_videos: bool) -> None:
    """Reject options that no input would use."""
    defaults = VideoOptions(reuse=options.video.reuse)
    for name in () if has_videos else (option.name for option in fields(VideoOptions)):
        if getattr(options.video, name) != getattr(defaults, name):
            flag = _VIDEO_FLAG_NAMES.get(name, name.replace("_", "-"))
            raise OptionError(f"--{flag} applies to video, but the inputs are images. Omit it.")
    if options.image.quality and not has_images:
        raise OptionError("--quality applies to images, but the inputs are videos. Use --crf.")
    if options.references and has_videos:
        raise OptionError("--references applies to images. Upscale the videos in a separate command.")
    if options.ray and plan.stream_task and (is_stream(plan.stream_task.source) or is_stream(plan.output)):
        raise OptionError("--ray requires files, but the input or output is a stream. Omit --ray.")
