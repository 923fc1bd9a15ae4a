"""A small discriminator that classifies, patch by patch, an image's residual over its upsampled input."""

from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from sdk.utils.schema import StrictModel
from trainers.networks.layers import make_conv

_RESIDUAL_GAIN = 8


class PatchDiscriminatorSpec(StrictModel):
    kind: Literal["patch"]
    channels: PositiveInt = 32

    def build(self, patch_size: int) -> "PatchDiscriminator":
        return PatchDiscriminator(self.channels)


def stack_discriminator_input(image: Tensor, upsampled: Tensor) -> Tensor:
    """Return six channels: the centered upsampled input, and the amplified residual of `image` over it."""
    stacked = torch.cat([upsampled - 0.5, _RESIDUAL_GAIN * (image - upsampled)], dim=1)
    return stacked.contiguous(memory_format=torch.channels_last)


class PatchDiscriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        inputs = 6
        for outputs, stride in ((channels, 2), (channels, 1), (2 * channels, 2), (2 * channels, 1)):
            layer = make_conv(inputs, outputs, 2 + stride, stride=stride)
            self.layers.extend([spectral_norm(layer), nn.LeakyReLU(0.2, inplace=True)])
            inputs = outputs
        self.layers.append(spectral_norm(make_conv(inputs, 1, 1)))

    def forward(self, image: Tensor, upsampled: Tensor, vgg_features: Sequence[Tensor]) -> list[Tensor]:
        return [self.layers(stack_discriminator_input(image, upsampled))]
