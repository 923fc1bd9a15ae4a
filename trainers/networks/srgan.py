"""SRGAN (Ledig et al., 2017): the paper's stochastic generator and its discriminator."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from sdk.utils.schema import StrictModel
from trainers.networks.layers import Residual, make_conv, make_upsampler


class SrganSpec(StrictModel):
    kind: Literal["srgan"]
    channels: PositiveInt = 64
    blocks: PositiveInt = 16

    def build(self, scale: int) -> "Srgan":
        return Srgan(self.channels, self.blocks, scale)


class Srgan(nn.Module):
    def __init__(self, channels: int, block_count: int, scale: int) -> None:
        super().__init__()

        def make_normalized_conv() -> list[nn.Module]:
            return [make_conv(channels, channels, bias=False), nn.BatchNorm2d(channels)]

        trunk = [
            Residual(*make_normalized_conv(), nn.PReLU(channels), *make_normalized_conv()) for _ in range(block_count)
        ]
        self.layers = nn.Sequential(
            make_conv(3, channels, 9),
            nn.PReLU(channels),
            Residual(*trunk, *make_normalized_conv()),
            make_upsampler(channels, scale, prelu=True),
            make_conv(channels, 3, 9),
        )

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image - 0.5).float() + 0.5


class SrganDiscriminatorSpec(StrictModel):
    kind: Literal["srgan"]

    def build(self, patch_size: int) -> "SrganDiscriminator":
        return SrganDiscriminator(patch_size)


class SrganDiscriminator(nn.Module):
    """Eight convolutions from 64 to 512 channels and two dense layers, for patches of `patch_size` pixels."""

    def __init__(self, patch_size: int) -> None:
        super().__init__()
        widths = (64, 64, 128, 128, 256, 256, 512, 512)
        self.layers = nn.Sequential(make_conv(3, widths[0]), nn.LeakyReLU(0.2))
        for index in range(1, len(widths)):
            layer = make_conv(widths[index - 1], widths[index], stride=1 + index % 2, bias=False)
            self.layers.extend([layer, nn.BatchNorm2d(widths[index]), nn.LeakyReLU(0.2)])
        features = widths[-1] * math.ceil(patch_size / 16) ** 2
        self.layers.extend([nn.Flatten(), nn.Linear(features, 1024), nn.LeakyReLU(0.2), nn.Linear(1024, 1)])

    def forward(self, image: Tensor, upsampled: Tensor, vgg_features: Sequence[Tensor]) -> list[Tensor]:
        return [self.layers(2 * image - 1)]
