"""The generalized gradient loss."""

import torch
from torch import Tensor

NEIGHBORHOOD = 15


def sample_offsets(neighborhood: int, count: int | None, device: torch.device, *, first: int = 0) -> Tensor:
    """Return `count` random (dy, dx) of a square neighborhood, or all, from the row-major index `first` on."""
    stop = neighborhood**2
    index = (
        torch.arange(first, stop, device=device)
        if count is None
        else torch.randint(first, stop, [count], device=device)
    )
    return torch.stack([index // neighborhood, index % neighborhood], dim=1) - neighborhood // 2


def shift_image(image: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Return `image` read at each position plus the device tensor `offset`, and the H×W mask of valid positions."""
    masks = []
    for dim in (2, 3):
        index = torch.arange(image.shape[dim], device=image.device) + offset[dim - 2]
        clamped = index.clamp(0, image.shape[dim] - 1)
        image = image.index_select(dim, clamped)
        masks.append(index == clamped)
    return image, masks[0][:, None] & masks[1]


def gradient_loss(error: Tensor, sample_count: int | None) -> Tensor:
    """Equation 2, from `error` = result − ground truth. Pairs that extend outside the patch count as zero.

    With `sample_count`, an unbiased estimate from that many random offsets.
    """
    terms = []
    # An offset and its opposite compare the same pairs of pixels, so half of the neighborhood suffices.
    for offset in sample_offsets(NEIGHBORHOOD, sample_count, error.device, first=NEIGHBORHOOD**2 // 2 + 1):
        shifted, is_valid = shift_image(error, offset)
        terms.append(((error - shifted).abs() * is_valid).mean())
    return torch.stack(terms).mean()
