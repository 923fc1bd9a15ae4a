"""Copies a run's weights into the package, in FP16: `python -m trainers.shipping RUN NAME`."""

from pathlib import Path

from sdk.commands.console import run_command
from sdk.models.architectures import STAGE_NAMES
from trainers.storage.weights import (
    WEIGHTS_DIRECTORY,
    find_latest_weights,
    get_weights_path,
    load_weights,
    save_weights,
)


def publish_weights(run: Path, name: str) -> None:
    """Replace the shipped weights of NAME with those in RUN. Export the shipped model from these copies."""
    for stage in STAGE_NAMES:
        if (path := find_latest_weights(run, stage)).exists():
            weights = load_weights(path)
            save_weights(get_weights_path(WEIGHTS_DIRECTORY / name, stage), weights.network.half(), weights.header)


if __name__ == "__main__":
    run_command(publish_weights)
