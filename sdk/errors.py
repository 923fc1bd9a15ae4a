"""Errors. Each derives from `SRError` and from the built-in that fits."""

from pathlib import Path

from pydantic import ValidationError

from engines.errors import BackendError, OptionError, OutOfMemoryError, SRError

__all__ = [
    "BackendError",
    "InputError",
    "InputTypeError",
    "ModelError",
    "NotFoundError",
    "OptionError",
    "OutOfMemoryError",
    "SRError",
    "format_file_error",
    "format_validation_error",
]


class InputError(SRError, ValueError):
    """An image, file or directory is invalid."""


class InputTypeError(InputError, TypeError):
    """An input is of a type or dtype that is not supported."""


class NotFoundError(SRError, FileNotFoundError):
    """A model, file or directory does not exist."""


class ModelError(SRError, ValueError):
    """A model, manifest or checkpoint is corrupt, or does not fit its use."""


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names each rejected key and the reason."""
    return "; ".join(
        f"{'.'.join(map(str, item['loc'])) or 'the file'}: "
        + ("unknown key" if item["type"] == "extra_forbidden" else item["msg"])
        for item in error.errors()
    )


def format_file_error(path: Path, error: Exception) -> str:
    """Return the message of `error`, prefixed with `path` unless it already contains it."""
    return str(error) if str(path) in str(error) else f"{path}: {error}"
