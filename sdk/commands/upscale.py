"""`sr-upscale`."""

import logging
from typing import Annotated

from typer import Argument, Exit, Option

from sdk.batch.images import ImageOptions
from sdk.batch.job import BatchOptions, BatchResult, RayOptions, run_batch
from sdk.batch.runner import Outcome
from sdk.commands import flags, video_flags
from sdk.commands.console import create_action_flag, print_table, run_command
from sdk.config import UpscalerConfig
from sdk.errors import OptionError
from sdk.models.catalog import DEFAULT_MODEL, list_models
from sdk.utils.progress import create_progress_bar
from sdk.video.containers import STDIO_PATH
from sdk.video.options import VideoOptions

log = logging.getLogger("sdk")

_INPUTS_HELP = "Images, videos or directories; or one URL, pattern such as frame_%05d.png, or - for standard input."
_OUTPUT_HELP = "Output directory. For a single input, also a file, a pattern, a URL, or - for standard output."
_MODEL_HELP = (
    f"{flags.MODEL_HELP}  [default: dtsn for images, fast for video, dhn with "
    "references; at x4, or at the smallest scale that covers the output size]"
)


def _print_models() -> None:
    rows = [[model.name, f"×{model.scale}", model.purpose] for model in list_models()]
    print_table([["model", "scale", "purpose"], *rows], "Select one with -m.")


def run_upscale(
    inputs: Annotated[list[str], Argument(metavar="IN...", help=_INPUTS_HELP)],
    output: Annotated[str, Option("--output", "-o", metavar="PATH", help=_OUTPUT_HELP)] = "upscaled",
    model: Annotated[str | None, Option("--model", "-m", help=_MODEL_HELP)] = None,
    scale: Annotated[
        str | None, Option(metavar="FACTOR", help="Such as 2, 1.5 or 4/3.  [default: the model's]")
    ] = None,
    height: Annotated[int | None, Option(min=1, help="Output height in pixels.")] = None,
    width: Annotated[int | None, Option(min=1, help="Output width in pixels.")] = None,
    references: flags.References = None,
    matching: flags.Matching = "flow",
    output_format: Annotated[str | None, Option("--format", help="png, jpg, mp4, ...  [default: the input's]")] = None,
    quality: Annotated[int | None, Option(min=1, max=100, help="For JPEG, WebP, AVIF and HEIC.  [default: 95]")] = None,
    strip_metadata: Annotated[bool, Option("--strip-metadata", help="Remove all metadata except color.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace unrelated files in the output directory.")] = False,
    codec: video_flags.Codec = None,
    crf: video_flags.Crf = None,
    encoder_option: video_flags.EncoderOption = None,
    pixel_format: video_flags.PixelFormat = None,
    start: video_flags.Start = None,
    duration: video_flags.Duration = None,
    deinterlace: video_flags.Deinterlace = "auto",
    filters: video_flags.Filters = None,
    frame_rate: video_flags.FrameRate = None,
    strict: video_flags.Strict = False,
    reuse: video_flags.Reuse = True,
    ray: Annotated[bool, Option("--ray", help="Start Ray on this machine and distribute the work.")] = False,
    ray_address: Annotated[str | None, Option(help="Distribute the work on the Ray cluster at this address.")] = None,
    ray_cores: Annotated[int | None, Option(min=1, help="CPU cores for each Ray worker.  [default: up to 4]")] = None,
    backend: flags.Backend = "auto",
    device: flags.Device = None,
    precision: flags.Precision = "auto",
    tile: flags.Tile = None,
    streams: flags.Streams = None,
    detail: flags.Detail = 1.0,
    _list_models: Annotated[
        bool, create_action_flag("--list-models", _print_models, "List the pretrained models and exit.")
    ] = False,
) -> None:
    """Upscale images and videos. Repeat the command to resume an interrupted job."""
    video = VideoOptions(
        codec=codec,
        crf=crf,
        encoder_options=dict(map(_parse_key_value, encoder_option or ())),
        pixel_format=pixel_format,
        start=start,
        duration=duration,
        deinterlace=deinterlace,
        filters=filters,
        frame_rate=frame_rate,
        strict=strict,
        reuse=reuse,
    )
    options = BatchOptions(
        upscaler=UpscalerConfig(
            model or DEFAULT_MODEL, backend, device, precision, tile, streams, detail, matching=matching
        ),
        select_model=not model,
        references=references,
        image=ImageOptions(quality, None if scale is None else _parse_scale(scale), height, width, strip_metadata),
        video=video,
        output_format=output_format,
        overwrite=overwrite,
        ray=RayOptions(ray_address, ray_cores) if ray or ray_address else None,
    )
    with create_progress_bar() as progress:
        result = run_batch(inputs, output, options, progress)
    _print_summary(result)
    if result.outcome_counts[Outcome.FAILED]:
        raise Exit(1)


def _print_summary(result: BatchResult) -> None:
    tasks, counts = result.plan.tasks, result.outcome_counts
    location = tasks[0].output_path if len(tasks) == 1 else result.plan.output
    is_single_failure = counts.total() == counts[Outcome.FAILED] == 1
    if location != STDIO_PATH and not is_single_failure:
        log.info(
            "%s: %s", ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome]), location
        )


def _parse_scale(text: str) -> float:
    numerator, separator, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator if separator else 1)
    except (ValueError, ZeroDivisionError):
        raise OptionError(f"--scale is {text!r}, expected a number such as 2, 1.5 or 4/3.") from None


def _parse_key_value(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not (key and separator):
        raise OptionError(f"--encoder-option is {text!r}, expected KEY=VALUE.")
    return key, value


def main() -> None:
    """Entry point of `sr-upscale`."""
    run_command(run_upscale)


if __name__ == "__main__":
    main()
