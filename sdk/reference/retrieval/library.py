"""`ReferenceLibrary`: content-based search of an index of reference images."""

import logging
import os
import threading
from pathlib import Path
from typing import Any, Self

import numpy as np

from sdk.errors import InputError
from sdk.reference.features import detect_input_features
from sdk.reference.homography import MIN_SCALE_FACTOR, estimate_homographies
from sdk.reference.image import DEFAULT_RESULT_COUNT, ReferenceImage
from sdk.reference.retrieval.binary_codes import InvertedIndex, encode_descriptors, match_codes, parse_codes
from sdk.reference.retrieval.database import connect_to_index
from sdk.reference.retrieval.indexer import IndexUpdate, read_codebook, update_index

log = logging.getLogger(__name__)

_MIN_CANDIDATE_COUNT = 32
_MAX_HOMOGRAPHY_COUNT, _MAX_RANSAC_ITERATIONS = 2, 1000
_ROWS_PER_FETCH = 1000
_MAX_USEFUL_SCALE_FACTOR = 4.0
"""A reference with a higher relative resolution ranks no higher."""


class ReferenceLibrary:
    """A searchable index of reference images, created by `sr-index` or `build`. Thread-safe.

    Args:
        index: The path of the index file.

    Raises:
        NotFoundError: `index` does not exist.
        InputError: `index` is a directory, is corrupt, is not an index, or has a newer format.
    """

    def __init__(self, index: str | os.PathLike[str]) -> None:
        self.path = Path(index).expanduser()
        if self.path.is_dir():
            raise InputError(
                f"index={str(index)!r} is a directory; expected an index file. "
                "Create one with ReferenceLibrary.build(directory, 'photos.index')."
            )
        self._update_lock = threading.Lock()
        self._load_index()

    @classmethod
    def build(cls, folder: str | os.PathLike[str], index: str | os.PathLike[str]) -> Self:
        """Create or update an index, and open it. Waits for any other update of the same index.

        Args:
            folder: The directory of images. Subdirectories are included.
            index: The path of the index file.

        Returns:
            The library of `index`.

        Raises:
            NotFoundError: `folder` does not exist.
            InputError: `folder` has no images, or `index` is another kind of file or cannot be written.
        """
        update_index(Path(index).expanduser(), Path(folder).expanduser())
        return cls(index)

    def update(self, folder: str | os.PathLike[str]) -> IndexUpdate:
        """Index the new and modified images of a directory, and remove those that were deleted from it.

        Args:
            folder: The directory of images. Subdirectories are included.

        Returns:
            The counts `added`, `moved`, `removed` and `unchanged`, and the unreadable files as `skipped`.

        Raises:
            NotFoundError: `folder` does not exist.
            InputError: `folder` has no images, or the index cannot be written.
        """
        with self._update_lock:
            index_update = update_index(self.path, Path(folder).expanduser())
            self._load_index()
        return index_update

    def __len__(self) -> int:
        return self._image_count

    def find(self, query: Any, count: int = DEFAULT_RESULT_COUNT) -> list[Path]:
        """Search for images that show the scene of `query` at a higher resolution.

        Args:
            query: An RGB or grayscale array, a PIL image, or the path of an image file.
            count: The maximum number of results.

        Returns:
            The paths of the images that pass geometric verification, best first, without duplicates.

        Raises:
            NotFoundError: `query` is a path that does not exist, or the index was deleted.
            InputError: `query` is not a valid image, or the index cannot be read.
        """
        paths_by_checksum: dict[str, Path] = {}
        for _, path, checksum in sorted(self._score_candidates(query, count), key=lambda match: -match[0]):
            if len(paths_by_checksum) >= count:
                break
            if path.is_file():
                paths_by_checksum.setdefault(checksum, path)
            else:
                log.warning("%s was moved or deleted after indexing, and is skipped. Run sr-index again.", path)
        return list(paths_by_checksum.values())

    def _score_candidates(self, query: Any, count: int) -> list[tuple[float, Path, str]]:
        """Return the score, path and checksum of each candidate that has a valid homography."""
        luma = ReferenceImage(query).luma
        features = detect_input_features(luma)
        if not len(features.points):
            return []
        query_codes, matches = encode_descriptors(features.descriptors, self._projection), []
        with connect_to_index(self.path) as database:
            for image_id in self._inverted_index.find_candidates(query_codes, max(_MIN_CANDIDATE_COUNT, 2 * count)):
                row = database.execute(
                    "SELECT path, sha256, points, codes FROM photos JOIN features ON id = photo WHERE id = ?",
                    (image_id,),
                ).fetchone()
                if row is None:  # Removed after the index was loaded.
                    continue
                path, checksum, points, codes = row
                query_indices, reference_indices = match_codes(query_codes, parse_codes(codes))
                fits = estimate_homographies(
                    features.points[query_indices],
                    np.frombuffer(points, "<f4").reshape(-1, 2)[reference_indices],
                    max(luma.shape),
                    _MAX_HOMOGRAPHY_COUNT,
                    _MAX_RANSAC_ITERATIONS,
                )
                if fits and fits[0].scale_factor >= MIN_SCALE_FACTOR:
                    inlier_count = sum(fit.inlier_count for fit in fits)
                    score = inlier_count * min(fits[0].scale_factor, _MAX_USEFUL_SCALE_FACTOR) ** 2
                    matches.append((score, Path(os.fsdecode(path)), checksum))
        return matches

    def _load_index(self) -> None:
        with connect_to_index(self.path) as database:
            database.execute("BEGIN")  # The centroids and the cluster IDs must come from one snapshot.
            try:
                projection, centroids = read_codebook(database)
                inverted_index, image_count = InvertedIndex(centroids), 0
                cursor = database.execute("SELECT photo, codes, words FROM filed")
                while rows := cursor.fetchmany(_ROWS_PER_FETCH):
                    image_ids, codes, cluster_ids = zip(*rows, strict=True)
                    inverted_index.add_images(
                        image_ids, list(map(parse_codes, codes)), [np.frombuffer(data, "<u2") for data in cluster_ids]
                    )
                    image_count += len(rows)
            except (ValueError, TypeError) as error:
                raise InputError(f"{self.path} is corrupt ({error}). Create a new index with sr-index.") from error
        self._projection, self._inverted_index, self._image_count = projection, inverted_index, image_count
