"""`sr-eval`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from engines.utils.files import write_atomically
from sdk.commands import flags
from sdk.commands.console import print_table, run_command
from sdk.config import UpscalerConfig
from sdk.evaluation import report
from sdk.evaluation.dataset import InputOptions
from sdk.evaluation.images import EvaluationResult
from sdk.evaluation.suite import DEFAULT_FRAME_COUNT, SuiteOptions, run_suite
from sdk.imaging.degradation_profiles import list_profiles, load_profile
from sdk.models.catalog import DEFAULT_MODEL
from sdk.utils.progress import create_progress_bar

_MAX_FRAME_COUNT = 10_000
_MODEL_HELP = f"A pretrained model or a model file. Repeat it to compare several.  [default: {DEFAULT_MODEL}]"
_DEGRADE_HELP = f"Degrade each input at random, by a TOML file or one of: {', '.join(list_profiles())}."
_LOW_RESOLUTION_HELP = "Read the inputs from this directory, matched by name, instead of downsampling."
_LPIPS_HELP = "Report LPIPS, which is slow and downloads VGG-16 once.  [default: if installed]"


def run_evaluate(
    source: Annotated[Path, Argument(metavar="DIR", help="A directory of ground-truth images, or a video file.")],
    models: Annotated[list[str] | None, Option("--model", "-m", help=_MODEL_HELP)] = None,
    json_path: Annotated[Path | None, Option("--json", help="Write all scores to this file.")] = None,
    html_path: Annotated[Path | None, Option("--html", help="Write a side-by-side report to this file.")] = None,
    low_resolution: Annotated[Path | None, Option(metavar="DIR", help=_LOW_RESOLUTION_HELP)] = None,
    profile: Annotated[str | None, Option("--degrade", metavar="PROFILE", help=_DEGRADE_HELP)] = None,
    seed: Annotated[int, Option(min=0, help="The seed of --degrade.")] = 0,
    jpeg_quality: Annotated[
        int | None, Option("--jpeg", min=1, max=100, help="Compress each input as JPEG at this quality.")
    ] = None,
    lpips: Annotated[bool | None, Option(help=_LPIPS_HELP)] = None,
    crf: Annotated[int | None, Option(min=0, max=51, help="Encode a video's input as H.264 at this CRF.")] = None,
    frame_count: Annotated[
        int, Option("--frames", min=2, max=_MAX_FRAME_COUNT, help="The number of video frames to score.")
    ] = DEFAULT_FRAME_COUNT,
    swap_channels: Annotated[bool, Option("--swap-colours", help="Pass BGR to the models as if it were RGB.")] = False,
    references: flags.References = None,
    matching: flags.Matching = "flow",
    backend: flags.Backend = "auto",
    device: flags.Device = None,
    precision: flags.Precision = "auto",
    tile: flags.Tile = None,
    detail: flags.Detail = 1.0,
) -> None:
    """Score models and bicubic against ground truth: PSNR, SSIM, LPIPS, edge sharpness and excess detail.

    A directory with an image named `target` is a scene: that image is scored, and DHN uses the others as references.
    """
    configs = [
        UpscalerConfig(model, backend, device, precision, tile, detail=detail, matching=matching)
        for model in models or [DEFAULT_MODEL]
    ]
    inputs = InputOptions(low_resolution, None if profile is None else load_profile(profile), seed, jpeg_quality)
    sections: list[str] = []

    def add_section(name: str, result: EvaluationResult) -> None:
        sections.append(report.render_section(name, result))

    with create_progress_bar() as progress:
        result = run_suite(
            source,
            configs,
            SuiteOptions(inputs, lpips, crf, frame_count, swap_channels, references),
            track_progress=partial(progress.track, description="scoring"),
            on_result=add_section if html_path else None,
        )
    print_table(report.format_table_rows(result.mean_scores), report.format_title(result))
    if json_path:
        write_atomically(json_path, report.render_json(result).encode())
    if html_path:
        write_atomically(html_path, report.render_page(result, sections).encode(errors="backslashreplace"))


def main() -> None:
    """The entry point of `sr-eval`."""
    run_command(run_evaluate)


if __name__ == "__main__":
    main()
