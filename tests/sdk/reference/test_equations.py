"""DHN's equations against slow, literal implementations."""

from itertools import product

import cv2
import numpy as np
import pytest

from sdk.imaging.resize import downsample_plane, resize_bicubic
from sdk.reference.alignment import patch_matching
from sdk.reference.alignment.photometric import match_illumination_globally
from sdk.reference.transfer.fusion import fuse_residuals


def compute_gmse_literally(query, reference, query_offset, reference_offset, size):
    def extract_patch(plane, top, left):
        padded = np.pad(plane, (0, 1), mode="edge").astype(np.float64)
        patch, below_patch, right_patch = (
            padded[top + v :, left + u :][:size, :size] for v, u in ((0, 0), (1, 0), (0, 1))
        )
        return patch - patch.mean(), np.stack([below_patch - patch, right_patch - patch])

    (p, dp), (q, dq) = extract_patch(query, *query_offset), extract_patch(reference, *reference_offset)
    return (((p - q) ** 2).sum() + 10 * ((dp - dq) ** 2).sum()) / size**2


def search_literally(query, reference, center, size):
    max_offset = np.subtract(query.shape, size)
    best = query_offset = tuple(np.clip(np.subtract(center, size // 2), 0, max_offset))
    stride = size // 3
    for offsets in ([k * stride for k in range(-9, 10) if abs(k * stride) <= size], range(1 - stride, stride)):
        candidates = [(best[0] + v, best[1] + u) for v, u in product(offsets, repeat=2)]
        candidates = [candidate for candidate in candidates if min(candidate) >= 0 and (candidate <= max_offset).all()]
        best = min(
            candidates, key=lambda candidate: compute_gmse_literally(query, reference, query_offset, candidate, size)
        )
    return query_offset, best, size, compute_gmse_literally(query, reference, query_offset, best, size)


def test_patch_matching_equals_equations_4_to_6(rng):
    query = cv2.GaussianBlur(rng.random((26, 44), np.float32), (0, 0), 1.5) * 600
    reference = np.roll(query, (1, -2), (0, 1)) + rng.normal(0, 1, query.shape) * np.arange(44) / 6 + 20
    detail, valid_mask = rng.normal(size=query.shape), np.ones(query.shape, bool)
    valid_mask[:, :4] = False
    numerator, denominator, sizes = np.zeros(query.shape), np.zeros(query.shape), set()
    for center in product(range(0, 26, 4), range(4, 44, 4)):
        min_gmse = search_literally(query, reference, center, 21)[3]
        size = 21 if min_gmse <= 200 else 17 if min_gmse <= 500 else 13 if min_gmse <= 800 else 9
        (top, left), (y, x), _, distance = search_literally(query, reference, center, size)
        numerator[top : top + size, left : left + size] += np.exp(-distance / 100) * detail[y : y + size, x : x + size]
        denominator[top : top + size, left : left + size] += np.exp(-distance / 100)
        sizes.add(size)
    assert sizes == {21, 17, 13, 9}
    actual = patch_matching.accumulate_patches(patch_matching.match_patches(query, reference, valid_mask), detail)
    np.testing.assert_allclose(actual, (numerator, denominator), rtol=1e-3, atol=1e-4)


def test_match_illumination_globally_equals_equation_3(rng):
    query, reference = rng.random((9, 9)), 3 * rng.random((9, 9)) + 2
    gain, offset = match_illumination_globally(reference, query, np.ones((9, 9), bool))
    expected = (reference - reference.mean()) * query.std() / reference.std() + query.mean()
    np.testing.assert_allclose(gain * reference + offset, expected, atol=1e-5)


def test_fuse_residuals_weights_by_odds(rng):
    estimates, confidences = rng.normal(size=(3, 5)), rng.uniform(0, 0.9, (3, 5))
    odds = 0.7 * confidences / (1 - confidences)
    detail, weights = fuse_residuals(list(zip(confidences * estimates, confidences, strict=True)), 0.7)
    np.testing.assert_allclose(detail, (odds * estimates).sum(0) / (1 + odds.sum(0)))
    np.testing.assert_allclose(weights, odds / (1 + odds.sum(0)))


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_downsample_plane_matches_resize_bicubic(rng, scale):
    query = rng.integers(60, 200, (24, 36), np.uint8)
    assert np.abs(downsample_plane(query.astype(np.float32), scale) - resize_bicubic(query, 1 / scale)).max() < 1
