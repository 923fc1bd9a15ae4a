"""Statistics of the inputs of convolutions, and the two methods that use them to reduce the INT8 error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper

from engines.backends.openvino import OpenVinoBackend
from engines.graph.proto import set_repeated_field

_MAX_WINDOW_ELEMENTS = 1200
"""Of one filter. The cost of inverting the Gram matrix grows with the cube of this."""
_WINDOW_STRIDE = 3
_MIGRATION_STRENGTH = 0.6
"""The exponent with which equalization favors the activations over the weights."""
_MIN_RELATIVE_RANGE = 0.05
"""A channel that the calibration images barely activate may be stronger on other images."""
_DAMPING = 0.02


@dataclass(frozen=True)
class ActivationStatistics:
    """Of one tensor, over all the calibration inputs."""

    low: np.ndarray
    high: np.ndarray
    """The extremes of each channel, with zero between them. Clipping rare large values would show on strong edges."""
    gram_matrix: np.ndarray | None
    """The sums of the products of the values under a filter."""

    def merge(self, other: "ActivationStatistics") -> "ActivationStatistics":
        """Return the statistics of both sets of inputs."""
        matrices = [matrix for matrix in (self.gram_matrix, other.gram_matrix) if matrix is not None]
        gram_matrix = np.add.reduce(matrices) if matrices else None
        return ActivationStatistics(np.minimum(self.low, other.low), np.maximum(self.high, other.high), gram_matrix)


def calibrate(
    model: onnx.ModelProto, windows: Mapping[str, tuple[int, ...]], feeds: Sequence[Mapping[str, np.ndarray]]
) -> dict[str, ActivationStatistics]:
    """Return the statistics of each tensor in `windows`, which maps it to the C×H×W shape of a filter that reads it."""
    if not windows:
        return {}
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    outputs = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in windows)
    set_repeated_field(probe.graph.output, outputs)
    infer = OpenVinoBackend().compile_function(probe, "fp32")
    statistics: dict[str, ActivationStatistics] = {}
    for feed in feeds:
        for name, values in infer(dict(feed)).items():
            sample = _compute_statistics(values, windows[name])
            statistics[name] = statistics[name].merge(sample) if name in statistics else sample
    return statistics


def _compute_statistics(values: np.ndarray, window: tuple[int, ...]) -> ActivationStatistics:
    gram_matrix, element_count = None, np.prod(window)
    if (
        element_count <= _MAX_WINDOW_ELEMENTS
        and values.shape[1] == window[0]
        and min(values.shape[2:]) >= max(window[1:])
    ):
        patches = sliding_window_view(values[0], window)[0, ::_WINDOW_STRIDE, ::_WINDOW_STRIDE]
        rows = patches.reshape(-1, element_count)
        gram_matrix = rows.T @ rows
    low, high = values.min(axis=(0, 2, 3), initial=0), values.max(axis=(0, 2, 3), initial=0)
    return ActivationStatistics(low, high, gram_matrix)


def equalize_channels(filters: np.ndarray, statistics: ActivationStatistics) -> tuple[np.ndarray, ActivationStatistics]:
    """Return a gain for each input channel, after Xiao et al. (2023), and the statistics with it applied.

    The channels share one scale, so a weak one gets few quantized values. Its filters lose precision by the inverse
    gain, so the gain is only partial.
    """
    epsilon, low, high = np.float32(1e-12), statistics.low, statistics.high
    ranges = np.maximum(high / (high.max() + epsilon), low / (low.min() - epsilon))
    norms = np.sqrt(np.square(filters).mean(axis=(0, 2, 3)))
    ranges, norms = (np.maximum(values / (values.max() + epsilon), _MIN_RELATIVE_RANGE) for values in (ranges, norms))
    gains = norms ** (1 - _MIGRATION_STRENGTH) / ranges**_MIGRATION_STRENGTH
    gains /= np.median(gains)
    tap_gains = gains.repeat(filters[0, 0].size)
    gram_matrix = None if statistics.gram_matrix is None else statistics.gram_matrix * np.outer(tap_gains, tap_gains)
    return gains, ActivationStatistics(low * gains, high * gains, gram_matrix)


def quantize_weights(filters: np.ndarray, statistics: ActivationStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 filters and the scale of each. Later weights compensate for earlier ones (Frantar et al., 2023)."""
    weights = filters.reshape(len(filters), -1).T.astype(np.float64)
    scales = np.maximum(np.abs(weights).max(axis=0), 1e-12) / 127
    weights /= scales
    gram_matrix = statistics.gram_matrix
    if gram_matrix is not None and len(gram_matrix) == len(weights):
        damped = gram_matrix + (_DAMPING * gram_matrix.diagonal().mean() + 1e-12) * np.eye(len(weights))
        for index, row in enumerate(np.linalg.cholesky(np.linalg.inv(damped)).T):
            error = weights[index] - np.clip(np.rint(weights[index]), -127, 127)
            weights[index:] -= np.outer(row[index:] / row[index], error)
    return np.clip(np.rint(weights), -127, 127).T.reshape(filters.shape).astype(np.int8), scales.astype(np.float32)
