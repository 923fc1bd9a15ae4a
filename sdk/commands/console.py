"""What all commands share: `--version`, `--verbose`, logging, one-line errors and tables."""

import inspect
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import sdk
from sdk.errors import SRError
from sdk.utils.progress import stderr

log = logging.getLogger(__name__)

_PACKAGES = ("engines", "sdk", "trainers", "export")
_TRAIN_MODULES = {"torch", "safetensors", "tensorboard", "onnxscript", "huggingface_hub", "lpips", "spandrel"}
_MAX_TABLE_WIDTH = 200


class _ConsoleHandler(logging.Handler):
    """Prints through the console that draws progress bars, so that a record appears above them."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(self.format(record))


def create_action_flag(name: str, action: Callable[[], None], description: str) -> Any:
    """Return a Typer option that, like `--help`, runs `action` and exits before other arguments are checked."""

    def run_action(is_set: bool) -> None:
        if is_set:
            action()
            raise typer.Exit

    return typer.Option(name, callback=run_action, is_eager=True, help=description)


def run_command(command: Callable[..., None]) -> None:
    """Run `command` on `sys.argv` and exit. An error that the user can fix is printed without a traceback."""
    for package in _PACKAGES:
        logging.getLogger(package).handlers = [_ConsoleHandler()]
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(_add_common_flags(command))
    # SIGTERM unwinds like Ctrl-C, so that partial files are removed and live outputs are finalized.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (SRError, OSError) as error:
        log.debug("The command failed", exc_info=True)
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_MODULES:
            raise
        sys.exit(f"error: this command requires {error.name}. Install sr-sdk with its [train] extra.")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def print_table(rows: Sequence[Sequence[str]], caption: str) -> None:
    """Print `rows`, the first of which has the headings. Cells are not truncated to the terminal width."""
    table = Table(*rows[0], caption=caption, box=None, caption_justify="left")
    for row in rows[1:]:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=_MAX_TABLE_WIDTH).print(table)


def _print_version() -> None:
    print(f"sr-sdk {sdk.__version__}")


def _add_common_flags(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run_with_logging(*, verbose: bool, version: bool, **arguments: Any) -> None:
        for package in _PACKAGES:
            logging.getLogger(package).setLevel(logging.DEBUG if verbose else logging.INFO)
        command(**arguments)

    options = {
        "verbose": typer.Option("--verbose", "-v", help="Log each decision, and the traceback of an error."),
        "version": create_action_flag("--version", _print_version, "Print the version and exit."),
    }
    signature, wrapper = inspect.signature(command, eval_str=True), run_with_logging
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=False, annotation=Annotated[bool, option])
        for name, option in options.items()
    ]
    wrapper.__dict__["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), *parameters])
    return wrapper
