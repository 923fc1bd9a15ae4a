import subprocess
import sys

import pytest

from engines.utils.files import remove_stale_partial_files, stage_atomic_write, write_atomically

KILLED_WRITER = """
import os, pathlib, sys
from engines.utils.files import stage_atomic_write
with stage_atomic_write(pathlib.Path(sys.argv[1])) as partial_path:
    partial_path.write_bytes(b"incomplete")
    os._exit(9)
"""


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664], ids=oct)
def test_stage_atomic_write_keeps_mode_of_replaced_file(tmp_path, mode):
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(mode)
    with stage_atomic_write(path) as partial_path:
        partial_path.write_bytes(b"new")
        assert not partial_path.stat().st_mode & 0o077
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", mode)


def test_write_atomically_creates_file_with_default_mode(tmp_path):
    (tmp_path / "expected").touch()
    write_atomically(tmp_path / "actual", b"")
    assert (tmp_path / "actual").stat().st_mode == (tmp_path / "expected").stat().st_mode


def test_stage_atomic_write_leaves_only_old_file_after_error(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyError), stage_atomic_write(path) as partial_path:
        partial_path.write_bytes(b"new")
        raise KeyError
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"old"}


def test_write_atomically_removes_files_of_killed_writer(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "a"]).returncode == 9
    assert list(tmp_path.glob(".*.partial"))
    write_atomically(tmp_path / "a", b"complete")
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_remove_stale_partial_files_keeps_active_and_unrelated_files(tmp_path):
    unrelated = {tmp_path / name for name in ("download.partial", ".notes.partial", ".0123456789ab.partial.txt")}
    with stage_atomic_write(tmp_path / "a") as partial_path:
        partial_path.write_bytes(b"complete")
        for path in (*unrelated, tmp_path / ".0123456789ab.partial"):
            path.touch()
        remove_stale_partial_files(tmp_path)
    remove_stale_partial_files(tmp_path / "missing")
    assert set(tmp_path.iterdir()) == {*unrelated, tmp_path / "a"}
