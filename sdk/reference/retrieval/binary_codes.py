"""Binary codes of feature descriptors, and an inverted index that searches millions of them."""

import math
from collections.abc import Sequence

import faiss
import numpy as np

CODE_BITS = 256
CODE_BYTES = CODE_BITS // 8
MAX_INDEXED_FEATURES = 500
"""Only the strongest features of each image enter the inverted index."""
TRAINING_CODES_PER_CLUSTER = 48

_NEIGHBOR_COUNT, _PROBE_COUNT = 24, 12
_VOTE_BANDWIDTH_BITS = 40.0
_MAX_DISTANCE_RATIO = 0.85


def create_projection() -> np.ndarray:
    """Return a 128×256 random projection. Orthogonal blocks preserve distances better than independent columns."""
    rng = np.random.default_rng(0)
    return np.hstack([np.linalg.qr(rng.standard_normal((128, 128)))[0] for _ in range(CODE_BITS // 128)]).astype("<f4")


def encode_descriptors(descriptors: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Return the N×32 packed sign bits of the centered and projected N×128 `descriptors`."""
    return np.packbits((descriptors - descriptors.mean(axis=1, keepdims=True)) @ projection > 0, axis=1)


def parse_codes(data: bytes) -> np.ndarray:
    """Return a read-only N×32 view of the codes in `data`."""
    return np.frombuffer(data, np.uint8).reshape(-1, CODE_BYTES)


def compute_cluster_count(code_count: int) -> int:
    """Return the square root rounded down to a power of two, so that retraining needs a fourfold growth."""
    return 2 ** int(math.log2(max(1, math.isqrt(code_count))))


def train_centroids(codes: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the binarized k-means centroids of `codes`."""
    kmeans = faiss.Kmeans(CODE_BITS, cluster_count, niter=8, min_points_per_centroid=1)
    kmeans.train(np.unpackbits(codes, axis=1).astype(np.float32))
    return np.packbits(kmeans.centroids > 0.5, axis=1)


def assign_clusters(codes: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the index of the nearest centroid of each code, by Hamming distance."""
    return faiss.knn_hamming(codes, centroids, 1)[1][:, 0].astype("<u2")


def match_codes(query_codes: np.ndarray, reference_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the query and reference indices of the pairs that pass the ratio test. No index repeats."""
    distances, nearest = faiss.knn_hamming(query_codes, reference_codes, 2)
    query_indices = np.flatnonzero(distances[:, 0] < _MAX_DISTANCE_RATIO * distances[:, 1])
    query_indices = query_indices[np.argsort(distances[query_indices, 0], kind="stable")]
    reference_indices, first_occurrences = np.unique(nearest[query_indices, 0], return_index=True)
    return query_indices[first_occurrences], reference_indices


class InvertedIndex:
    """An inverted file of codes, each labeled with the ID of its image."""

    def __init__(self, centroids: np.ndarray) -> None:
        self._quantizer = faiss.IndexBinaryFlat(CODE_BITS)
        self._quantizer.add(centroids)
        self._index = faiss.IndexBinaryIVF(self._quantizer, CODE_BITS, len(centroids))
        self._index.nprobe = _PROBE_COUNT

    def add_images(
        self, image_ids: Sequence[int], codes: Sequence[np.ndarray], cluster_ids: Sequence[np.ndarray]
    ) -> None:
        """Add the codes of each image to their clusters. Raises `ValueError` if `cluster_ids` do not fit `codes`."""
        labels = np.repeat(np.array(image_ids, np.int64), [len(image_codes) for image_codes in codes])
        all_codes, all_cluster_ids = np.concatenate(codes), np.concatenate(cluster_ids).astype(np.int64)
        if len(all_cluster_ids) != len(labels) or all_cluster_ids.max(initial=0) >= self._index.nlist:
            raise ValueError(f"expected one cluster ID below {self._index.nlist} for each of {len(labels)} codes")
        self._index.add_core(len(labels), *map(faiss.swig_ptr, (all_codes, labels, all_cluster_ids)))

    def find_candidates(self, codes: np.ndarray, count: int) -> list[int]:
        """Return up to `count` image IDs, by descending votes. Each code votes once for each image near it."""
        distances, image_ids = self._index.search(codes, _NEIGHBOR_COUNT)
        is_valid = image_ids >= 0
        exponents = np.square(distances / _VOTE_BANDWIDTH_BITS, where=is_valid, out=np.zeros(is_valid.shape))
        similarities = np.exp(-exponents) * is_valid
        # The margin over the last neighbor discounts repeated patterns, which are similar to many images.
        votes = np.square(similarities - similarities[:, -1:])
        pair_keys = np.arange(len(codes))[:, None] * (image_ids.max() + 2) + image_ids
        _, vote_indices = np.unique(pair_keys, return_index=True)
        vote_indices = vote_indices[is_valid.ravel()[vote_indices]]
        candidate_ids, candidate_indices = np.unique(image_ids.ravel()[vote_indices], return_inverse=True)
        totals = np.bincount(candidate_indices, votes.ravel()[vote_indices])
        return candidate_ids[np.argsort(-totals, kind="stable")[:count]].tolist()
