import logging
import signal

import sdk
from sdk.commands.console import run_command


def raise_error(value: int) -> None:
    logging.getLogger("sdk.test").debug("value is %d", value)
    raise sdk.InputError("bad input")


def test_run_command_prints_version_without_required_arguments(run_cli):
    assert run_cli(lambda: run_command(raise_error), "--version") == (0, f"sr-sdk {sdk.__version__}\n")


def test_run_command_prints_error_on_one_line(run_cli):
    assert run_cli(lambda: run_command(raise_error), 3) == (1, "error: bad input")


def test_run_command_verbose_adds_debug_records_and_traceback(run_cli):
    status, printed = run_cli(lambda: run_command(raise_error), 3, "--verbose")
    assert status == 1 and "value is 3" in printed and "Traceback" in printed


def test_run_command_unwinds_on_sigterm(run_cli, tmp_path):
    def terminate() -> None:
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            (tmp_path / "cleaned").touch()

    assert run_cli(lambda: run_command(terminate))[0] != 0
    assert (tmp_path / "cleaned").exists()
