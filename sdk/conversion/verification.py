"""Compares the outputs of stages with their references."""

from collections.abc import Sequence

import numpy as np

from engines.interfaces import Precision
from sdk.conversion.stage_runner import StageFunctions, run_stages
from sdk.imaging.metrics import mse_to_psnr
from sdk.models.architectures import StageName
from sdk.models.manifest import ErrorMetrics

MIN_PSNR: dict[Precision, float] = {"fp32": 70.0, "fp16": 45.0, "bf16": 35.0, "int8": 33.0}
"""Below this, a graph's error is more than rounding."""


def compare_stage_outputs(
    stages: StageFunctions, reference_stages: StageFunctions, images: Sequence[np.ndarray]
) -> dict[StageName, ErrorMetrics]:
    """Return the error of each of `stages` against `reference_stages`, over `images`."""
    results = [(run_stages(stages, image), run_stages(reference_stages, image)) for image in images]
    return {
        stage: compute_error_metrics([(actual[stage], expected[stage]) for actual, expected in results])
        for stage in stages
    }


def compute_error_metrics(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> ErrorMetrics:
    """Return the error over `pairs` of arrays in [0, 1]. A shape mismatch or a non-finite value gives 0 dB."""
    if not all(a.shape == b.shape and np.isfinite(a).all() and np.isfinite(b).all() for a, b in pairs):
        return ErrorMetrics(psnr=0, max_levels=255)
    errors = np.concatenate([np.subtract(a, b, dtype=np.float64).ravel() for a, b in pairs])
    psnr = mse_to_psnr(float(np.mean(errors**2)), 1)
    return ErrorMetrics(psnr=round(psnr, 1), max_levels=round(255 * float(np.abs(errors).max()), 2))
