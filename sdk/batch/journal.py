"""The journal of an output directory: which outputs are up to date, and which files a job may replace."""

import json
import threading
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engines.utils.files import hash_bytes, hash_file
from sdk.batch.output_paths import FileTask
from sdk.errors import InputError
from sdk.utils.schema import StrictModel

JOURNAL_FILENAME = ".sr-upscale.jsonl"


class JournalEntry(StrictModel):
    """One line of the journal."""

    format_version: int = 1
    output: str
    output_sha256: str
    origin: str
    """The hash of the input path. The path itself is omitted, because the directory may be published."""
    source_sha256: str
    settings: str


@dataclass(frozen=True)
class TaskKey:
    """Hashes of everything that an output depends on."""

    source_sha256: str
    settings: str

    @classmethod
    def compute(cls, task: FileTask, settings: object) -> "TaskKey":
        """Hash the input and `repr(settings)`. Call this first, so that an input that changes later is redone."""
        return cls(hash_file(task.source), hash_bytes(repr(settings).encode()))


class BatchJournal:
    """An entry is appended before its output is renamed into place, so that every output has one after a kill."""

    def __init__(self, directory: Path, *, overwrite: bool = False) -> None:
        self._directory, self._overwrite = directory, overwrite
        self._path = directory / JOURNAL_FILENAME
        self._lock = threading.Lock()
        self._entries: dict[str, list[JournalEntry]] = defaultdict(list)
        self._read_offset = 0

    def is_up_to_date(self, task: FileTask, key: TaskKey) -> bool:
        """Return whether the output of `task` exists and was made with `key`.

        Raises:
            InputError: The output path holds a file that was not made from this input, and `overwrite` is false.
        """
        if not task.output_path.exists():
            return False
        output_sha256, origin = hash_file(task.output_path), _hash_source_path(task)
        entries = [entry for entry in self._read_entries(task) if entry.output_sha256 == output_sha256]
        if any(TaskKey(entry.source_sha256, entry.settings) == key for entry in entries):
            return True
        if self._overwrite or any(
            entry.origin == origin or entry.source_sha256 == key.source_sha256 for entry in entries
        ):
            return False
        raise InputError(
            f"{task.output_path} exists and was not made from this input. Pass a different -o, or --overwrite."
        )

    def append_entry(self, task: FileTask, key: TaskKey, staged_path: Path) -> None:
        """Record that `staged_path` is about to become the output of `task`."""
        entry = JournalEntry(
            output=self._get_output_name(task),
            output_sha256=hash_file(staged_path),
            origin=_hash_source_path(task),
            source_sha256=key.source_sha256,
            settings=key.settings,
        )
        with self._lock, self._path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps(entry.model_dump()))  # The newline also ends a line that a kill truncated.

    def _read_entries(self, task: FileTask) -> list[JournalEntry]:
        """Return the entries for the output of `task`, including those that other processes have appended."""
        with self._lock:
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                file.seek(self._read_offset)
                for line in file:
                    with suppress(ValueError):  # The line is truncated, or is still being written.
                        entry = JournalEntry.model_validate(json.loads(line))
                        self._entries[entry.output].append(entry)
                        self._read_offset = file.tell()
            return list(self._entries[self._get_output_name(task)])

    def _get_output_name(self, task: FileTask) -> str:
        return ascii(task.output_path.relative_to(self._directory).as_posix())[1:-1]


def _hash_source_path(task: FileTask) -> str:
    return hash_bytes(bytes(task.source.resolve()))
