"""`ReferenceLibrary` and `sr-index`."""

import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import pytest
from PIL import Image

from sdk import InputError, NotFoundError, ReferenceLibrary
from sdk.commands.index import main
from sdk.imaging.resize import resize_bicubic
from sdk.reference import image
from sdk.reference.retrieval.indexer import update_index
from tests.support.images import make_scene, warp_scene

VIEW_NAMES = {f"view{degrees}.jpg" for degrees in (0, 40, 90, 200)}
KILLED_UPDATE_SCRIPT = """
import os, sqlite3, sys
from pathlib import Path
from sdk.reference.retrieval import indexer

index_path, directory, statement, occurrence = sys.argv[1:]
indexer._IMAGES_PER_TRANSACTION, connect, matches = 4, sqlite3.connect, []

def kill_at_statement(sql):
    matches.extend([sql] * sql.startswith(statement))
    if len(matches) == int(occurrence):
        os.kill(os.getpid(), 9)

def connect_with_trace(*args, **kwargs):
    database = connect(*args, **kwargs)
    database.set_trace_callback(kill_at_statement)
    return database

sqlite3.connect = connect_with_trace
indexer.update_index(Path(index_path), Path(directory))
"""


@pytest.fixture(scope="session")
def template_directory(tmp_path_factory, ground_truth, low_resolution):
    directory = tmp_path_factory.mktemp("references")
    for name in VIEW_NAMES:
        Image.fromarray(warp_scene(ground_truth, int(name[4:-4]))).save(directory / name, quality=92)
    for seed in range(1, 7):
        Image.fromarray(make_scene(seed)).save(directory / f"other {seed} é.png")
    Image.fromarray(low_resolution).save(directory / "thumbnail.png")
    Image.new("RGB", (40, 30)).save(directory / "black.png")
    return directory


@pytest.fixture
def reference_directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "photos")


@pytest.fixture
def single_image_directory(tmp_path, low_resolution):
    (directory := tmp_path / "single").mkdir()
    Image.fromarray(low_resolution).save(directory / "image.png")
    return directory


@pytest.fixture
def index_path(tmp_path):
    """In a directory of its own, which does not exist yet."""
    return tmp_path / "output" / "photos.index"


@pytest.fixture
def library(reference_directory, index_path):
    return ReferenceLibrary.build(reference_directory, index_path)


def get_names(paths):
    return {path.name for path in paths}


def test_find_returns_only_views_of_the_scene(library, dhn_upscaler, low_resolution):
    assert len(library) == 12
    assert get_names(library.find(low_resolution, 10)) == VIEW_NAMES
    assert library.find(resize_bicubic(make_scene(9), 1 / 4)) == library.find(0 * low_resolution) == []
    reports = dhn_upscaler.explain(low_resolution, references=library).references
    assert get_names(report.path for report in reports) == VIEW_NAMES


def test_update_reads_only_modified_files(
    library, reference_directory, low_resolution, ground_truth, monkeypatch, caplog
):
    (reference_directory / "sub").mkdir()
    (reference_directory / "view0.jpg").rename(reference_directory / "sub" / "moved.jpg")
    (reference_directory / "view40.jpg").unlink()
    assert get_names(library.find(low_resolution)) == {"view90.jpg", "view200.jpg"}
    assert "view0.jpg was moved or deleted" in caplog.text

    Image.fromarray(warp_scene(ground_truth, 300)).save(reference_directory / "black.png")
    (reference_directory / "view90.jpg").touch()
    (reference_directory / "corrupt.png").write_text("text")
    calls, detect_features = [], image.detect_features
    monkeypatch.setattr(image, "detect_features", lambda *args: calls.append(args) or detect_features(*args))
    update = library.update(reference_directory)
    assert (update.added, update.moved, update.removed, update.unchanged, len(calls)) == (1, 1, 1, 9, 1)
    assert get_names(update.skipped) == {"corrupt.png"} and "corrupt.png" in caplog.text
    expected = {"moved.jpg", "black.png", "view90.jpg", "view200.jpg"}
    assert get_names(ReferenceLibrary(library.path).find(low_resolution)) == expected


def run_killed_update(index_path, directory, statement, occurrence):
    arguments = [sys.executable, "-c", KILLED_UPDATE_SCRIPT, index_path, directory, statement, str(occurrence)]
    assert subprocess.run(arguments).returncode == -9


@pytest.mark.slow
def test_index_command_resumes_after_kill(reference_directory, index_path, low_resolution, run_cli):
    run_killed_update(index_path, reference_directory, "INSERT INTO filed", 6)
    assert len(ReferenceLibrary(index_path)) == 4
    status, output = run_cli(main, reference_directory, "-o", index_path)
    assert status == 0 and "8 added, 4 unchanged" in output
    assert get_names(ReferenceLibrary(index_path).find(low_resolution)) == VIEW_NAMES


