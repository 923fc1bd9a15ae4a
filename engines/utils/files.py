"""Atomic writes, checksums, and the location of the user cache."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import platformdirs
from filelock import FileLock

CACHE_VARIABLE = "SR_SDK_CACHE"

_TOKEN_LENGTH = 12


def get_cache_directory(purpose: str) -> Path:
    """Return the subdirectory `purpose` of the user cache. It may not exist."""
    return Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("sr-sdk", appauthor=False), purpose)


@contextmanager
def stage_atomic_write(path: Path, directory: Path | None = None) -> Iterator[Path]:
    """Yield a hidden temporary path that replaces `path` if the block succeeds, and is deleted otherwise.

    The temporary file is in `directory`, by default that of `path`. A replaced file's permissions are kept. The first
    write of a process to a directory removes the temporary files that killed processes left there.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    directory = directory or path.parent
    _remove_stale_partial_files_once(directory.absolute())
    partial_path = directory / f".{secrets.token_hex(_TOKEN_LENGTH // 2)}.partial"
    with _lock_partial_file(partial_path):
        if path.is_file():
            partial_path.touch(0o600)  # The new contents are never readable by more users than the old.
        yield partial_path
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        if path.is_file():
            _copy_permissions(path, partial_path)
        partial_path.replace(path)


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path`, which holds either its old or its new contents at every moment."""
    with stage_atomic_write(path) as partial_path:
        partial_path.write_bytes(data)


def remove_stale_partial_files(directory: Path) -> None:
    """Delete the temporary files of `stage_atomic_write` in `directory` that no running process is writing."""
    for path in directory.glob(f".{'[0-9a-f]' * _TOKEN_LENGTH}.partial*"):
        if path.suffixes in ([".partial"], [".partial", ".lock"]):
            # A held lock raises `filelock.Timeout`, which is an `OSError`.
            with suppress(OSError), _lock_partial_file(path.with_name(path.name.removesuffix(".lock")), blocking=False):
                pass


_remove_stale_partial_files_once = lru_cache(maxsize=1024)(remove_stale_partial_files)


@contextmanager
def _lock_partial_file(partial_path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Mark `partial_path` as in use for the block, then delete it and its lock file."""
    lock_path = partial_path.with_name(f"{partial_path.name}.lock")
    lock = FileLock(lock_path, blocking=blocking, thread_local=False).acquire()
    try:
        with lock:
            try:
                yield
            finally:
                partial_path.unlink(missing_ok=True)
    finally:
        lock_path.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Some file systems have no permissions, and only a privileged process may change an owner."""
    status = source.stat()
    if hasattr(os, "chown"):
        for owner in (-1, status.st_uid):
            with suppress(OSError):
                os.chown(target, owner, status.st_gid)
    with suppress(OSError):
        shutil.copymode(source, target)


def hash_bytes(data: bytes) -> str:
    """Return the SHA-256 of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path` in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_stat_signature(path: Path) -> str:
    """Return text that changes when the file does, without reading it. Reference indexes store it."""
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
