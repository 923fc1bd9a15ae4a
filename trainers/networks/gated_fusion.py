"""The compact fusion network. It runs on subpixel channels, at input resolution."""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sdk.utils.schema import StrictModel
from trainers.networks.conv_stack import ConvStack
from trainers.networks.layers import (
    RESIDUAL_GAIN,
    SubpixelContrastConv,
    ZeroMeanConv,
    depth_to_space,
    make_conv,
    make_zero_init_conv,
    pad_edges,
    space_to_depth,
)


class GatedFusionSpec(StrictModel):
    kind: Literal["gated"]
    channels: PositiveInt
    layers: PositiveInt

    def build(self, scale: int) -> "GatedFusion":
        return GatedFusion(self.channels, self.layers, scale)


class GatedFusion(nn.Module):
    """deterministic + gate × stochastic + correction.

    The gate is the paper's implicit labeling of structural pixels, and rectification trains the correction. Both are
    the same for all colors.
    """

    def __init__(self, channels: int, layer_count: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        self.small = ZeroMeanConv(3, channels)
        self.smooth = SubpixelContrastConv(scale, channels)
        self.texture = make_conv(3 * scale**2, channels, 1, bias=False)
        self.body = ConvStack(channels, layer_count)
        self.gate = make_conv(channels, scale**2, 1)
        self.tail = make_zero_init_conv(channels, scale**2)

    def forward(self, image: Tensor, deterministic: Tensor, stochastic: Tensor) -> Tensor:
        smooth, texture = space_to_depth(deterministic, self.scale), space_to_depth(stochastic, self.scale)
        features = self.small(pad_edges(image)) + self.smooth(smooth)
        features = self.body((features + F.conv2d(texture, SubpixelContrastConv.GAIN * self.texture.weight)).relu())

        assert self.gate.bias is not None
        parameters = self.gate.weight, self.gate.bias, self.tail.weight
        weight, bias, tail = (parameter.repeat_interleave(3, dim=0) for parameter in parameters)
        gate = F.conv2d(features, weight, bias).sigmoid()
        correction = F.conv2d(features, RESIDUAL_GAIN * tail, padding=1)
        return depth_to_space(correction + (smooth + gate * texture), self.scale)
