"""Initializing a network from a trained one of another depth, width or scale."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional as F

from trainers.networks.conv_stack import ConvRelu

_SUBPIXEL_AXES = {
    **dict.fromkeys(["tail.weight", "gate.weight", "gate.bias"], 0),
    **dict.fromkeys(["guide.weight", "smooth.weight", "texture.weight"], 1),
}
"""The axis of subpixel channels in each tensor that has one."""


def transfer_weights(network: nn.Module, state: Mapping[str, Tensor], scale: int, source_scale: int) -> None:
    """Load the tensors of `state` that fit `network`, so that it starts near the source network's function.

    Added layers start as the identity. Added channels keep their initial filters, and do not yet affect the others.
    Subpixel channels are resampled from `source_scale` to `scale`.
    """
    for name, module in network.named_modules():
        if isinstance(module, ConvRelu) and f"{name}.weight" not in state:
            nn.init.dirac_(module.weight)
    for key, target in network.state_dict().items():
        if key not in state:
            continue
        source = state[key]
        axis = _SUBPIXEL_AXES.get(key)
        if axis is not None and source.shape[axis] * scale**2 == target.shape[axis] * source_scale**2:
            source = _resample_subpixels(source, axis, scale, source_scale)
        is_wider = key.startswith(("head.", "body.", "tail.")) and source.ndim == target.ndim
        if source.shape == target.shape:
            target.copy_(source)
        elif is_wider and all(map(int.__le__, source.shape, target.shape)):
            target[: len(source)] = 0
            target[tuple(map(slice, source.shape))] = source


def _resample_subpixels(tensor: Tensor, axis: int, scale: int, source_scale: int) -> Tensor:
    if scale == source_scale:
        return tensor
    moved = tensor.movedim(axis, 0)
    grid = moved.reshape(source_scale, source_scale, -1).permute(2, 0, 1)[None]
    grid = F.interpolate(grid, (scale, scale), mode="bilinear")[0].permute(1, 2, 0)
    gain = (source_scale / scale) ** 2 if axis else 1  # A sum over input subpixels keeps its magnitude.
    return gain * grid.reshape(-1, *moved.shape[1:]).movedim(0, axis)
