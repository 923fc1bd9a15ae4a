"""Filters in the order in which the kernels read them."""

import numpy as np

from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.workspace import copy_aligned

INTEGER_GAIN = 64
"""The factor by which the integer Winograd kernel's result exceeds the convolution."""

_FILTER_TRANSFORMS = {
    4: (24, [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]),
    6: (180, [[180, 0, 0], [-40, -40, -40], [-40, 40, -40], [2, 4, 8], [2, -4, 8], [4, 2, 1], [4, -2, 1], [0, 0, 180]]),
}
"""The denominator and the numerators of G, by tile size. For size 4, the last row is divided by 4."""


def fits_integer_kernel(filters: np.ndarray) -> bool:
    """Return whether no uint8 input can overflow the integer kernel with these int8 `filters`."""
    weights = filters.reshape(len(filters), -1).astype(np.int32)
    max_sum = max(weights.clip(min=0).sum(axis=1).max(), -weights.clip(max=0).sum(axis=1).min())
    return bool(255 * INTEGER_GAIN * max_sum < 2**31)


def pack_winograd_filters(filters: np.ndarray, target: InstructionSet) -> np.ndarray:
    """Return O×I×3×3 `filters` as position × panel × step × output channel; int8 ones with two channels a step."""
    output_count, input_count = filters.shape[:2]
    denominator, numerators = _FILTER_TRANSFORMS[target.tile_size]
    transform = np.array(numerators, float)
    # einsum, not matmul: BLAS would leave threads spinning beside the first run.
    columns = np.einsum("ay,yxn->axn", transform, filters.transpose(2, 3, 1, 0).reshape(3, 3, -1).astype(float))
    transformed = np.einsum("bx,axn->abn", transform, columns)
    matrices = transformed.reshape(-1, input_count, output_count)
    if filters.dtype != np.int8:
        return _pack_panels((matrices / denominator**2).astype(np.float32), target, is_integer=False)
    words = np.pad(matrices.astype(np.int16), [(0, 0), (0, input_count % 2), (0, 0)])
    pairs = np.stack([words[:, 0::2], words[:, 1::2]], axis=-1).view(np.int32)[..., 0]
    return _pack_panels(pairs, target, is_integer=True)


def pack_direct_filters(filters: np.ndarray, target: InstructionSet) -> tuple[np.ndarray, np.ndarray]:
    """Return the taps of O×I×H×W `filters` that are not all zero, as (row, column, channel), and their weights."""
    weights = filters.transpose(2, 3, 1, 0).astype(np.float32)
    is_used = weights.any(axis=-1)
    is_used.flat[0] |= not is_used.any()
    return np.argwhere(is_used), _pack_panels(weights[is_used][None], target, is_integer=False)


def _pack_panels(matrices: np.ndarray, target: InstructionSet, *, is_integer: bool) -> np.ndarray:
    """Split the columns of each matrix into panels as wide as the register blocking."""
    matrix_count, row_count, column_count = matrices.shape
    vector_count = target.count_vectors(column_count)
    panel_width = target.get_blocking(vector_count, is_integer=is_integer)[1] * target.lane_count
    padded = np.pad(matrices, [(0, 0), (0, 0), (0, vector_count * target.lane_count - column_count)])
    return copy_aligned(padded.reshape(matrix_count, row_count, -1, panel_width).swapaxes(1, 2))
