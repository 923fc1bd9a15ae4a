"""Confidence-weighted fusion of the EHN's residuals from several references."""

from collections.abc import Sequence
from typing import Any

MAX_CONFIDENCE = 0.97
"""Keeps the odds finite; no reference equals the ground truth."""


def fuse_residuals(residuals: Sequence[tuple[Any, Any]], odds_factor: float = 1.0) -> tuple[Any, list[Any]]:
    """Return the fused residual and the weight of each reference, from (residual, confidence) arrays or tensors.

    Each residual is premultiplied by its confidence. A reference is weighted by its odds times `odds_factor`, and a
    zero residual by 1. With a factor of 1, a single reference therefore keeps its residual, and uncertain references
    that agree reinforce each other.
    """
    gains = [odds_factor / (1 - confidence) for _, confidence in residuals]
    normalizer = 1 / (sum(gains) + (1 - odds_factor * len(gains)))
    weighted_sum = sum(gain * residual for gain, (residual, _) in zip(gains, residuals, strict=True))
    return weighted_sum * normalizer, [(gain - odds_factor) * normalizer for gain in gains]
