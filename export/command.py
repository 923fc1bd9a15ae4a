"""`sr-export`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sdk.commands.console import run_command
from sdk.errors import OptionError
from sdk.models.architectures import STAGE_NAMES, StageName
from sdk.models.catalog import DEFAULT_MODEL
from sdk.models.manifest import PRECISIONS
from sdk.utils.validation import validate_choice


def run_export(
    weights: Annotated[
        str, Argument(help="A training run, a pretrained model, or a .pth, .safetensors or .onnx file.")
    ] = DEFAULT_MODEL,
    stage: Annotated[str, Option(help=f"{', '.join(STAGE_NAMES)} or all.")] = "all",
    export_format: Annotated[
        str | None, Option("--format", help="onnx, plan or triton.  [default: plan if TensorRT is installed]")
    ] = None,
    precision: Annotated[
        list[str] | None, Option(help="Write only fp32 and this; may be repeated.  [default: all]")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The output directory.")] = Path(),
    name: Annotated[str | None, Option(help="The model's name.  [default: that of WEIGHTS]")] = None,
    use: Annotated[list[str] | None, Option(metavar="STAGE=WEIGHTS", help="Take a stage from other weights.")] = None,
    data: Annotated[Path | None, Option(help="Images like your inputs, to calibrate and verify on.")] = None,
    merged: Annotated[bool, Option("--merged", help="Also write the model as one graph, for other tools.")] = False,
    size: Annotated[str | None, Option(metavar="WxH", help="Fix the merged graph's input size.")] = None,
    io: Annotated[
        str | None, Option(help="The merged graph's tensors: float32 (NCHW) or uint8 (NHWC).  [default: float32]")
    ] = None,
) -> None:
    """Write a model that is ready to deploy. Nothing is written unless it passes verification."""
    from export.job import export_model
    from export.merged import MergedOptions
    from export.plans import can_build_plans

    validate_choice("--stage", stage, [*STAGE_NAMES, "all"])
    if name is not None and (not name or Path(name).name != name):
        raise OptionError(f"--name cannot be {name!r}. Give a plain name, and the directory with -o.")
    precisions = [validate_choice("--precision", value, PRECISIONS) for value in precision or ()]
    if export_format is None:
        export_format = "plan" if {"fp16", "fp32"} & set(precisions or PRECISIONS) and can_build_plans() else "onnx"
    merged_options = MergedOptions(
        validate_choice("--io", "float32" if io is None else io, ("float32", "uint8")),
        None if size is None else _parse_size(size),
    )
    export_model(
        weights,
        output,
        stage=None if stage == "all" else validate_choice("--stage", stage, STAGE_NAMES),
        precisions=precisions,
        use=dict(map(_parse_stage_override, use or ())),
        data=data,
        name=name,
        export_format=validate_choice("--format", export_format, ("onnx", "plan", "triton")),
        merged=merged_options if merged or size or io else None,
    )


def _parse_size(text: str) -> tuple[int, int]:
    """Return the height and width of `WIDTHxHEIGHT`."""
    match = re.fullmatch(r"\s*([1-9][0-9]{0,5})\s*[xX×]\s*([1-9][0-9]{0,5})\s*", text)
    if not match:
        raise OptionError(f"--size cannot be {text!r}. Expected the input's WIDTHxHEIGHT, such as 480x270.")
    return int(match[2]), int(match[1])


def _parse_stage_override(text: str) -> tuple[StageName, str]:
    stage, _, weights = text.partition("=")
    if not weights:
        raise OptionError(f"--use cannot be {text!r}. Expected STAGE=WEIGHTS.")
    return validate_choice("The stage of --use", stage, STAGE_NAMES), weights


def main() -> None:
    run_command(run_export)


if __name__ == "__main__":
    main()
