"""Retrains every shipped model within a time budget: `python -m trainers.retrain --data DATA --minutes 30`."""

import logging
import time
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Option

from sdk.commands.console import run_command
from sdk.errors import OptionError
from sdk.models.catalog import list_pretrained_models
from trainers.schedule import split_deadline

log = logging.getLogger(__name__)


class Recipe(NamedTuple):
    preset: str
    time_weight: float


RECIPES = {
    "restore_x4": Recipe("restore", 26),
    "dtsn_x4": Recipe("dtsn", 26),
    "fast_x4": Recipe("shipped_fast", 3),
    "dhn_x4": Recipe("dhn", 7),
    "restore_x2": Recipe("restore", 6),
    "dtsn_x2": Recipe("dtsn_light", 7),
    "fast_x2": Recipe("shipped_fast", 2),
    "dhn_x2": Recipe("dhn_light", 4),
    "restore_x3": Recipe("restore", 6),
    "dtsn_x3": Recipe("dtsn_light", 7),
    "fast_x3": Recipe("shipped_fast", 2),
    "dhn_x3": Recipe("dhn_light", 4),
}
"""In order of importance."""


def retrain_models(
    data: Annotated[Path, Option(help="A directory of sharp images, searched recursively.")],
    minutes: Annotated[float, Option(min=0, help="The wall-clock time for all models together.")],
    output: Annotated[Path, Option("--output", "-o", help="Gets a run directory for each model.")] = Path("runs"),
    model: Annotated[list[str] | None, Option(help="Retrain only this model. Repeatable.")] = None,
) -> None:
    """Continue each shipped model from its current weights, the most important first. Repeat the command to resume."""
    deadline = time.monotonic() + 60 * minutes
    shipped = [name for name in RECIPES if name in list_pretrained_models()]
    if unknown := sorted(set(model or ()) - set(shipped)):
        raise OptionError(f"--model {unknown[0]!r} is not shipped. Expected one of: {', '.join(shipped)}.")
    from trainers.job import train_stage

    names = [name for name in shipped if name in (model or shipped)]
    for index, name in enumerate(names):
        seconds = split_deadline(deadline, [RECIPES[other].time_weight for other in names[index:]]) - time.monotonic()
        if seconds <= 0:
            log.warning("No time is left of --minutes %g for %s.", minutes, ", ".join(names[index:]))
            return
        log.info("%s: %.1f minutes", name, seconds / 60)
        train_stage(
            "all",
            data,
            output / name,
            preset=RECIPES[name].preset,
            scale=int(name.rpartition("_x")[2]),
            minutes=seconds / 60,
            init=name,
            cache_directory=output / "cache",
        )


if __name__ == "__main__":
    run_command(retrain_models)
