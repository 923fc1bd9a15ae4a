"""The compact EHN. It runs on subpixel channels, and estimates how well the reference agrees with the input.

Real references are seldom aligned to a fraction of a pixel, or as sharp as the input. The confidence can only come from
what both retain at input resolution, so the network compares their two IHN reconstructions.
"""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sdk.reference.transfer.fusion import MAX_CONFIDENCE
from sdk.utils.schema import StrictModel
from trainers.networks.layers import (
    depth_to_space,
    disable_autocast,
    make_conv,
    make_zero_init_conv,
    pad_edges,
    space_to_depth,
)

_PROBE_GAIN = 64
"""Brings differences of a few code values to about one."""
_ENERGY_FLOOR = 0.02
_DILATIONS = (1, 2, 4)


class GatedEhnSpec(StrictModel):
    kind: Literal["gated_ehn"]
    channels: PositiveInt
    filters: PositiveInt

    def build(self, scale: int) -> "GatedEhn":
        return GatedEhn(self.channels, self.filters, scale)


class GatedEhn(nn.Module):
    """A few linear filters, mixed by gates. The gates take the logarithms of local energies, so ratios are linear."""

    contrast: Tensor

    def __init__(self, channels: int, filter_count: int, scale: int) -> None:
        super().__init__()
        self.scale, subpixel_count = scale, scale**2
        self.probes = make_conv(3 * subpixel_count, channels, bias=False)
        self.context = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=d, dilation=d) for d in _DILATIONS)
        self.gates = make_conv(channels, filter_count, 1)
        self.trust = make_conv(channels, 1, 1)
        self.filters = nn.ModuleList(
            make_zero_init_conv(3 * subpixel_count, subpixel_count) for _ in range(filter_count)
        )
        # Each probe starts on one of the three inputs, so that its energy is informative from the first step.
        is_own_input = torch.arange(channels)[:, None] % 3 == torch.arange(3 * subpixel_count) // subpixel_count
        self.probes.weight.detach().mul_(3 * is_own_input[..., None, None])
        mean = torch.full((subpixel_count, subpixel_count, 3, 3), 1 / (9 * subpixel_count))
        self.register_buffer("contrast", nn.init.dirac_(torch.empty_like(mean)) - mean, persistent=False)

    def forward(self, difference: Tensor, reference: Tensor, ihn: Tensor) -> Tensor:
        detail, reference, ihn = (space_to_depth(image, self.scale) for image in (difference, reference, ihn))
        with disable_autocast(ihn):
            contrast = F.conv2d(pad_edges(ihn), self.contrast)
        inputs = torch.cat([detail, ihn - reference, contrast], dim=1)
        energy = F.conv2d(inputs, _PROBE_GAIN * self.probes.weight, padding=1).abs()
        features = (F.avg_pool2d(energy, 3, 1, 1) + _ENERGY_FLOOR).log()
        for layer in self.context:
            features = features + layer(features).relu()

        gates = self.gates(features).sigmoid()
        for index, layer in enumerate(self.filters):
            detail = detail + gates[:, index : index + 1] * layer(inputs)
        confidence = MAX_CONFIDENCE * self.trust(features).float().sigmoid()
        upsampled = F.interpolate(confidence, scale_factor=self.scale, mode="bilinear")
        return torch.cat([upsampled * depth_to_space(detail, self.scale), upsampled], dim=1)
