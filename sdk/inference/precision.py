"""The precisions that are accurate enough for an image."""

from collections.abc import Sequence
from typing import get_args

from engines.interfaces import Backend, Precision
from sdk.errors import BackendError, ModelError
from sdk.models.architectures import StageName
from sdk.models.model import Model

_MIN_PSNR_AT_8_BITS = 48.0
"""With this margin, images that are harder than the verification samples still keep 45 dB."""
_PSNR_PER_BIT = 6.0
_MAX_BIT_DEPTHS = {"bf16": 8, "fp16": 11}
"""The deepest pixels that each precision can represent. INT8 graphs keep pixels in FP32."""


def list_verified_precisions(model: Model, stages: Sequence[StageName]) -> list[Precision]:
    """Return the precisions in which all of `stages` were verified."""
    verified = [model.manifest.stages[stage].verified for stage in stages]
    return [precision for precision in get_args(Precision) if all(precision in metrics for metrics in verified)]


def validate_precision(precision: Precision, model: Model, stages: Sequence[StageName], backend: Backend) -> None:
    """Check a precision that the caller named, which is used or refused.

    Raises:
        BackendError: `backend` does not compute in `precision`.
        ModelError: One of `stages` was not verified in `precision`.
    """
    verified = list_verified_precisions(model, stages)
    if not backend.supports_precision(precision):
        supported = ", ".join(name for name in verified if backend.supports_precision(name))
        raise BackendError(
            f"{backend.name} on {backend.device} does not compute in {precision} here. Use one of: {supported}."
        )
    if precision not in verified:
        raise ModelError(
            f"{model.name} was not verified in {precision}. Use one of {', '.join(verified)}, "
            f"or export it again with --precision {precision}."
        )


def is_accurate_enough(precision: Precision, model: Model, stage: StageName, bit_depth: int) -> bool:
    """Return whether the verified error of `precision` at the last `stage` is small beside one code value."""
    min_psnr = _MIN_PSNR_AT_8_BITS + _PSNR_PER_BIT * (bit_depth - 8)
    psnr = model.manifest.stages[stage].verified[precision].psnr
    return precision == "fp32" or (psnr >= min_psnr and _MAX_BIT_DEPTHS.get(precision, bit_depth) >= bit_depth)
