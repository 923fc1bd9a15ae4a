"""The index file: an SQLite database of features and paths, in which every change is a transaction."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from engines.utils.files import get_cache_directory, hash_bytes, remove_stale_partial_files
from sdk.errors import InputError, NotFoundError
from sdk.reference.retrieval import binary_codes

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"SRix")
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE coding (projection BLOB NOT NULL, words BLOB NOT NULL)",
    """CREATE TABLE photos (
        id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB UNIQUE NOT NULL, stamp TEXT NOT NULL, sha256 TEXT NOT NULL
    )""",
    "CREATE INDEX photos_by_content ON photos (sha256)",
    "CREATE TABLE features (photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, points BLOB, codes BLOB)",
    "CREATE TABLE filed (photo INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, words BLOB, codes BLOB)",
)
"""`coding.words` holds the centroids, `filed.words` the cluster ID of each code, and `stamp` a stat signature."""
_READ_ONLY_HINT = "Choose a path that is writable."
_HINTS = {
    sqlite3.SQLITE_BUSY: "Another process is writing to it. Try again when that has finished.",
    sqlite3.SQLITE_FULL: "Free space on its disk, then repeat the command to continue.",
    sqlite3.SQLITE_READONLY: _READ_ONLY_HINT,
    sqlite3.SQLITE_CANTOPEN: "Check the permissions of the file and of its directory, and the free space on its disk.",
}
_DEFAULT_HINT = "Check that its disk is writable and has free space."


@contextmanager
def connect_to_index(path: Path) -> Iterator[sqlite3.Connection]:
    """Open an existing index. SQLite's errors, also those of the block, are raised as `InputError`."""
    if not path.is_file() or not path.stat().st_size:
        raise NotFoundError(f"There is no index at {path}. Create it with: sr-index DIR -o {path}")
    with _open_database(path) as database:
        _validate_header(database, path)
        yield database


@contextmanager
def open_index_for_update(path: Path) -> Iterator[sqlite3.Connection]:
    """Open an index, creating it if necessary, after any other update of it has finished.

    The tables are created in place by one transaction, so a kill leaves an index or an empty file, and no other.
    """
    if path.exists() and not path.is_file():
        raise InputError(f"The index path {path} is not a regular file. Pass a file name, such as photos.index.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the directory of {path} ({error.strerror}). {_READ_ONLY_HINT}") from error
    remove_stale_partial_files(path.parent)  # Earlier versions created the index under a temporary name.
    with _acquire_update_lock(path):
        try:
            with _open_database(path) as database:
                _create_tables_if_empty(database, path)
                _validate_header(database, path)
                yield database
        except InputError:
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()
            raise


@contextmanager
def begin_write_transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Take the write lock at once, so that what the block reads stays valid until it commits."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def _acquire_update_lock(path: Path) -> Iterator[None]:
    """Keep a user's concurrent updates from repeating each other's work. Consistency needs only the transactions."""
    lock = FileLock(get_cache_directory("indexes") / f"{hash_bytes(bytes(path.resolve()))[:32]}.lock")
    with ExitStack() as stack:
        with suppress(OSError):  # The cache may be read-only.
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log.info("Waiting for another update of %s", path)
                stack.enter_context(lock)
        yield


@contextmanager
def _open_database(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(path.absolute(), timeout=_BUSY_TIMEOUT_SECONDS)) as database:
            database.executescript("PRAGMA foreign_keys = ON; PRAGMA trusted_schema = OFF")
            yield database
    except sqlite3.OperationalError as error:
        hint = _HINTS.get(error.sqlite_errorcode & 0xFF, _DEFAULT_HINT)  # The low byte is the primary result code.
        raise InputError(f"Cannot access the index {path} ({error}). {hint}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{path} is corrupt or is not an index ({error}). Create a new one with sr-index.") from error


def _read_pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def _create_tables_if_empty(database: sqlite3.Connection, path: Path) -> None:
    if _read_pragma(database, "page_count") or path.stat().st_size:  # The read first rolls back a killed creation.
        return
    with begin_write_transaction(database):
        if not _read_pragma(database, "schema_version"):  # Another process may have held the write lock first.
            for statement in _SCHEMA:
                database.execute(statement)
            codebook = binary_codes.create_projection().tobytes(), bytes(binary_codes.CODE_BYTES)
            database.execute("INSERT INTO coding VALUES (?, ?)", codebook)


def _validate_header(database: sqlite3.Connection, path: Path) -> None:
    if _read_pragma(database, "application_id") != _APPLICATION_ID:
        raise InputError(f"{path} is not an index that sr-index wrote. Choose another path, or move that file.")
    if (version := _read_pragma(database, "user_version")) != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}; expected {FORMAT_VERSION}. Upgrade sr-sdk.")
