"""The local Gram and local correlation losses, on N×C×H×W feature maps.

Distances are squared (the paper prints them unsquared) and averaged over the windows that lie wholly in the map.
"""

import torch
from torch import Tensor

from trainers.losses.gradient import sample_offsets, shift_image


def local_gram_loss(result: Tensor, target: Tensor, window_size: int) -> Tensor:
    """Equations 9 and 10.

    For windows A and B (channels × pixels), ‖AAᵀ − BBᵀ‖² = ‖AᵀA‖² − 2‖AᵀB‖² + ‖BᵀB‖², which forms no matrix of
    channels × channels.
    """
    channels = result.shape[1]
    a, b = (
        maps.unfold(2, window_size, 1)
        .unfold(3, window_size, 1)
        .permute(0, 2, 3, 4, 5, 1)
        .reshape(-1, window_size**2, channels)
        for maps in (result, target)
    )
    distance = ((a @ a.mT).square() - 2 * (a @ b.mT).square() + (b @ b.mT).square()).sum(dim=(1, 2))
    return distance.mean() / (2 * channels * window_size**4)


def local_correlation_loss(result: Tensor, target: Tensor, window_size: int, sample_count: int | None) -> Tensor:
    """Equations 11 to 13. With `sample_count`, an unbiased estimate from that many random shifts."""
    terms = []
    for offset in sample_offsets(window_size, sample_count, result.device):
        products = result * shift_image(result, offset)[0] - target * shift_image(target, offset)[0]
        rows, columns = (_build_overlap_matrix(products.shape[2 + i], window_size, offset[i]) for i in range(2))
        terms.append((rows @ products @ columns.T).square().mean())
    return torch.stack(terms).mean() / (2 * window_size**2)


def _build_overlap_matrix(length: int, window_size: int, shift: Tensor) -> Tensor:
    """Each row averages the positions of one window that stay in it after `shift`: equation 12's weights."""
    positions = torch.arange(length, device=shift.device)
    relative = positions - positions[: length - window_size + 1, None]
    is_inside = (relative >= (-shift).clamp(min=0)) & (relative < window_size - shift.clamp(min=0))
    return is_inside / (window_size - shift.abs())
