"""A one-sided loss on strong edges, which regression otherwise blurs where their position is uncertain."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trainers.losses.luma import to_luma

_WEAK_EDGE, _STRONG_EDGE = 0.03, 0.09
"""Gradient magnitudes, in luma a pixel, between which an edge's weight rises from 0 to 1."""


def sharpness_loss(result: Tensor, target: Tensor) -> Tensor:
    """Return the weighted mean by which the gradient of `result`, along that of `target`, falls short of it.

    An edge that is as steep as the target's adds nothing, so the loss rewards neither halos nor patterns.
    """
    actual, expected = (_compute_gradient(to_luma(image)) for image in (result, target))
    magnitude = (expected.square().sum(dim=1) + 1e-12).sqrt()
    weight = ((magnitude - _WEAK_EDGE) / (_STRONG_EDGE - _WEAK_EDGE)).clamp(0, 1)
    return (weight * (magnitude - (actual * expected).sum(dim=1) / magnitude).relu()).mean()


def _compute_gradient(luma: Tensor) -> Tensor:
    """Return Sobel's vertical and horizontal derivatives, which are one pixel smaller on each side."""
    smooth = F.avg_pool2d(luma, 2, 1)
    vertical, horizontal = smooth.diff(dim=2), smooth.diff(dim=3)
    return torch.cat([vertical[..., 1:] + vertical[..., :-1], horizontal[:, :, 1:] + horizontal[:, :, :-1]], dim=1) / 2
