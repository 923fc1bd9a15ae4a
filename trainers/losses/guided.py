"""The guided regression loss."""

from torch import Tensor


def guided_loss(fused: Tensor, deterministic: Tensor, stochastic: Tensor, structural: Tensor) -> Tensor:
    """Equation 5, with each sum divided by its own count of pixels (the paper prints the two counts swapped).

    `structural` is N×1×H×W and 1 on structure: the paper's 1 − M.
    """
    textured = 1 - structural
    error = (fused - deterministic - textured * stochastic).abs().mean(dim=1, keepdim=True)
    return (error * structural).sum() / structural.sum().clamp(min=1) + (error * textured).sum() / textured.sum().clamp(
        min=1
    )
