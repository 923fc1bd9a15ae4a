"""`sr-train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sdk.commands.console import run_command


def run_train(
    data: Annotated[Path, Option(help="A directory of sharp images, searched recursively.")],
    stage: Annotated[
        str, Option(help="deterministic, refine, stochastic, fusion, rectify, all (those in the preset), ihn or ehn.")
    ] = "all",
    low_resolution: Annotated[
        Path | None, Option(help="A directory with the input for each image of --data, matched by name.")
    ] = None,
    preset: Annotated[
        str | None,
        Option(
            help="compact, dtsn, dhn, restore, fast, finetune, paper and others, or a TOML file.  "
            "[default: compact, or finetune for a third-party --init]"
        ),
    ] = None,
    scale: Annotated[int | None, Option(help="2, 3 or 4.  [default: 4]")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The run directory, for all stages.")] = Path("runs/dtsn"),
    steps: Annotated[int | None, Option(help="Replaces the preset's step count in each phase.")] = None,
    minutes: Annotated[float | None, Option(help="Fit the whole command into this much wall-clock time.")] = None,
    init: Annotated[
        str | None, Option(help="A shipped model, a run directory, or any weights that spandrel reads, to start from.")
    ] = None,
    restart: Annotated[bool, Option("--restart", help="Discard the stage's checkpoint and start again.")] = False,
    preview: Annotated[bool, Option("--preview", help="Write sample training pairs to preview.png, and exit.")] = False,
    cache: Annotated[
        Path | None, Option(help="The directory for prepared data, which runs can share.  [default: OUTPUT/cache]")
    ] = None,
) -> None:
    """Train a model, or one of its stages. Repeat the command to resume."""
    from trainers.job import train_stage

    train_stage(
        stage,
        data,
        output,
        low_resolution_directory=low_resolution,
        preset=preset,
        scale=scale,
        steps=steps,
        minutes=minutes,
        init=init,
        restart=restart,
        preview=preview,
        cache_directory=cache,
    )


def main() -> None:
    run_command(run_train)


if __name__ == "__main__":
    main()
