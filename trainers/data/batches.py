"""From uint8 patches to the batch of a step: downsampling, color augmentation and target sharpening, on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from sdk.imaging.resize import downsample_plane
from trainers.data.patches import FILTER_RADIUS, Patches
from trainers.losses.luma import to_luma
from trainers.options import TargetSharpeningOptions

_SWAP_PROBABILITY = 1 / 3
_SEVERE_DEGRADATION = 0.25
"""The mean error of an input, relative to its mean difference between adjacent pixels."""


@dataclass(frozen=True)
class Batch:
    """N×C×H×W floats in [0, 1]."""

    low_resolution: Tensor
    target: Tensor
    is_degraded: Tensor
    """N×1×1×1, true where a degradation has masked the input's fine detail."""
    structural: Tensor | None = None

    def select_texture_target(self, deterministic: Tensor) -> Tensor:
        """Return the target, but `deterministic` for degraded inputs, whose blocks and ringing texture would trace."""
        return torch.where(self.is_degraded, deterministic.detach(), self.target)


class BatchBuilder:
    def __init__(
        self,
        scale: int,
        patch_size: int,
        swap_channels: bool,
        sharpening: TargetSharpeningOptions,
        device: torch.device,
    ) -> None:
        self.margin, self.swap_channels, self.sharpening = FILTER_RADIUS * scale, swap_channels, sharpening
        self.downsampling = _build_downsampling_matrix(scale, patch_size).to(device)
        sigma, positions = sharpening.sigma * scale, torch.arange(patch_size * scale, device=device)
        self.gaussian = F.normalize((-0.5 * ((positions[:, None] - positions) / sigma) ** 2).exp(), p=1, dim=1)
        self.radius = math.ceil(sigma)

    @torch.no_grad()
    def build_batch(self, patches: Patches) -> Batch:
        """Convert `patches`, which are on this builder's device."""
        planar = {name: tensor.permute(0, 3, 1, 2) for name, tensor in patches.items()}
        # Centered, so that the rounding of TF32 products stays far below one code value.
        centered = planar["ground_truth"].to(torch.float32, memory_format=torch.contiguous_format).sub_(128)
        clean = (self.downsampling @ (centered @ self.downsampling.T) + 128).round().clamp(0, 255)
        low_resolution = (
            torch.where(planar["use_degraded"], planar["degraded"], clean) if "degraded" in planar else clean
        )
        is_degraded = _is_severely_degraded(low_resolution, clean)
        target = centered[..., self.margin : -self.margin, self.margin : -self.margin]
        if self.sharpening.amount:
            target = self._sharpen_target(target)
        if self.swap_channels:
            is_swapped = torch.rand(is_degraded.shape, device=clean.device) < _SWAP_PROBABILITY
            low_resolution, target = (torch.where(is_swapped, x.flip(1), x) for x in (low_resolution, target))
        return Batch(
            (low_resolution / 255).contiguous(memory_format=torch.channels_last),
            (target + 128).div_(255),
            is_degraded,
            planar["structural"] / 255 if "structural" in planar else None,
        )

    def _sharpen_target(self, centered: Tensor) -> Tensor:
        luma, options = to_luma(centered), self.sharpening
        sharpened = luma + options.amount * (luma - self.gaussian @ (luma @ self.gaussian.T))
        maximum, negated_minimum = (F.max_pool2d(x, 2 * self.radius + 1, 1, self.radius) for x in (luma, -luma))
        sharpened = sharpened.clamp(-negated_minimum, maximum).lerp(sharpened, options.overshoot)
        return (centered + (sharpened - luma)).clamp_(-128, 127)


def _build_downsampling_matrix(scale: int, patch_size: int) -> Tensor:
    """Return MATLAB's bicubic downsampling of one axis, from a patch with its margins to `patch_size` samples."""
    impulses = np.eye((patch_size + 2 * FILTER_RADIUS) * scale, dtype=np.float32).repeat(scale, axis=1)
    responses = [downsample_plane(np.ascontiguousarray(column), scale) for column in np.hsplit(impulses, len(impulses))]
    return torch.from_numpy(np.hstack(responses)[FILTER_RADIUS:-FILTER_RADIUS])


def _is_severely_degraded(low_resolution: Tensor, clean: Tensor) -> Tensor:
    def measure(difference: Tensor) -> Tensor:
        return difference.abs().mean(dim=(1, 2, 3), keepdim=True)

    luma = to_luma(clean)
    contrast = (measure(luma.diff(dim=2)) + measure(luma.diff(dim=3))) / 2
    return measure(to_luma(low_resolution) - luma) > _SEVERE_DEGRADATION * contrast


def to_tensor(images: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Convert uint8 H×W×C images to one N×C×H×W float tensor."""
    return torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2) / 255


def to_image(tensor: Tensor) -> np.ndarray:
    """Convert a C×H×W float tensor to a rounded uint8 H×W×C image."""
    return tensor.float().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
