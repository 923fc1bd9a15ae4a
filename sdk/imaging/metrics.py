"""Metrics of a uint8 RGB result against its ground truth. PSNR and SSIM follow the super-resolution papers."""

import cv2
import numpy as np

MAX_PSNR = 100.0
"""The PSNR of identical images, which keeps means finite."""

_SSIM_WINDOW_SIZE = 11
_JPEG_BLOCK_SIZE = 8
_STATIC_WINDOW_SIZE, _MAX_STATIC_DIFFERENCE = 15, 2


def rgb_to_luma(image: np.ndarray, border: int = 0) -> np.ndarray:
    """Return the unrounded BT.601 limited-range luma, with `border` pixels cropped from each edge."""
    height, width = image.shape[:2]
    return image[border : height - border, border : width - border] @ np.array([65.481, 128.553, 24.966]) / 255 + 16


def mse_to_psnr(mean_squared_error: float, peak: float) -> float:
    """Return the PSNR in decibels, at most `MAX_PSNR`."""
    return min(MAX_PSNR, float(10 * np.log10(peak**2 / max(mean_squared_error, 1e-30))))


def compute_psnr(result: np.ndarray, ground_truth: np.ndarray, border: int) -> float:
    """Return the PSNR of the luma, without `border` pixels at each edge."""
    return mse_to_psnr(float(np.mean((rgb_to_luma(result, border) - rgb_to_luma(ground_truth, border)) ** 2)), 255)


def compute_ssim(result: np.ndarray, ground_truth: np.ndarray, border: int) -> float:
    """Return the SSIM (Wang et al., 2004) of the luma: an 11×11 Gaussian window of σ 1.5, without padding."""
    radius = _SSIM_WINDOW_SIZE // 2

    def compute_local_mean(plane: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(plane, (_SSIM_WINDOW_SIZE, _SSIM_WINDOW_SIZE), 1.5)[radius:-radius, radius:-radius]

    x, y = rgb_to_luma(result, border), rgb_to_luma(ground_truth, border)
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    numerator = (2 * product + c1) * (2 * (compute_local_mean(x * y) - product) + c2)
    return float(np.mean(numerator / ((squares + c1) * (compute_local_mean(x * x + y * y) - squares + c2))))


def compute_laplacian_ratio(result: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the standard deviation of the Laplacian, relative to that of the ground truth."""
    actual, expected = (
        float(cv2.Laplacian(_convert_to_gray(image), cv2.CV_32F).std()) + 1e-6 for image in (result, ground_truth)
    )
    return actual / expected


def measure_edge_sharpness(result: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the gradient along the ground truth's, on its strongest 5% of edges, as a fraction of it.

    The ground truth scores 1, and an uncorrelated pattern adds nothing.
    """
    actual, expected = (
        np.stack([cv2.Sobel(gray, -1, 1, 0), cv2.Sobel(gray, -1, 0, 1)])
        for gray in map(_convert_to_gray, (result, ground_truth))
    )
    energy = np.square(expected).sum(axis=0)
    is_edge = energy >= np.quantile(energy, 0.95)
    return float(((actual * expected).sum(axis=0)[is_edge].sum() + 1e-6) / (energy[is_edge].sum() + 1e-6))


def measure_excess_detail(result: np.ndarray, ground_truth: np.ndarray) -> float:
    """Return the amplitude at the pixel pitch beyond the ground truth's own, in code values, over 8×8 blocks.

    Speckle and weave raise it; blur does not.
    """

    def compute_block_rms(image: np.ndarray) -> np.ndarray:
        gray = _convert_to_gray(image)
        energy = np.square(gray - cv2.GaussianBlur(gray, (3, 3), 0))
        return np.sqrt(cv2.resize(energy, None, fx=1 / 8, fy=1 / 8, interpolation=cv2.INTER_AREA))

    return float(np.maximum(compute_block_rms(result) - compute_block_rms(ground_truth), 0).mean())


def measure_checkerboard(result: np.ndarray, scale: int) -> float:
    """Return the amplitude, in code values, of a pattern whose period is `scale` pixels."""
    gray = _convert_to_gray(result)
    highpass = gray - cv2.blur(gray, (scale, scale))
    return float(np.std([highpass[y::scale, x::scale].mean() for y in range(scale) for x in range(scale)]))


def measure_blockiness(result: np.ndarray, scale: int) -> float:
    """Return the mean gradient across the borders of the input's JPEG blocks, over that elsewhere. 1 is no blocking."""
    gray, block_size = _convert_to_gray(result), _JPEG_BLOCK_SIZE * scale
    gradients = np.concatenate([np.abs(np.diff(plane)).mean(axis=0) for plane in (gray, gray.T)])
    positions = np.concatenate([np.arange(1, length) for length in gray.shape[::-1]])
    is_border = (positions + scale // 2) % block_size <= 2 * (scale // 2)
    return float((gradients[is_border].mean() + 1e-6) / (gradients[~is_border].mean() + 1e-6))


def compute_frame_difference(previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return the absolute change of each pixel's gray value, in code values."""
    return np.abs(_convert_to_gray(current) - _convert_to_gray(previous))


def compute_static_mask(previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels whose neighborhood changes by no more than sensor noise does."""
    window = np.ones((_STATIC_WINDOW_SIZE, _STATIC_WINDOW_SIZE), np.uint8)
    return cv2.dilate(compute_frame_difference(previous, current), window) <= _MAX_STATIC_DIFFERENCE


def _convert_to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)
