"""Global alignment: a homography from the input to a reference for each plane of the scene."""

from dataclasses import dataclass

import cv2
import numpy as np

from sdk.reference.features import DEFAULT_SIDE_LENGTH

MIN_SCALE_FACTOR = 1.15
"""A reference with a lower resolution than this, relative to the input, has no detail to add."""

_MIN_INLIER_COUNT = 9
_REPROJECTION_THRESHOLD = 3.0
"""In pixels, at the size at which features are detected."""
_MAX_ANISOTROPY = 5.0


@dataclass(frozen=True)
class HomographyFit:
    """A homography from the input to a reference, and its support."""

    homography: np.ndarray
    inlier_count: int
    scale_factor: float
    """The linear resolution of the reference, relative to the input."""


def transform_points(points: np.ndarray, homography: np.ndarray) -> np.ndarray:
    """Apply `homography` to an array whose last axis is x and y."""
    return cv2.perspectiveTransform(points.reshape(1, -1, 2), homography).reshape(points.shape)


def estimate_homographies(
    query_points: np.ndarray,
    reference_points: np.ndarray,
    side_length: int,
    max_count: int = 1,
    max_iterations: int = 5000,
) -> list[HomographyFit]:
    """Fit up to `max_count` homographies by sequential RANSAC. `side_length` is the input's longer dimension."""
    fits: list[HomographyFit] = []
    threshold = _REPROJECTION_THRESHOLD * max(0.5, side_length / DEFAULT_SIDE_LENGTH)
    while len(fits) < max_count and len(query_points) >= _MIN_INLIER_COUNT:
        # The inverse is fitted, so that the threshold is in input pixels at any size of the reference.
        inverse, mask = cv2.findHomography(
            reference_points, query_points, cv2.USAC_ACCURATE, threshold, None, max_iterations, 0.999
        )
        if inverse is None:
            break
        is_inlier = mask.ravel() > 0
        if not (fit := _validate_homography(np.linalg.pinv(inverse), query_points[is_inlier])):
            break
        fits.append(fit)
        query_points, reference_points = query_points[~is_inlier], reference_points[~is_inlier]
    return fits


def _validate_homography(homography: np.ndarray, inliers: np.ndarray) -> HomographyFit | None:
    """Return `None` for the signs of a spurious fit: few distinct inliers, a reflection, or extreme distortion."""
    inlier_count = len(np.unique(inliers.round(), axis=0))
    if inlier_count < _MIN_INLIER_COUNT:
        return None
    triangles = transform_points(inliers[:, None] + np.array([[0, 0], [1, 0], [0, 1]], np.float64), homography)
    jacobians = triangles[:, 1:] - triangles[:, :1]
    determinants, singular_values = np.linalg.det(jacobians), np.linalg.svd(jacobians, compute_uv=False)
    if determinants.min() <= 0 or singular_values.max() > _MAX_ANISOTROPY**2 * singular_values.min():
        return None
    if np.median(singular_values[:, 0] / singular_values[:, 1]) > _MAX_ANISOTROPY:
        return None
    return HomographyFit(homography, inlier_count, float(np.sqrt(np.median(determinants))))
