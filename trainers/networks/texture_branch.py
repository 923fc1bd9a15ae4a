"""The compact stochastic network: a branch whose output the GAN adds to that of the deterministic network.

The deterministic network is then the GAN's twin, their difference is the branch alone, and one small network runs in
place of two large ones.
"""

from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sdk.utils.schema import StrictModel
from trainers.networks.conv_stack import ConvStack
from trainers.networks.layers import (
    RESIDUAL_GAIN,
    SubpixelContrastConv,
    ThresholdedStem,
    depth_to_space,
    make_zero_init_conv,
    pad_edges,
    space_to_depth,
)


class TextureBranchSpec(StrictModel):
    kind: Literal["branch"] = "branch"
    channels: PositiveInt = 48
    layers: PositiveInt = 8
    guided: bool = False
    """Whether the deterministic result is a second input, so that the texture follows the edges that it has found."""

    def build(self, scale: int) -> "TextureBranch":
        return TextureBranch(self, scale)


class TextureBranch(nn.Module):
    """Its output is the same in all colors: given chroma, a perceptual loss produces speckle."""

    def __init__(self, spec: TextureBranchSpec, scale: int) -> None:
        super().__init__()
        self.scale, self.input_names = scale, ("image", "deterministic") if spec.guided else ("image",)
        self.head = ThresholdedStem(3, spec.channels)
        self.body = ConvStack(spec.channels, spec.layers)
        self.tail = make_zero_init_conv(spec.channels, scale**2)
        self.guide = SubpixelContrastConv(scale, spec.channels) if spec.guided else None

    def forward(self, image: Tensor, deterministic: Tensor | None = None) -> Tensor:
        features = self.head(pad_edges(image))
        if self.guide is not None:
            assert deterministic is not None
            features = features + self.guide(space_to_depth(deterministic, self.scale))
        filters = RESIDUAL_GAIN * self.tail.weight.repeat_interleave(3, dim=0)
        return depth_to_space(F.conv2d(self.body(features.relu()), filters, padding=1), self.scale)
