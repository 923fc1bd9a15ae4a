"""One run of `sr-eval`: several models and their baselines, on a directory of images or on a video."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from sdk.config import UpscalerConfig
from sdk.errors import OptionError
from sdk.evaluation.dataset import Dataset, InputOptions, Sample, format_name
from sdk.evaluation.images import (
    BatchMetric,
    EvaluationResult,
    Scores,
    UpscaleFunction,
    average_metrics,
    create_lpips_metrics,
    evaluate_image,
)
from sdk.imaging.resize import resize_bicubic
from sdk.reference.sources import open_references
from sdk.upscaler import Info, Upscaler
from sdk.video.containers import STDIO_PATH, is_video

log = logging.getLogger(__name__)

BASELINE_LABEL = "bicubic"
GROUND_TRUTH_LABEL = "ground truth"
DEFAULT_FRAME_COUNT = 100


@dataclass(frozen=True)
class SuiteOptions:
    """The options of `sr-eval` that do not configure an `Upscaler`."""

    inputs: InputOptions = field(default_factory=InputOptions)
    lpips: bool | None = None
    """`None` reports LPIPS for images if it is installed."""
    crf: int | None = None
    frame_count: int = DEFAULT_FRAME_COUNT
    swap_channels: bool = False
    references: Path | None = None


@dataclass(frozen=True)
class SuiteResult:
    """The scores of one run."""

    models: dict[str, Info]
    """By the label of the model's row, in the order of the configurations."""
    sample_scores: dict[str, dict[str, Scores]]
    """By the name of the sample, then by the label of the method. A video is one sample."""
    is_video: bool

    @property
    def mean_scores(self) -> dict[str, Scores]:
        """By the label of the method."""
        return average_metrics(self.sample_scores.values())


@dataclass(frozen=True)
class _Candidate:
    """A model under evaluation."""

    name: str
    upscaler: Upscaler
    uses_references: bool
    deterministic: Upscaler | None
    """The same model at `detail=0`, if it has a texture stage."""

    @property
    def label(self) -> str:
        detail = self.upscaler.config.detail
        return self.name if detail == 1 else f"{self.name} detail={detail:g}"

    def create_methods(self, references: Any) -> dict[str, UpscaleFunction]:
        """Return the model, after its ablation if it has one: without references, or without texture."""
        run = self.upscaler.run
        if self.uses_references:
            return {f"{self.name}, no references": run, self.label: partial(run, references=references)}
        if self.deterministic:
            return {f"{self.name} detail=0": self.deterministic.run, self.label: run}
        return {self.label: run}


def run_suite(
    source: Path,
    configs: Sequence[UpscalerConfig],
    options: SuiteOptions,
    *,
    track_progress: Callable[[Sequence[Sample]], Iterable[Sample]] = iter,
    on_result: Callable[[str, EvaluationResult], object] | None = None,
) -> SuiteResult:
    """Score bicubic and each of `configs` on the same inputs.

    Args:
        source: A directory of ground-truth images, or a video file.
        configs: The models. They have one scale; a repeated configuration is scored once.
        options: How the inputs are made, and what is measured.
        track_progress: Wraps the iteration over the samples.
        on_result: Receives the name and the result of each sample, whose images are not retained.

    Raises:
        OptionError: The scales differ, or an option does not apply to `source`.
        InputError: An image cannot be scored or paired, or `source` has downscaled copies of its images.
    """
    source_is_video = is_video(source) and not source.is_dir()
    _validate_options(source, source_is_video, options)
    with ExitStack() as stack:
        upscalers = [stack.enter_context(Upscaler.from_config(config)) for config in dict.fromkeys(configs)]
        names, scale = _assign_names(upscalers), upscalers[0].scale
        if any(upscaler.scale != scale for upscaler in upscalers):
            scales = ", ".join(f"{name} is ×{upscaler.scale}" for name, upscaler in zip(names, upscalers, strict=True))
            raise OptionError(f"Models are compared at one scale, but {scales}. Run sr-eval once for each scale.")
        samples, evaluate_sample = (_open_video if source_is_video else _open_images)(source, scale, options)
        candidates = [
            _create_candidate(name, upscaler, uses_references, stack)
            for name, upscaler, uses_references in zip(
                names, upscalers, _select_reference_users(upscalers, samples, options), strict=True
            )
        ]
        shared_references = open_references(options.references) if options.references else None

        sample_scores = {}
        for sample in track_progress(samples):
            references = shared_references if options.references else sample.reference_paths
            methods: dict[str, UpscaleFunction] = {BASELINE_LABEL: partial(resize_bicubic, factor=scale)}
            for candidate in candidates:
                methods |= candidate.create_methods(references)
            if options.swap_channels:
                methods = {label: _wrap_with_channel_swap(method) for label, method in methods.items()}
            result = evaluate_sample(sample, methods)
            sample_scores[sample.name] = result.scores
            if on_result:
                on_result(sample.name, result)
        models = {candidate.label: candidate.upscaler.info for candidate in candidates}
    return SuiteResult(models, sample_scores, source_is_video)


