"""Losses on the energy of fine detail, which the papers do not have."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trainers.losses.luma import to_luma
from trainers.networks.layers import space_to_depth

_BLOCK_SIZE = 8
_COSINES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])


def checkerboard_loss(error: Tensor, scale: int) -> Tensor:
    """Return the standard deviation of the mean error over subpixel positions. A fixed pattern raises it.

    Small blocks detect a local pattern, and whole patches a weak one.
    """
    blocks = F.avg_pool2d(space_to_depth(error, scale), _BLOCK_SIZE).unflatten(1, (scale**2, -1))
    deviations = [(means.var(dim=1, correction=0) + 1e-10).sqrt().mean() for means in (blocks, blocks.mean(dim=(3, 4)))]
    return torch.stack(deviations).sum()


def band_energy_loss(result: Tensor, target: Tensor) -> Tensor:
    """Return the L1 distance between block-wise amplitudes in the six finest bands of a 3×3 cosine transform."""
    bands = _get_band_filters(result.device)
    actual, expected = (_compute_block_rms(F.conv2d(x.mean(dim=1, keepdim=True), bands)) for x in (result, target))
    return F.l1_loss(actual, expected)


def excess_detail_loss(result: Tensor, target: Tensor) -> Tensor:
    """Return the block-wise amplitude at the pixel pitch that `result` has beyond that of `target`."""
    actual, expected = (_compute_block_rms(_apply_high_pass(to_luma(x))) for x in (result, target))
    return (actual - expected).relu().mean()


@cache
def _get_band_filters(device: torch.device) -> Tensor:
    filters = [[np.outer(_COSINES[y], _COSINES[x])] for y in range(3) for x in range(3) if y + x > 1]
    return torch.tensor(np.array(filters), dtype=torch.float32, device=device)


def _compute_block_rms(signal: Tensor) -> Tensor:
    return (F.avg_pool2d(signal.square(), _BLOCK_SIZE) + 1e-7).sqrt()


def _apply_high_pass(luma: Tensor) -> Tensor:
    """Subtract the 3×3 binomial blur. The result is one pixel smaller on each side."""
    return luma[..., 1:-1, 1:-1] - F.avg_pool2d(F.avg_pool2d(luma, 2, 1), 2, 1)
