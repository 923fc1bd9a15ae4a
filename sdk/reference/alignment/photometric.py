"""Matches the brightness and contrast of a reference to the input. All planes are float32 luma in [0, 1]."""

import cv2
import numpy as np

from sdk.imaging.resize import downsample_plane

_MEAN_SIGMA, _VARIANCE_SIGMA = 2.0, 4.0
"""Of the Gaussian windows of the local statistics, in input pixels."""
_MIN_VARIANCE = (1 / 255) ** 2
_GAIN_RANGE = (0.2, 5.0)


def blur_plane(plane: np.ndarray, sigma: float) -> np.ndarray:
    """Apply a Gaussian filter that is truncated at 2.5 `sigma`."""
    kernel_size = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(plane, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REFLECT)


def upsample_plane(plane: np.ndarray, scale: int, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
    """Resize by `scale` with an OpenCV filter."""
    return cv2.resize(plane, None, fx=scale, fy=scale, interpolation=interpolation)


def compute_contrast_gain(target: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the local gain that gives `reference` the variance of `target`. Both have a local mean of zero."""
    target_variance, reference_variance = (
        blur_plane(plane * plane, _VARIANCE_SIGMA) + _MIN_VARIANCE for plane in (target, reference)
    )
    return np.clip(np.sqrt(target_variance / reference_variance), *_GAIN_RANGE)


def match_illumination(reference: np.ndarray, low_resolution: np.ndarray, scale: int) -> np.ndarray:
    """Return the aligned `reference` with the local mean and variance of `low_resolution`, which handles shadows."""
    downsampled = downsample_plane(reference, scale)
    target_mean, reference_mean = blur_plane(low_resolution, _MEAN_SIGMA), blur_plane(downsampled, _MEAN_SIGMA)
    gain = compute_contrast_gain(low_resolution - target_mean, downsampled - reference_mean)
    offset = target_mean - gain * reference_mean
    return reference * upsample_plane(gain, scale) + upsample_plane(offset, scale, cv2.INTER_CUBIC)


def match_illumination_globally(
    reference: np.ndarray, target: np.ndarray, valid_mask: np.ndarray
) -> tuple[float, float]:
    """Return the gain and the offset of equation 3 of DHN, over the pixels in `valid_mask`."""
    reference_values, target_values = reference[valid_mask], target[valid_mask]
    gain = float(target_values.std() / (reference_values.std() + 1e-6))
    return gain, float(target_values.mean() - gain * reference_values.mean())
