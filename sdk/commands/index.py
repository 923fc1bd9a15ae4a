"""`sr-index`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sdk.commands.console import run_command
from sdk.utils.progress import create_progress_bar

log = logging.getLogger("sdk")


def run_index(
    directory: Annotated[Path, Argument(metavar="DIR", help="A directory of images. Subdirectories are included.")],
    index_path: Annotated[Path, Option("--output", "-o", help="The index file.")] = Path("photos.index"),
) -> None:
    """Create or update an index of reference images. Only new and modified files are read."""
    from sdk.reference.retrieval.indexer import update_index

    with create_progress_bar() as progress:
        update = update_index(
            index_path, directory, lambda items, total: progress.track(items, total, description="indexing")
        )
    counts = vars(update) | {"skipped": len(update.skipped)}
    log.info("%s: %s", ", ".join(f"{count} {state}" for state, count in counts.items() if count), index_path)


def main() -> None:
    """The entry point of `sr-index`."""
    run_command(run_index)


if __name__ == "__main__":
    main()
