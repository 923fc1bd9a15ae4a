"""`sr-bench`."""

import json
import platform
import re
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Annotated

from typer import Option

import sdk
from engines.registry import BACKEND_NAMES
from engines.utils.files import write_atomically
from sdk.commands import flags
from sdk.commands.console import print_table, run_command
from sdk.config import UpscalerConfig
from sdk.errors import OptionError
from sdk.evaluation.backends import benchmark_configs, probe_backends
from sdk.loader import resolve_model
from sdk.models.catalog import DEFAULT_MODEL
from sdk.models.manifest import PRECISIONS
from sdk.utils.progress import create_progress_bar, stderr
from sdk.utils.validation import validate_choice, validate_image_size

_HEADINGS = ["backend", "device", "precision", "frames/s", "p50 ms", "p90 ms", "p99 ms", "first ms", "peak MB"]


def run_bench(
    model: flags.Model = DEFAULT_MODEL,
    size: Annotated[str, Option(metavar="WxH", help="Input size.")] = "480x270",
    seconds: Annotated[float, Option(min=0.1, help="Duration for each backend and precision.")] = 3.0,
    json_path: Annotated[Path | None, Option("--json", help="Also write the results to this file.")] = None,
    info: Annotated[bool, Option("--info", help="Print why each backend can or cannot run, without timing.")] = False,
    backend: Annotated[list[str] | None, Option(help="Only this backend; may be repeated.")] = None,
    precision: Annotated[list[str] | None, Option(help="Only this precision; may be repeated.")] = None,
    device: flags.Device = None,
    tile: flags.Tile = None,
    streams: flags.Streams = None,
    detail: flags.Detail = 1.0,
) -> None:
    """Time each backend and precision on this machine, from a uint8 array to a uint8 array."""
    input_size = _parse_size(size)
    backends = [validate_choice("--backend", name, ["auto", *BACKEND_NAMES]) for name in backend or BACKEND_NAMES]
    precisions = [validate_choice("--precision", name, ["auto", *PRECISIONS]) for name in precision or PRECISIONS]
    config = UpscalerConfig(model, device=device, tile=tile, streams=streams, detail=detail)
    model_name = resolve_model(model).model.name
    if info:
        report = _print_backends(config, backends)
    else:
        configs = [replace(config, backend=name, precision=value) for name in backends for value in precisions]
        report = _print_timings(configs, model_name, input_size, seconds)
    if json_path:
        write_atomically(json_path, json.dumps({"model": model_name} | report, indent=2).encode())


def _parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9][0-9]*)[xX×]([1-9][0-9]*)", text)):
        raise OptionError(f"--size is {text!r}, expected WIDTHxHEIGHT, such as 480x270.")
    height, width = int(match[2]), int(match[1])
    validate_image_size(height, width, "--size")
    return height, width


def _print_backends(config: UpscalerConfig, backend_names: list[str]) -> dict[str, object]:
    statuses = list(probe_backends(config, backend_names))
    rows = [
        [status.backend, status.device, "yes" if status.is_available else "no", status.reason] for status in statuses
    ]
    caption = f"sr-sdk {sdk.__version__}, Python {platform.python_version()}, {platform.platform()}"
    print_table([["backend", "device", "usable", "reason"], *rows], caption)
    return {"backends": list(map(asdict, statuses))}


def _print_timings(
    configs: list[UpscalerConfig], model_name: str, size: tuple[int, int], seconds: float
) -> dict[str, object]:
    with create_progress_bar() as progress:
        results, errors = benchmark_configs(progress.track(configs, description="timing"), size, seconds)
    for message in dict.fromkeys(errors.values()):
        stderr.print(f"skipped: {message}")
    rows = [[cell if isinstance(cell, str) else f"{cell:.1f}" for cell in astuple(result)] for result in results]
    height, width = size
    print_table([_HEADINGS, *rows], f"{model_name}, {width}×{height} input")
    return {"height": height, "width": width, "timings": list(map(asdict, results)), "left_out": errors}


def main() -> None:
    """Entry point of `sr-bench`."""
    run_command(run_bench)


if __name__ == "__main__":
    main()
