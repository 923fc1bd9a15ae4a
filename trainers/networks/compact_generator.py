"""The compact generator: a plain stack at input resolution that predicts a residual over bilinear upsampling."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sdk.utils.schema import StrictModel
from trainers.networks.conv_stack import ConvStack
from trainers.networks.layers import (
    RESIDUAL_GAIN,
    ThresholdedStem,
    depth_to_space,
    disable_autocast,
    make_bilinear_filters,
    make_zero_init_conv,
    pad_edges,
)


class CompactGeneratorSpec(StrictModel):
    kind: Literal["plain"]
    channels: PositiveInt
    layers: PositiveInt

    def build(self, scale: int) -> "CompactGenerator":
        return CompactGenerator(self.channels, self.layers, scale)


class CompactGenerator(nn.Module):
    bilinear: Tensor

    def __init__(self, channels: int, layer_count: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.head = ThresholdedStem(3, channels)
        self.body = ConvStack(channels, layer_count)
        self.tail = make_zero_init_conv(channels, 3 * scale**2)
        self.register_buffer("bilinear", make_bilinear_filters(scale, 3), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        padded = pad_edges(image)
        with disable_autocast(image):
            upsampled = F.conv2d(padded, self.bilinear)
        residual = F.conv2d(self.body(self.head(padded).relu()), RESIDUAL_GAIN * self.tail.weight, padding=1)
        return depth_to_space(residual + upsampled, self.scale)
