"""A discriminator with logits at three strides of the pixels, and at three of VGG-16's feature maps.

The heads on the feature maps see what LPIPS sees, so they reject the periodic patterns that would lower it.
"""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from sdk.utils.schema import StrictModel
from trainers.networks.layers import make_conv
from trainers.networks.patch_discriminator import stack_discriminator_input

_ALIGNMENT = 8
"""Tensor cores need channel counts that are multiples of this."""
_VGG_CHANNELS_AND_STRIDES = ((128, 2), (256, 1), (512, 1))
"""Of blocks 2 to 4."""


class MultiscaleDiscriminatorSpec(StrictModel):
    kind: Literal["multiscale"]
    channels: PositiveInt = 64

    def build(self, patch_size: int) -> "MultiscaleDiscriminator":
        return MultiscaleDiscriminator(self.channels)


def _make_block(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        spectral_norm(make_conv(inputs, outputs, 2 + stride, stride=stride)),
        nn.LeakyReLU(0.2, inplace=True),
        spectral_norm(make_conv(outputs, outputs, bias=False)),
        nn.LeakyReLU(0.2, inplace=True),
    )


class MultiscaleDiscriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        widths = [channels, 2 * channels, 4 * channels]
        self.blocks = nn.ModuleList(map(_make_block, [_ALIGNMENT, *widths[:-1]], widths, [2, 2, 2]))
        self.heads = nn.ModuleList(_make_block(n, 2 * channels, stride) for n, stride in _VGG_CHANNELS_AND_STRIDES)
        self.outputs = nn.ModuleList(
            spectral_norm(make_conv(width, _ALIGNMENT, 1)) for width in [*widths, *[2 * channels] * len(self.heads)]
        )

    def forward(self, image: Tensor, upsampled: Tensor, vgg_features: Sequence[Tensor]) -> list[Tensor]:
        """`vgg_features` are LPIPS's five maps of `image`."""
        pixels = stack_discriminator_input(image, upsampled).permute(0, 2, 3, 1)
        maps = [F.pad(pixels, (0, _ALIGNMENT - pixels.shape[3])).permute(0, 3, 1, 2)]
        for block in self.blocks:
            maps.append(block(maps[-1]))
        for head, features in zip(self.heads, vgg_features[1:4], strict=True):
            maps.append(head(8 * F.normalize(features, dim=1, eps=1e-2)))
        return [output(features).sum(dim=1) for output, features in zip(self.outputs, maps[1:], strict=True)]
