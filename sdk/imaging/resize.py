"""MATLAB's bicubic `imresize`, which defines the input of every published super-resolution score."""

import math

import numpy as np


def resize_bicubic(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize a uint8 H×W or H×W×C image by `factor`: antialiased, height first, and rounded after each pass."""
    for axis in (0, 1):
        image = _resize_rows(image.swapaxes(0, axis), factor).swapaxes(0, axis)
    return np.ascontiguousarray(image)


def crop_to_multiple(image: np.ndarray, multiple: int) -> np.ndarray:
    """Return a view of the top left of `image` whose height and width are multiples of `multiple`."""
    height, width = (length - length % multiple for length in image.shape[:2])
    return image[:height, :width]


def make_lr_hr_pair(image: np.ndarray, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the downsampled input, and the ground truth: `image` cropped to a multiple of `scale`."""
    ground_truth = crop_to_multiple(image, scale)
    return resize_bicubic(ground_truth, 1 / scale), ground_truth


def downsample_plane(plane: np.ndarray, scale: int) -> np.ndarray:
    """Downsample a float32 plane whose dimensions are multiples of `scale`, like `resize_bicubic` but unrounded."""
    import cv2

    anchor = 2 * scale - (scale + 1) // 2
    taps = (compute_cubic_kernel((np.arange(4 * scale) - anchor - (scale - 1) / 2) / scale) / scale).astype(np.float32)
    rows = cv2.filter2D(plane, -1, taps[:, None], anchor=(0, anchor), borderType=cv2.BORDER_REFLECT)[::scale]
    return cv2.filter2D(rows, -1, taps[None], anchor=(anchor, 0), borderType=cv2.BORDER_REFLECT)[:, ::scale].copy()


def compute_cubic_weights(scale: int) -> np.ndarray:
    """Return the `scale`×5 upsampling weights: for each output phase, those of the five nearest input pixels."""
    return compute_cubic_kernel((np.arange(scale)[:, None] + 0.5) / scale - 0.5 - np.arange(-2, 3))


def compute_cubic_kernel(distance: np.ndarray) -> np.ndarray:
    """Evaluate Keys' cubic kernel, with a = −0.5."""
    x = np.abs(distance)
    return (1.5 * x**3 - 2.5 * x**2 + 1) * (x <= 1) + (-0.5 * x**3 + 2.5 * x**2 - 4 * x + 2) * ((x > 1) & (x <= 2))


def _resize_rows(image: np.ndarray, factor: float) -> np.ndarray:
    row_count = len(image)
    kernel_scale = min(factor, 1.0)
    # Positions count from 1 as in MATLAB, so that exact ties round the same way.
    centers = np.arange(1, math.ceil(row_count * factor - 1e-9) + 1) / factor + 0.5 * (1 - 1 / factor)
    taps = np.floor(centers - 2 / kernel_scale)[:, None] + np.arange(math.ceil(4 / kernel_scale) + 2)
    weights = kernel_scale * compute_cubic_kernel(kernel_scale * (centers[:, None] - taps))
    weights /= weights.sum(axis=1, keepdims=True)
    mirrored = np.concatenate([np.arange(row_count), np.arange(row_count)[::-1]])
    source_rows = mirrored[(taps.astype(int) - 1) % (2 * row_count)]

    flat = image.reshape(row_count, -1)
    result = np.empty((len(centers), flat.shape[1]), np.uint8)
    for row, (indices, row_weights) in enumerate(zip(source_rows, weights, strict=True)):
        result[row] = np.clip((flat[indices] * row_weights[:, None]).sum(axis=0) + 0.5, 0, 255)
    return result.reshape(len(centers), *image.shape[1:])
