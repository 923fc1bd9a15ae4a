"""The flicker loss: the change between two frames of a still scene when the network runs in INT8."""

import torch
from torch import Tensor, nn

from trainers.utils.quantization_noise import inject_quantization_noise

_NOISE_SIGMA = 0.4
"""In code values, before rounding."""


def flicker_loss(network: nn.Module, images: Tensor, outputs: Tensor) -> Tensor:
    """Return the mean change of `outputs` when some input pixels round the other way, and all features round anew."""
    noise = (_NOISE_SIGMA * torch.randn_like(images)).round() / 255
    is_gray = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    with inject_quantization_noise(network):
        return (network(images + torch.where(is_gray, noise[:, :1], noise)) - outputs).abs().mean()
