"""The paper's fusion network: three branches and 16 residual blocks, at output resolution."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from sdk.utils.schema import StrictModel
from trainers.networks.layers import Residual, make_conv, make_upsampler


class ThreeBranchFusionSpec(StrictModel):
    kind: Literal["branches"]
    channels: PositiveInt = 64
    blocks: PositiveInt = 10
    """Residual blocks after the branches, which have two each."""

    def build(self, scale: int) -> "ThreeBranchFusion":
        return ThreeBranchFusion(self.channels, self.blocks, scale)


class ThreeBranchFusion(nn.Module):
    def __init__(self, channels: int, block_count: int, scale: int) -> None:
        super().__init__()

        def make_layer(inputs: int = channels, kernel_size: int = 3) -> nn.Sequential:
            convolution = make_conv(inputs, channels, kernel_size)
            nn.init.kaiming_normal_(convolution.weight, a=0.25)
            return nn.Sequential(convolution, nn.PReLU(channels))

        def make_block() -> Residual:
            return Residual(make_layer(kernel_size=1), make_conv(channels, channels), nn.PReLU(channels))

        def make_branch() -> nn.Sequential:
            return nn.Sequential(make_layer(3), *(make_layer() for _ in range(7)), make_block(), make_block())

        self.small = nn.Sequential(make_branch(), make_upsampler(channels, scale, prelu=True))
        self.smooth = make_branch()
        self.textured = make_branch()
        self.trunk = nn.Sequential(
            make_layer(3 * channels),
            make_layer(),
            make_layer(),
            *(make_block() for _ in range(block_count)),
            make_conv(channels, 3),
        )

    def forward(self, image: Tensor, deterministic: Tensor, stochastic: Tensor) -> Tensor:
        branches = [
            self.small(image - 0.5),
            self.smooth(deterministic - 0.5),
            self.textured(deterministic + stochastic - 0.5),
        ]
        return self.trunk(torch.cat(branches, dim=1)).float() + 0.5
