"""The residual dense network of Zhang et al. (2018): the paper's deterministic stage."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from sdk.utils.schema import StrictModel
from trainers.networks.layers import make_conv, make_upsampler


class RdnSpec(StrictModel):
    kind: Literal["rdn"]
    channels: PositiveInt = 64
    blocks: PositiveInt = 16
    layers: PositiveInt = 8

    def build(self, scale: int) -> "Rdn":
        return Rdn(self.channels, self.blocks, self.layers, scale)


class DenseBlock(nn.Module):
    def __init__(self, channels: int, layer_count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(make_conv(channels * (index + 1), channels) for index in range(layer_count))
        self.fuse = make_conv(channels * (layer_count + 1), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = torch.cat([features, layer(features).relu()], dim=1)
        return x + self.fuse(features)


class Rdn(nn.Module):
    def __init__(self, channels: int, block_count: int, layer_count: int, scale: int) -> None:
        super().__init__()
        self.first = make_conv(3, channels)
        self.second = make_conv(channels, channels)
        self.blocks = nn.ModuleList(DenseBlock(channels, layer_count) for _ in range(block_count))
        self.fuse = nn.Sequential(make_conv(channels * block_count, channels, 1), make_conv(channels, channels))
        self.tail = nn.Sequential(make_upsampler(channels, scale), make_conv(channels, 3))

    def forward(self, image: Tensor) -> Tensor:
        shallow = self.first(image - 0.5)
        x = self.second(shallow)
        outputs = []
        for block in self.blocks:
            x = block(x)
            outputs.append(x)
        return self.tail(shallow + self.fuse(torch.cat(outputs, dim=1))).float() + 0.5
