"""Incremental update of an index from a directory of images."""

import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Literal

import numpy as np

from engines.utils.files import get_stat_signature, hash_file
from sdk.errors import SRError, format_file_error
from sdk.image_io.discovery import find_images
from sdk.reference.features import DEFAULT_SIDE_LENGTH, Features
from sdk.reference.image import ReferenceImage
from sdk.reference.retrieval import binary_codes
from sdk.reference.retrieval.binary_codes import parse_codes
from sdk.reference.retrieval.database import begin_write_transaction, open_index_for_update
from sdk.utils.concurrency import run_ordered

log = logging.getLogger(__name__)

_IMAGES_PER_TRANSACTION = 16
_MAX_THREAD_COUNT = 8

ProgressWrapper = Callable[[Iterable, int], Iterable]
"""Takes items and their count, and yields the items while it reports progress."""


@dataclass(frozen=True)
class IndexUpdate:
    """The number of images in each state after an update."""

    added: int
    """New or modified."""
    moved: int
    removed: int
    unchanged: int
    skipped: list[Path]
    """The files that could not be read."""


@dataclass(frozen=True)
class _ScannedFile:
    stat_signature: str
    sha256: str
    features: Features | None
    """`None` if the index already holds an image with this checksum."""


def update_index(
    index_path: Path, directory: Path, track_progress: ProgressWrapper = lambda items, total: items
) -> IndexUpdate:
    """Create or update the index with the images in and below `directory`. Those of other directories are kept."""
    directory = directory.resolve()
    paths = find_images(directory)
    with open_index_for_update(index_path) as database:
        rows = database.execute("SELECT path, stamp, sha256 FROM photos").fetchall()
        signatures = {Path(os.fsdecode(path)): signature for path, signature, _ in rows}
        checksums = {checksum for *_, checksum in rows}
        stale_paths = [path for path in paths if not path.is_file() or signatures.get(path) != get_stat_signature(path)]
        counts = Counter(unchanged=len(paths) - len(stale_paths))
        skipped_paths, projection = [], read_codebook(database)[0]
        tasks = (partial(_scan_file, path, checksums) for path in stale_paths)
        scans = track_progress(run_ordered(tasks, min(os.cpu_count() or 1, _MAX_THREAD_COUNT)), len(stale_paths))
        for batch in batched(scans, _IMAGES_PER_TRANSACTION):
            with begin_write_transaction(database):
                for path, scan in batch:
                    if isinstance(scan, Exception):
                        log.warning("Skipped: %s", format_file_error(path, scan))
                        skipped_paths.append(path)
                    else:
                        counts[_upsert_image(database, path, scan, projection)] += 1
        deleted_paths = {path for path in signatures if path.is_relative_to(directory)} - set(paths)
        with database:
            deletion = database.executemany(
                "DELETE FROM photos WHERE path = ?", [(bytes(path),) for path in (*deleted_paths, *skipped_paths)]
            )
        _retrain_centroids(database)
    return IndexUpdate(counts["added"], counts["moved"], max(deletion.rowcount, 0), counts["unchanged"], skipped_paths)


def read_codebook(database: sqlite3.Connection) -> tuple[np.ndarray, np.ndarray]:
    """Return the projection and the centroids of an index."""
    projection, centroids = database.execute("SELECT projection, words FROM coding").fetchone()
    return np.frombuffer(projection, "<f4").reshape(128, binary_codes.CODE_BITS), parse_codes(centroids)


def insert_image(
    database: sqlite3.Connection, row: tuple[bytes, str, str], points: np.ndarray, codes: np.ndarray
) -> None:
    """Insert an image and its features. `row` is its path, stat signature and checksum."""
    image_id = database.execute("INSERT INTO photos (path, stamp, sha256) VALUES (?, ?, ?)", row).lastrowid
    database.execute(
        "INSERT INTO features VALUES (?, ?, ?)", (image_id, points.astype("<f4").tobytes(), codes.tobytes())
    )
    indexed_codes = codes[: binary_codes.MAX_INDEXED_FEATURES]
    centroids = parse_codes(database.execute("SELECT words FROM coding").fetchone()[0])
    cluster_ids = binary_codes.assign_clusters(indexed_codes, centroids)
    database.execute("INSERT INTO filed VALUES (?, ?, ?)", (image_id, cluster_ids.tobytes(), indexed_codes.tobytes()))


def _scan_file(path: Path, indexed_checksums: set[str]) -> tuple[Path, _ScannedFile | Exception]:
    try:
        signature, checksum = get_stat_signature(path), hash_file(path)
        features = None if checksum in indexed_checksums else ReferenceImage(path).get_features(DEFAULT_SIDE_LENGTH)
    except (SRError, OSError) as error:
        return path, error
    return path, _ScannedFile(signature, checksum, features)


def _upsert_image(
    database: sqlite3.Connection, path: Path, scan: _ScannedFile, projection: np.ndarray
) -> Literal["added", "moved", "unchanged"]:
    encoded_path = bytes(path)
    database.execute("DELETE FROM photos WHERE path = ? AND sha256 != ?", (encoded_path, scan.sha256))
    duplicates = database.execute(
        "SELECT id, path FROM photos WHERE sha256 = ? ORDER BY path != ?", (scan.sha256, encoded_path)
    ).fetchall()
    for image_id, stored_path in duplicates:
        if stored_path == encoded_path or not Path(os.fsdecode(stored_path)).exists():
            database.execute(
                "UPDATE photos SET path = ?, stamp = ? WHERE id = ?", (encoded_path, scan.stat_signature, image_id)
            )
            return "unchanged" if stored_path == encoded_path else "moved"
    features = scan.features or ReferenceImage(path).get_features(DEFAULT_SIDE_LENGTH)
    codes = binary_codes.encode_descriptors(features.descriptors, projection)
    insert_image(database, (encoded_path, scan.stat_signature, scan.sha256), features.points, codes)
    return "added"


def _retrain_centroids(database: sqlite3.Connection) -> None:
    """Recluster the codes if their number calls for more centroids than the index has."""
    code_count = int(database.execute("SELECT total(length(words)) FROM filed").fetchone()[0]) // 2
    cluster_count = binary_codes.compute_cluster_count(code_count)
    if cluster_count <= len(read_codebook(database)[1]):
        return
    rng, probability = np.random.default_rng(0), cluster_count * binary_codes.TRAINING_CODES_PER_CLUSTER / code_count
    image_codes = (parse_codes(data) for (data,) in database.execute("SELECT codes FROM filed"))
    sample = np.concatenate([codes[rng.random(len(codes)) < probability] for codes in image_codes])
    centroids = binary_codes.train_centroids(sample, cluster_count)
    database.create_function(
        "assign_clusters", 1, lambda data: binary_codes.assign_clusters(parse_codes(data), centroids).tobytes()
    )
    with begin_write_transaction(database):
        database.execute("UPDATE coding SET words = ?", (centroids.tobytes(),))
        database.execute("UPDATE filed SET words = assign_clusters(codes)")
