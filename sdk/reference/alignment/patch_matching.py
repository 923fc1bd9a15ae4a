"""The published patch matching and fusion: equations 4 to 6 of DHN, on luma in [0, 255]."""

import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

_QUERY_STRIDE = 4
_PATCH_SIZES = (21, 17, 13, 9)
_GMSE_THRESHOLDS = (200.0, 500.0, 800.0)
_RHO = 10.0
_TEMPERATURE = 100.0
_IS_LUMA_CHANNEL = (np.arange(3 * _PATCH_SIZES[0]) % 3 == 0).astype(np.float32)


def match_patches(query: np.ndarray, reference: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return, for the patch at every fourth pixel: its top and left, those of its match, their size, and their GMSE.

    The size is 0 outside `valid_mask`, and everywhere if `query` is smaller than a patch.
    """
    query_stack, reference_stack = _stack_gradients(query), _stack_gradients(reference)
    matches = np.zeros((*valid_mask[::_QUERY_STRIDE, ::_QUERY_STRIDE].shape, 6))

    def match_row(row: int) -> None:
        _match_row(query_stack, reference_stack, valid_mask, row, matches[row])

    if min(query.shape) >= _PATCH_SIZES[0]:
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            list(executor.map(match_row, range(len(matches))))
    return matches


@numba.njit(cache=True, nogil=True)
def accumulate_patches(matches: np.ndarray, detail: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one reference's terms of the numerator and the denominator of equation 6."""
    numerator, denominator = np.zeros(detail.shape), np.zeros(detail.shape)
    for match in matches.reshape(-1, 6):
        top, left, reference_top, reference_left, size = [int(value) for value in match[:5]]
        weight = np.exp(-match[5] / _TEMPERATURE)
        for y in range(size):
            for x in range(size):
                numerator[top + y, left + x] += weight * detail[reference_top + y, reference_left + x]
                denominator[top + y, left + x] += weight
    return numerator, denominator


def _stack_gradients(plane: np.ndarray) -> np.ndarray:
    """Return the plane and its two gradients as H×W×3, weighted so that equation 4 is one squared distance."""
    gradients = [np.sqrt(_RHO) * np.diff(plane, axis=axis, append=plane.take([-1], axis)) for axis in (0, 1)]
    return np.array([plane, *gradients], np.float32).transpose(1, 2, 0).copy()


@numba.njit(cache=True, nogil=True, fastmath=True)
def _compute_gmse(query: np.ndarray, reference: np.ndarray, top: int, left: int, y: int, x: int, size: int) -> float:
    """Equation 4, per pixel. Removing both means subtracts their squared difference from the sum."""
    squared_sum, luma_sum = np.float32(0), np.float32(0)
    for row in range(size):
        a, b = query[top + row, left : left + size].ravel(), reference[y + row, x : x + size].ravel()
        for i in range(len(a)):
            squared_sum += (a[i] - b[i]) ** 2
            luma_sum += (a[i] - b[i]) * _IS_LUMA_CHANNEL[i]
    return float(squared_sum - luma_sum * luma_sum / size**2) / size**2


@numba.njit(cache=True, nogil=True)
def _find_best_match(
    query: np.ndarray, reference: np.ndarray, y: int, x: int, size: int
) -> tuple[int, int, int, int, int, float]:
    """Search a window of three patch sizes at a stride of a third of one, then every pixel around the best match."""
    max_top, max_left = query.shape[0] - size, query.shape[1] - size
    top, left = min(max(y - size // 2, 0), max_top), min(max(x - size // 2, 0), max_left)
    min_gmse, best_y, best_x = np.inf, top, left
    coarse_stride = size // 3
    for stride, radius in ((coarse_stride, size // coarse_stride * coarse_stride), (1, coarse_stride - 1)):
        center_y, center_x = best_y, best_x
        for v in range(center_y - radius, center_y + radius + 1, stride):
            for u in range(center_x - radius, center_x + radius + 1, stride):
                if 0 <= v <= max_top and 0 <= u <= max_left:
                    gmse = _compute_gmse(query, reference, top, left, v, u, size)
                    if gmse < min_gmse:
                        min_gmse, best_y, best_x = gmse, v, u
    return top, left, best_y, best_x, size, min_gmse


@numba.njit(cache=True, nogil=True)
def _match_row(query: np.ndarray, reference: np.ndarray, valid_mask: np.ndarray, row: int, matches: np.ndarray) -> None:
    for column in range(len(matches)):
        y, x = row * _QUERY_STRIDE, column * _QUERY_STRIDE
        if valid_mask[y, x]:
            match = _find_best_match(query, reference, y, x, _PATCH_SIZES[0])
            size_index = sum([match[5] > threshold for threshold in _GMSE_THRESHOLDS])  # Equation 5.
            if size_index:
                match = _find_best_match(query, reference, y, x, _PATCH_SIZES[size_index])
            top, left, v, u, size, gmse = match
            matches[column] = np.array([top, left, v, u, size, gmse])
