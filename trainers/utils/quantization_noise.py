"""Simulating INT8 activations during training."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor, nn

from trainers.networks.conv_stack import ConvStack

_QUANTIZED_VALUE_COUNT = 128
"""Of INT8's 255: a batch of patches spans about half of the range that calibration finds."""
_LAYER_OFFSET, _MAX_OFFSET = 264, 2**15


@contextmanager
def inject_quantization_noise(network: nn.Module) -> Iterator[None]:
    """Add uniform noise of one quantization step to the nonzero features of every `ConvStack` in `network`.

    Unlike rounding, noise has a gradient, which narrows the features' range and lowers the gain of later layers.
    """
    samples: dict[int, Tensor] = {}
    offsets = count(0, _LAYER_OFFSET)

    def add_noise(features: Tensor) -> Tensor:
        size = features.numel()
        if size not in samples:  # Generating it is slow on a CPU, so all layers read one sample, at different offsets.
            samples[size] = features.new_empty(size + _MAX_OFFSET).uniform_(-0.5, 0.5)
        noise = samples[size].as_strided(features.shape, features.stride(), next(offsets) % _MAX_OFFSET)
        step = features.amax() / _QUANTIZED_VALUE_COUNT
        return torch.addcmul(features, noise.to(features.dtype) * features.detach().sign(), step)

    stacks = [module for module in network.modules() if isinstance(module, ConvStack)]
    previous = [stack.perturb for stack in stacks]
    for stack in stacks:
        stack.perturb = add_noise
    try:
        yield
    finally:
        for stack, perturb in zip(stacks, previous, strict=True):
            stack.perturb = perturb
