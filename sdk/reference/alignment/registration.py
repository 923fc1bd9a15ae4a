"""Registers a reference image with the input by its features, or rejects it."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from sdk.reference.features import DEFAULT_SIDE_LENGTH, Features, match_features
from sdk.reference.homography import MIN_SCALE_FACTOR, HomographyFit, estimate_homographies
from sdk.reference.image import ReferenceImage

_MAX_HOMOGRAPHY_COUNT = 3
_SUFFICIENT_INLIER_COUNT = 30
_MAX_SAMPLING_RATIO = 1.3
"""Reference pixels per output pixel, along a line. A higher ratio would alias in the warp."""


@dataclass
class ReferenceReport:
    """How one reference image was aligned and used."""

    path: Path | None
    """`None` for an array or a PIL image."""
    dropped: str | None = None
    """The reason why it was not used."""
    matches: int = 0
    """The number of inliers of `homography`."""
    homography: np.ndarray | None = None
    """Maps x and y in the input to those in the reference, after its EXIF orientation is applied."""
    aligned: np.ndarray | None = None
    """Its uint8 luma, warped onto the result, and 0 where it does not cover the result."""
    share: np.ndarray | None = None
    """Its weight in the fused detail at each input pixel, from 0 to 1."""

    @property
    def used(self) -> bool:
        """Whether it contributed to the result."""
        return self.dropped is None


@dataclass(frozen=True)
class RegisteredReference:
    """A reference's luma, downsampled if necessary, and the homographies from the input to that."""

    luma: np.ndarray
    homographies: list[np.ndarray]


def register_reference(
    reference: ReferenceImage, input_features: Features, input_size: tuple[int, int], scale: int
) -> tuple[ReferenceReport, RegisteredReference | None]:
    """Return a report, and the registered reference unless it is rejected."""

    def fit_homographies(side_length: int) -> list[HomographyFit]:
        points = match_features(input_features, reference.get_features(side_length))
        return estimate_homographies(*points, max(input_size), _MAX_HOMOGRAPHY_COUNT)

    luma, fits = reference.luma, fit_homographies(DEFAULT_SIDE_LENGTH)
    if _count_inliers(fits) < _SUFFICIENT_INLIER_COUNT and max(luma.shape) > DEFAULT_SIDE_LENGTH:
        # Finer features match an input that covers a small part of the reference.
        fits = max(fits, fit_homographies(min(2 * DEFAULT_SIDE_LENGTH, max(luma.shape))), key=_count_inliers)
    if not fits:
        return ReferenceReport(reference.path, "It does not match: too few of its features fit a homography."), None
    best_fit = fits[0]
    report = ReferenceReport(reference.path, None, best_fit.inlier_count, best_fit.homography)
    if best_fit.scale_factor < MIN_SCALE_FACTOR:
        report.dropped = (
            f"It has no more detail than the input: it has {best_fit.scale_factor:.2f} times the resolution, "
            f"and needs {MIN_SCALE_FACTOR}."
        )
        return report, None

    resize_matrix = np.eye(3)
    if (factor := _MAX_SAMPLING_RATIO * scale / best_fit.scale_factor) < 1:
        size = [max(1, round(factor * length)) for length in luma.shape[::-1]]
        luma = cv2.resize(luma, size, interpolation=cv2.INTER_AREA)
        scale_y, scale_x = np.divide(luma.shape, reference.luma.shape)
        resize_matrix = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])
    return report, RegisteredReference(luma, [resize_matrix @ fit.homography for fit in fits])


def _count_inliers(fits: list[HomographyFit]) -> int:
    return sum(fit.inlier_count for fit in fits)
