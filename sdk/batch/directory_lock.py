"""The lock that lets one image batch at a time write to an output directory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

LOCK_FILENAME = ".sr-upscale.lock"


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`, waiting for another holder. If it is new and stays empty, it is removed again."""
    new_directories = list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
    lock = FileLock(directory / LOCK_FILENAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another sr-upscale that is writing images to %s", directory)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # Unlinked while held: filelock makes a waiter that opened it start again.
            (directory / LOCK_FILENAME).unlink()
        lock.release()
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()