def test_build_leaves_only_the_index_after_kill_during_creation(single_image_directory, index_path):
    run_killed_update(index_path, single_image_directory, "INSERT INTO coding", 1)
    with pytest.raises(NotFoundError, match="sr-index"):
        ReferenceLibrary(index_path)
    (index_path.parent / ".0123456789ab.partial").touch()  # As a killed sr-index of an earlier version left.
    assert len(ReferenceLibrary.build(single_image_directory, index_path)) == 1
    assert list(index_path.parent.iterdir()) == [index_path]


def test_update_index_waits_for_concurrent_first_run(single_image_directory, index_path, caplog):
    caplog.set_level("INFO", "sdk")
    with ThreadPoolExecutor(1) as pool:
        futures = []

        def start_second_run(items, total):
            futures.append(pool.submit(update_index, index_path, single_image_directory))
            while "Waiting for another update" not in caplog.text:
                with pytest.raises(TimeoutError):
                    futures[0].result(timeout=0.02)
            return items

        first = update_index(index_path, single_image_directory, start_second_run)
    second = futures[0].result()
    assert (first.added, second.added, second.unchanged) == (1, 0, 1)


def test_update_index_is_consistent_without_shared_lock(single_image_directory, index_path, monkeypatch):
    """As for two users, or two machines, whose caches differ."""
    monkeypatch.setattr("sdk.reference.retrieval.database._acquire_update_lock", nullcontext)
    with ThreadPoolExecutor(4) as pool:
        updates = list(pool.map(lambda _: update_index(index_path, single_image_directory), range(4)))
    assert sum(update.added for update in updates) == len(ReferenceLibrary(index_path)) == 1


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("pragma", "message"), [("max_page_count = 1", "Free space on its disk"), ("query_only = ON", "that is writable")]
)
def test_index_command_reports_full_or_read_only_disk(
    single_image_directory, index_path, run_cli, monkeypatch, ground_truth, exists, pragma, message
):
    if exists:
        ReferenceLibrary.build(single_image_directory, index_path)
        with closing(sqlite3.connect(index_path)) as database:
            database.execute("VACUUM")  # Leaves no free pages, so that the update has to grow the file.
    contents = {path: path.read_bytes() for path in index_path.parent.glob("*")}
    Image.fromarray(ground_truth).save(single_image_directory / "new.png")
    connect = sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *args, **kwargs: connect(*args, **kwargs).execute(f"PRAGMA {pragma}").connection
    )
    status, output = run_cli(main, single_image_directory, "-o", index_path)
    assert status == 1 and len(output.splitlines()) == 1 and str(index_path) in output and message in output
    assert {path: path.read_bytes() for path in index_path.parent.glob("*")} == contents


@pytest.mark.parametrize(("name", "message"), [(".", "not a regular file"), ("image.png/a.index", "Cannot create")])
def test_build_rejects_unusable_index_path(single_image_directory, name, message):
    with pytest.raises(InputError, match=message):
        ReferenceLibrary.build(single_image_directory, single_image_directory / name)


@pytest.mark.slow
def test_references_directory_is_indexed_in_cache(reference_directory, dhn_upscaler, low_resolution):
    paths = set(reference_directory.iterdir())
    reports = dhn_upscaler.explain(low_resolution, references=reference_directory).references
    assert get_names(report.path for report in reports) == VIEW_NAMES
    assert set(reference_directory.iterdir()) == paths


@pytest.mark.parametrize(
    ("corruption", "message"),
    [
        ("PRAGMA user_version = 2", "Upgrade sr-sdk"),
        ("PRAGMA application_id = 0", "not an index"),
        ("UPDATE filed SET words = x'ffff'", "corrupt"),
        (b"some notes, " * 40, "corrupt or is not an index"),
        (b"\n", "not an index"),
    ],
    ids=["newer", "other database", "corrupt", "text", "one byte"],
)
def test_build_rejects_other_file_without_modifying_it(single_image_directory, index_path, corruption, message):
    ReferenceLibrary.build(single_image_directory, index_path)
    if isinstance(corruption, str):
        with closing(sqlite3.connect(index_path)) as database, database:
            database.execute(corruption)
    else:
        index_path.write_bytes(corruption)
    content = index_path.read_bytes()
    with pytest.raises(InputError, match=message):
        ReferenceLibrary.build(single_image_directory, index_path)
    assert index_path.read_bytes() == content


def test_empty_library_equals_no_references(single_image_directory, index_path, dhn_upscaler, low_resolution):
    (single_image_directory / "image.png").write_bytes(b"not an image")
    library = ReferenceLibrary.build(single_image_directory, index_path)
    assert len(library) == 0
    assert (dhn_upscaler.run(low_resolution, references=library) == dhn_upscaler.run(low_resolution)).all()
