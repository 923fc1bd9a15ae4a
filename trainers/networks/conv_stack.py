"""A plain stack of 3×3 convolutions: the structure that runs nearest the hardware's limit, in INT8 above all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_THRESHOLD_GAIN = 0.25
"""Features are small, so thresholds are scaled down to suit the learning rate of the filters."""
_INITIAL_THRESHOLD = 1e-4
_GEOMETRY = ([1, 1], [1, 1], [1, 1])
"""Stride, padding and dilation."""


class ConvRelu(nn.Conv2d):
    """A 3×3 convolution with ReLU. It starts near the identity, which trains a deep stack as skip connections would.

    Its bias is never positive, so zero stays zero: a constant region stays constant at any precision, up to the
    image's border. As a threshold, the bias separates weak noise from detail.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, bias=False)
        self.threshold = nn.Parameter(torch.full([channels], _INITIAL_THRESHOLD))
        with torch.no_grad():
            self.weight.mul_(0.5).add_(nn.init.dirac_(torch.empty_like(self.weight)))

    def forward(self, features: Tensor) -> Tensor:
        return F.conv2d(features, self.weight, _compute_bias(self.threshold), padding=1).relu_()


class ConvStack(nn.Sequential):
    def __init__(self, channels: int, layer_count: int) -> None:
        super().__init__(*(ConvRelu(channels) for _ in range(layer_count)))
        self.perturb: Callable[[Tensor], Tensor] | None = None
        """If set, it is applied to the input and to each layer's output."""

    def forward(self, features: Tensor) -> Tensor:
        perturb = self.perturb or (lambda features: features)
        if len(self) and features.is_cuda and torch.is_autocast_enabled("cuda"):
            return self._run_fused(features, perturb)
        features = perturb(features)
        for layer in self:
            features = perturb(layer(features))
        return features

    def _run_fused(self, features: Tensor, perturb: Callable[[Tensor], Tensor]) -> Tensor:
        """Cast all parameters at once, and launch one cuDNN kernel for each layer in place of three."""
        dtype = torch.get_autocast_dtype("cuda")
        filters = torch.stack([layer.get_parameter("weight").permute(0, 2, 3, 1) for layer in self]).to(dtype)
        biases = _compute_bias(torch.stack([layer.get_parameter("threshold") for layer in self])).to(dtype)
        features = perturb(features.to(dtype, memory_format=torch.channels_last))
        for weight, bias in zip(filters.unbind(), biases.unbind(), strict=True):
            features = perturb(_CudnnConvRelu.apply(features, weight.permute(0, 3, 1, 2), bias))
        return features


def _compute_bias(threshold: Tensor) -> Tensor:
    return -_THRESHOLD_GAIN * threshold.abs()


class _CudnnConvRelu(torch.autograd.Function):
    """`torch.cudnn_convolution_relu`, which has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        output = torch.cudnn_convolution_relu(features, weight, bias, *_GEOMETRY, 1)
        ctx.save_for_backward(features, weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        features, weight, output = ctx.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient.contiguous(memory_format=torch.channels_last), output, 0)
        return torch.ops.aten.convolution_backward(
            gradient, features, weight, [len(weight)], *_GEOMETRY, False, [0, 0], 1, list(ctx.needs_input_grad)
        )
