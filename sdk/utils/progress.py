"""The standard error console, and progress bars on it."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def create_progress_bar(*, visible: bool = True) -> Progress:
    """Return a transient progress bar, which is drawn only if standard error is a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        disable=not (visible and stderr.is_terminal),
    )
