"""DHN's recurrent networks, after Yang et al.'s DEGREE (2017): one residual unit, applied repeatedly."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from sdk.reference.transfer.fusion import MAX_CONFIDENCE
from sdk.utils.schema import StrictModel
from trainers.networks.conv_stack import ConvStack
from trainers.networks.layers import (
    RESIDUAL_GAIN,
    ThresholdedStem,
    depth_to_space,
    disable_autocast,
    make_bilinear_filters,
    make_conv,
    make_zero_init_conv,
    pad_edges,
)

_SOBEL = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8
_DETAIL_GAIN = 8


class IhnSpec(StrictModel):
    kind: Literal["ihn"]
    channels: PositiveInt
    layers: NonNegativeInt
    """Plain layers before the recurrent unit."""
    recurrences: PositiveInt
    enlarge_first: bool = False
    """Run on the upsampled image, as published. It costs scale² repeat_count as much."""

    def build(self, scale: int) -> "Ihn":
        return Ihn(self, scale)


class RecurrentEhnSpec(StrictModel):
    kind: Literal["recurrent"]
    channels: PositiveInt = 64
    recurrences: PositiveInt = 4

    def build(self, scale: int) -> "RecurrentEhn":
        return RecurrentEhn(self.channels, self.recurrences)


class RecurrentBlock(nn.Module):
    def __init__(self, channels: int, repeat_count: int) -> None:
        super().__init__()
        self.repeat_count = repeat_count
        self.first, self.second = ConvStack(channels, 1), make_zero_init_conv(channels, channels)

    def forward(self, features: Tensor) -> Tensor:
        for _ in range(self.repeat_count):
            features = (features + self.second(self.first(features))).relu()
        return features


class Ihn(nn.Module):
    """Equation 1 of DHN. It predicts the edges of the result too, and they guide the high frequencies."""

    bilinear: Tensor
    sobel: Tensor

    def __init__(self, spec: IhnSpec, scale: int) -> None:
        super().__init__()
        self.scale, self.enlarge_first = scale, spec.enlarge_first
        subpixel_count = 1 if spec.enlarge_first else scale**2
        self.head, self.edge_head = ThresholdedStem(1, spec.channels), make_zero_init_conv(2, spec.channels, 1)
        self.body = ConvStack(spec.channels, spec.layers)
        self.recurrence = RecurrentBlock(spec.channels, spec.recurrences)
        self.edge_tail = make_conv(spec.channels, 2 * subpixel_count, 1, bias=False)
        self.tail, self.guide = (
            make_zero_init_conv(spec.channels, subpixel_count),
            make_zero_init_conv(2 * subpixel_count, subpixel_count, 1),
        )
        self.register_buffer("bilinear", make_bilinear_filters(scale, 1), persistent=False)
        self.register_buffer("sobel", torch.stack([_SOBEL, _SOBEL.T])[:, None], persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return self.predict_with_edges(image)[0]

    def compute_edge_map(self, luma: Tensor) -> Tensor:
        """Return the magnitudes of the horizontal and vertical Sobel gradients."""
        with disable_autocast(luma):
            return F.conv2d(pad_edges(luma), self.sobel).abs()

    def predict_with_edges(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the upscaled luma and its predicted edge map."""
        with disable_autocast(image):
            upsampled = F.conv2d(pad_edges(image), self.bilinear)
        if self.enlarge_first:
            image = upsampled = depth_to_space(upsampled, self.scale)
        inputs = self.head(pad_edges(image)) + self.edge_head(self.compute_edge_map(image))
        features = self.recurrence(self.body(inputs.relu()))
        edges = F.conv2d(features, RESIDUAL_GAIN * self.edge_tail.weight)
        result = F.conv2d(features, RESIDUAL_GAIN * self.tail.weight, padding=1) + (upsampled + self.guide(edges))
        if self.enlarge_first:
            return result, edges
        return depth_to_space(result, self.scale), depth_to_space(edges, self.scale)


class RecurrentEhn(nn.Module):
    """Equation 2 of DHN: the map comes from the difference alone. The confidence output is not in the paper."""

    def __init__(self, channels: int, recurrences: int) -> None:
        super().__init__()
        self.head = make_conv(1, channels, bias=False)
        self.recurrence = RecurrentBlock(channels, recurrences)
        self.tail = make_zero_init_conv(channels, 1)
        self.judge = nn.Sequential(make_conv(2, 16, 7), nn.ReLU(), make_conv(16, 16, 7), nn.ReLU(), make_conv(16, 1, 7))

    def forward(self, difference: Tensor, reference: Tensor, ihn: Tensor) -> Tensor:
        detail = difference + self.tail(self.recurrence(self.head(difference).relu()))
        inputs = _DETAIL_GAIN * torch.cat([difference, ihn - reference], dim=1)
        confidence = MAX_CONFIDENCE * self.judge(inputs).float().sigmoid()
        return torch.cat([confidence * detail, confidence], dim=1)
