"""Layers that several networks share.

Networks that run at input resolution hold the scale × scale output pixels of each input pixel in *subpixel channels*,
ordered row, column, color. That is the order of ONNX's `DepthToSpace` and `SpaceToDepth`, so a backend can cancel one
stage's shuffle against the next one's.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

RESIDUAL_GAIN = 0.1
"""Residuals are small, so a last layer is scaled down to suit the learning rate of the others."""
_STEM_THRESHOLD_GAIN, _INITIAL_STEM_THRESHOLD = 0.1, 1e-3


def depth_to_space(subpixels: Tensor, scale: int) -> Tensor:
    """Rearrange subpixel channels into an image."""
    count, channels, height, width = subpixels.shape
    shape = (count, channels // scale**2, height * scale, width * scale)
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic(
            "::DepthToSpace", [subpixels], {"blocksize": scale}, dtype=subpixels.dtype, shape=shape
        )
    return subpixels.unflatten(1, (scale, scale, -1)).permute(0, 3, 4, 1, 5, 2).reshape(shape)


def space_to_depth(image: Tensor, scale: int) -> Tensor:
    """Rearrange an image into subpixel channels."""
    count, channels, height, width = image.shape
    shape = (count, channels * scale**2, height // scale, width // scale)
    if torch.onnx.is_in_onnx_export():
        return torch.onnx.ops.symbolic("::SpaceToDepth", [image], {"blocksize": scale}, dtype=image.dtype, shape=shape)
    blocks = image.reshape(count, channels, shape[2], scale, shape[3], scale)
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Suspend mixed precision on the device of `tensor`: BF16 cannot hold a pixel value to one 8-bit code value."""
    device = tensor.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def pad_edges(image: Tensor) -> Tensor:
    """Replicate the border by one pixel."""
    return F.pad(image, (1, 1, 1, 1), mode="replicate")


def crop_randomly(image: Tensor, margin: int) -> Tensor:
    """Return a random window that is `margin` pixels smaller. The offset is drawn on the device."""
    for dim in (2, 3):
        offset = torch.randint(margin + 1, (), device=image.device)
        image = image.index_select(dim, torch.arange(image.shape[dim] - margin, device=image.device) + offset)
    return image


def make_conv(inputs: int, outputs: int, kernel_size: int = 3, *, bias: bool = True, stride: int = 1) -> nn.Conv2d:
    """Create a convolution that preserves the size at stride 1, and divides it by a larger stride."""
    return nn.Conv2d(inputs, outputs, kernel_size, stride=stride, padding=(kernel_size - 1) // 2, bias=bias)


def make_zero_init_conv(inputs: int, outputs: int, kernel_size: int = 3) -> nn.Conv2d:
    """Create a convolution without bias whose initial output is zero."""
    layer = make_conv(inputs, outputs, kernel_size, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def make_upsampler(channels: int, scale: int, *, prelu: bool = False) -> nn.Sequential:
    """Create the published upsampling module: one pixel shuffle for ×2 and ×3, two for ×4."""
    layers: list[nn.Module] = []
    for factor in (2, 2) if scale == 4 else (scale,):
        layers += [make_conv(channels, channels * factor**2), nn.PixelShuffle(factor)]
        layers += [nn.PReLU(channels)] if prelu else []
    return nn.Sequential(*layers)


def make_bilinear_filters(scale: int, color_count: int) -> Tensor:
    """Return bilinear upsampling as a 3×3 convolution from an image to its subpixel channels."""
    offsets = (torch.arange(scale) + 0.5) / scale - 0.5
    taps = (1 - (offsets[:, None] - torch.tensor([-1, 0, 1])).abs()).clamp(min=0)
    return torch.einsum("yi,xj,oc->yxocij", taps, taps, torch.eye(color_count)).reshape(-1, color_count, 3, 3)


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class ZeroMeanConv(nn.Conv2d):
    """A first layer whose filters sum to zero, so it responds to contrast only. It takes a padded image."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, bias=False)

    def compute_filters(self) -> Tensor:
        return 2 * (self.weight - self.weight.mean(dim=(2, 3), keepdim=True))

    def forward(self, padded: Tensor) -> Tensor:
        with disable_autocast(padded):
            return F.conv2d(padded, self.compute_filters())


class ThresholdedStem(ZeroMeanConv):
    """Contrast minus a threshold that is linear in the pixel's color, as one convolution.

    The network thus sees the brightness wherever there is detail, and after ReLU a constant region is still zero.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.thresholds = nn.Parameter(torch.full([outputs, 2, inputs], _INITIAL_STEM_THRESHOLD))

    def forward(self, padded: Tensor) -> Tensor:
        at_black, at_white = (_STEM_THRESHOLD_GAIN * self.thresholds.abs()).unbind(1)
        slopes = F.pad((at_white - at_black)[..., None, None], (1, 1, 1, 1))
        with disable_autocast(padded):
            return F.conv2d(padded, self.compute_filters() - slopes, -at_black.sum(dim=1))


class SubpixelContrastConv(nn.Conv2d):
    """A 1×1 convolution of RGB subpixel channels that ignores each color's mean."""

    GAIN = 4
    """Brings differences between subpixels to the magnitude of differences between input pixels."""

    def __init__(self, scale: int, outputs: int) -> None:
        super().__init__(3 * scale**2, outputs, 1, bias=False)

    def forward(self, subpixels: Tensor) -> Tensor:
        by_color = self.weight.unflatten(1, (-1, 3))
        filters = (by_color - by_color.mean(dim=1, keepdim=True)).flatten(1, 2)
        with disable_autocast(subpixels):
            return F.conv2d(subpixels, self.GAIN * filters)
