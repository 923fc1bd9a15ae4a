"""Detection and matching of RootSIFT features."""

from dataclasses import dataclass

import cv2
import numpy as np

DEFAULT_SIDE_LENGTH = 512
"""Features are detected at about the size of an input, which has no counterpart of finer ones."""

_MAX_FEATURE_COUNT = 2000
_CONTRAST_THRESHOLD = 0.02
_MIN_SIDE_LENGTH = 16
_MAX_DISTANCE_RATIO = 0.85


@dataclass(frozen=True)
class Features:
    """The keypoints of an image, by descending response."""

    points: np.ndarray
    """N×2: x and y at the image's original size."""
    descriptors: np.ndarray
    """N×128 RootSIFT, of unit length."""


def detect_features(luma: np.ndarray, side_length: int = DEFAULT_SIDE_LENGTH) -> Features:
    """Detect features in uint8 `luma`, contrast-stretched and with its longer dimension resized to `side_length`."""
    scale_factor = side_length / max(luma.shape)
    size = [max(_MIN_SIDE_LENGTH, round(length * scale_factor)) for length in luma.shape[::-1]]
    resized = cv2.resize(luma, size, interpolation=cv2.INTER_AREA if scale_factor < 1 else cv2.INTER_LANCZOS4)
    if scale_factor > 1.5:  # An unsharp mask matches the sharpness of a reference that is downsampled to this size.
        resized = cv2.addWeighted(resized, 1.5, cv2.GaussianBlur(resized, (0, 0), scale_factor / 2), -0.5, 0)
    low, high = np.percentile(resized[::4, ::4], (0.5, 99.5))
    gain = 255 / max(high - low, 16)
    stretched = cv2.addWeighted(resized, gain, resized, 0, -gain * low)
    sift = cv2.SIFT.create(_MAX_FEATURE_COUNT, 3, _CONTRAST_THRESHOLD, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(stretched, None)
    if not keypoints:
        return Features(np.empty((0, 2), np.float32), np.empty((0, 128), np.float32))
    order = sorted(range(len(keypoints)), key=lambda i: (-keypoints[i].response, keypoints[i].pt, keypoints[i].angle))
    points = (np.array([keypoints[i].pt for i in order]) + 0.5) * np.divide(luma.shape[::-1], size) - 0.5
    descriptors = np.asarray(descriptors)[order]
    return Features(points.astype(np.float32), np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + 1e-6)))


def detect_input_features(luma: np.ndarray) -> Features:
    """Detect features in a low-resolution input. It is upsampled by up to 2, as it has detail at the pixel pitch."""
    return detect_features(luma, min(2 * max(luma.shape), DEFAULT_SIDE_LENGTH))


def match_features(query: Features, reference: Features) -> tuple[np.ndarray, np.ndarray]:
    """Return the query and reference points that are mutual nearest neighbors and pass the ratio test."""
    if not len(query.points) or len(reference.points) < 2:
        return query.points[:0], reference.points[:0]
    distances = 1 - query.descriptors @ reference.descriptors.T
    rows, nearest = np.arange(len(distances)), distances.argmin(axis=1)
    min_distances = distances[rows, nearest]
    is_mutual = distances.min(axis=0)[nearest] == min_distances
    distances[rows, nearest] = np.inf
    is_match = is_mutual & (min_distances < _MAX_DISTANCE_RATIO**2 * distances.min(axis=1))
    return query.points[is_match], reference.points[nearest[is_match]]