_SampleEvaluator = Callable[[Sample, dict[str, UpscaleFunction]], EvaluationResult]


def _open_images(directory: Path, scale: int, options: SuiteOptions) -> tuple[list[Sample], _SampleEvaluator]:
    dataset = Dataset(directory, scale, options.inputs)
    batch_metrics: dict[str, BatchMetric] = {}
    if options.lpips or (options.lpips is None and find_spec("lpips")):
        batch_metrics = create_lpips_metrics()
    elif options.lpips is None:
        log.info("LPIPS is omitted: it requires the [train] extra.")
    return dataset.samples, partial(evaluate_image, dataset, batch_metrics=batch_metrics)


def _open_video(path: Path, scale: int, options: SuiteOptions) -> tuple[list[Sample], _SampleEvaluator]:
    from sdk.evaluation.video import evaluate_video

    def evaluate_sample(sample: Sample, methods: dict[str, UpscaleFunction]) -> EvaluationResult:
        return evaluate_video(sample.path, methods, scale, options.frame_count, options.crf)

    return [Sample(format_name(path, path.parent), path)], evaluate_sample


def _validate_options(source: Path, source_is_video: bool, options: SuiteOptions) -> None:
    image_flags = {
        "--jpeg": options.inputs.jpeg_quality,
        "--degrade": options.inputs.profile,
        "--low-resolution": options.inputs.low_resolution_directory,
        "--lpips": options.lpips,
    }
    for flag, value in image_flags.items():
        if source_is_video and value:
            raise OptionError(f"{flag} applies to images, but {source} is a video. To compress its input, use --crf.")
    if options.crf is not None and not source_is_video:
        raise OptionError(f"--crf applies to a video file, which {source} is not. To compress images, use --jpeg.")
    if source == STDIO_PATH:
        raise OptionError("Standard input cannot be scored, because a video is decoded twice. Pass a file.")


def _assign_names(upscalers: Sequence[Upscaler]) -> list[str]:
    """Return each model's name, or the path that it was given by if the name is ambiguous."""
    counts = Counter([BASELINE_LABEL, GROUND_TRUTH_LABEL, *(upscaler.info.model for upscaler in upscalers)])
    return [
        upscaler.info.model if counts[upscaler.info.model] == 1 else str(upscaler.config.model)
        for upscaler in upscalers
    ]


def _select_reference_users(
    upscalers: Sequence[Upscaler], samples: Sequence[Sample], options: SuiteOptions
) -> list[bool]:
    accepts_references = [upscaler.info.accepts_references for upscaler in upscalers]
    if options.references:
        # If no model accepts them, `Upscaler.run` raises the error that names one that does.
        return accepts_references if any(accepts_references) else [True] * len(upscalers)
    has_scenes = any(sample.reference_paths is not None for sample in samples)
    return [accepts and has_scenes for accepts in accepts_references]


def _create_candidate(name: str, upscaler: Upscaler, uses_references: bool, stack: ExitStack) -> _Candidate:
    deterministic = None
    if upscaler.info.has_texture_stage:
        deterministic = stack.enter_context(Upscaler.from_config(replace(upscaler.config, detail=0)))
    return _Candidate(name, upscaler, uses_references, deterministic)


def _wrap_with_channel_swap(method: UpscaleFunction) -> UpscaleFunction:
    """Return `method` as it behaves for a caller that passes BGR as RGB."""
    return lambda image: np.ascontiguousarray(method(image[..., ::-1])[..., ::-1])
