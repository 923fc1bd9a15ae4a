"""The base error class, and the errors that backends raise."""

from collections.abc import Iterator
from contextlib import contextmanager

_OUT_OF_MEMORY_PATTERNS = (
    "out of memory",
    "outofmemory",
    "bad_alloc",
    "bad allocation",
    "failed to allocate",
    "can't allocate",
)


class SRError(Exception):
    """Base of every error that sr-sdk raises deliberately."""


class OptionError(SRError, ValueError):
    """An option is unknown, or has a value that cannot be used."""


class BackendError(SRError, RuntimeError):
    """A backend, device or precision is not available, or failed while running."""


class OutOfMemoryError(SRError, MemoryError):
    """A request exceeds the available memory or the engine's limits. A smaller one may succeed."""


def is_out_of_memory(message: str) -> bool:
    """Return whether a library's error `message` reports an allocation failure."""
    return any(pattern in message.lower() for pattern in _OUT_OF_MEMORY_PATTERNS)


@contextmanager
def translate_errors(library: str, operation: str) -> Iterator[None]:
    """Re-raise a library's errors as `SRError`. ONNX Runtime's share no base class except `Exception`."""
    try:
        yield
    except SRError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or is_out_of_memory(str(error)):
            raise OutOfMemoryError(f"{library} ran out of memory.") from error
        # Most lines of these messages are source locations.
        lines = [line.strip() for line in str(error).splitlines() if line.strip() and "Exception from" not in line]
        raise BackendError(f"{library} {operation}: {' '.join(lines[:3]) or type(error).__name__}") from error
