"""The user cache. Entries are written atomically, and a corrupt one reads as missing."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from engines.utils.files import get_cache_directory, hash_bytes, write_atomically

log = logging.getLogger(__name__)

_unwritable_directories: set[Path] = set()
"""Each is reported once."""


class CacheEntry:
    """A file and its checksum. If the cache is not writable, nothing is stored and a warning is logged."""

    def __init__(self, purpose: str, name: str) -> None:
        self.path = get_cache_directory(purpose) / name
        self._checksum_path = self.path.with_name(f"{name}.sha256")

    def read(self) -> bytes | None:
        """Return the stored data, or `None` if it is missing or fails its checksum."""
        try:
            data = self.path.read_bytes()
            return data if self._checksum_path.read_bytes() == hash_bytes(data).encode() else None
        except OSError:
            return None

    def write(self, data: bytes) -> None:
        """Store `data`, replacing any earlier contents."""
        with self._warn_on_write_error():
            write_atomically(self.path, data)
            write_atomically(self._checksum_path, hash_bytes(data).encode())

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an inter-process lock, so that one process computes the entry and the others read it."""
        with ExitStack() as stack:
            with self._warn_on_write_error():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(f"{self.path}.lock"))
            yield

    @contextmanager
    def _warn_on_write_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if (directory := get_cache_directory("")) not in _unwritable_directories:
                _unwritable_directories.add(directory)
                log.warning(
                    "The cache is not writable (%s), so starts are slow. Set SR_SDK_CACHE to a directory.", error
                )
