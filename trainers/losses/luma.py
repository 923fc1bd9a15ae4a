"""A color loss that follows PSNR on luma."""

from functools import cache

import torch
from torch import Tensor

from sdk.pixel_formats.luma import WEIGHTS

_COLOR_WEIGHT = 0.25


@cache
def _get_luma_weights(device: torch.device) -> Tensor:
    """Cached, since a CUDA graph cannot capture the upload."""
    with torch.inference_mode(False):
        return torch.tensor(WEIGHTS, dtype=torch.float32, device=device).view(3, 1, 1)


def to_luma(image: Tensor) -> Tensor:
    """Return the BT.601 luma of an N×3×H×W `image`, as N×1×H×W."""
    return (image * _get_luma_weights(image.device)).sum(dim=1, keepdim=True)


def luma_loss(error: Tensor) -> Tensor:
    """Return the mean over patches of the root mean squared error, so that the hardest patches do not dominate."""
    luma, color = (x.square().mean(dim=(1, 2, 3)) for x in (to_luma(error), error))
    return (luma + _COLOR_WEIGHT * color + 1e-6).sqrt().mean()
