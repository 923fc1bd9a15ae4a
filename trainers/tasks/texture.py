"""What the phases with perceptual and adversarial losses share."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import parametrize

from sdk.errors import OptionError
from sdk.torch_utils.perceptual import Lpips, Vgg16
from trainers.data.batches import Batch
from trainers.losses.adversarial import adversarial_loss
from trainers.losses.artifacts import band_energy_loss, checkerboard_loss, excess_detail_loss
from trainers.losses.sharpness import sharpness_loss
from trainers.networks.layers import crop_randomly
from trainers.networks.srgan import SrganDiscriminatorSpec
from trainers.options import GanOptions, TextureOptions, resolve_sample_count
from trainers.storage.checkpoint import CheckpointHeader, get_checkpoint_path, select_tensors
from trainers.storage.serialization import load_tensors
from trainers.tasks.base import Losses, TrainingTask

_CROP_MARGIN = 4
"""A random crop keeps the strides of VGG-16 and the discriminator from aligning with the subpixel grid, which would
reward a periodic pattern."""


class TextureTask(TrainingTask):
    options: TextureOptions
    vgg: Vgg16
    min_vgg_size: ClassVar[int] = 16

    def add_discriminator(self) -> None:
        """Build the discriminator, if the options have one."""
        size = self.options.patch * self.run.options.scale
        min_size = self.min_vgg_size * (2 if self.options.perceptual_half_size else 1)
        if size < min_size:
            raise OptionError(f"{self.phase}.patch={self.options.patch}. Expected patch × scale ≥ {min_size}.")
        has_fixed_size = isinstance(self.options.discriminator, SrganDiscriminatorSpec)
        self.crop_margin = 0 if has_fixed_size else min(_CROP_MARGIN, size - min_size)
        if self.options.discriminator:
            self.trainable["discriminator"] = self.options.discriminator.build(size)

    def warm_start_discriminator(self, run_directory: Path, phase: str) -> None:
        """Copy the discriminator from that checkpoint, if it exists and has one of the same shape."""
        path = get_checkpoint_path(run_directory, phase)
        if "discriminator" in self.trainable and path.is_file():
            state = select_tensors(load_tensors(path, CheckpointHeader)[0], "networks/discriminator.")
            shapes = [
                {key: x.shape for key, x in s.items()} for s in (state, self.trainable["discriminator"].state_dict())
            ]
            if shapes[0] == shapes[1]:
                self.trainable["discriminator"].load_state_dict(state)

    @abstractmethod
    def compute_feature_terms(self, result: Sequence[Tensor], target: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the weighted losses between two lists of `self.vgg`'s feature maps."""

    def compute_color_loss(self, result: Tensor, target: Tensor) -> Tensor:
        """Return the unweighted pixel loss."""
        return F.l1_loss(result, target)

    def compute_texture_losses(self, batch: Batch, result: Tensor, target: Tensor, terms: dict[str, Tensor]) -> Losses:
        """Yield `terms` with the shared losses of the main network, then the discriminator's."""
        options = self.options
        if options.colour_weight:
            terms["colour"] = options.colour_weight * self.compute_color_loss(result, target)
        if options.sharpness_weight:
            terms["sharpness"] = options.sharpness_weight * sharpness_loss(result, target)
        if options.excess_weight:
            terms["excess"] = options.excess_weight * excess_detail_loss(result, target)
        if options.grid_weight:
            terms["grid"] = options.grid_weight * checkerboard_loss(result - target, self.run.options.scale)
        if options.contrast_weight:
            terms["contrast"] = options.contrast_weight * band_energy_loss(result, target)

        upsampled = F.interpolate(batch.low_resolution, result.shape[2:], mode="bilinear")
        result, target, upsampled = crop_randomly(
            torch.cat([result, target, upsampled], dim=1), self.crop_margin
        ).chunk(3, 1)
        target, upsampled = target.detach(), upsampled.detach()
        with self.autocast():
            features = [self.vgg(_halve_image(x) if options.perceptual_half_size else x) for x in (result, target)]
        terms |= self.compute_feature_terms(*features)
        if "discriminator" not in self.trainable:
            yield "main", terms
            return
        discriminator = self.trainable["discriminator"]
        with parametrize.cached():
            for module in discriminator.modules():
                getattr(module, "weight", None)  # Computes each spectral norm once, in FP32.
            with self.autocast():
                fake, real = (
                    discriminator(x, upsampled, maps) for x, maps in zip((result, target), features, strict=True)
                )
        yield "main", terms | {"adversarial": options.adversarial_weight * adversarial_loss(fake, is_real=True)}
        yield (
            "discriminator",
            {"real": adversarial_loss(real, is_real=True), "fake": adversarial_loss(fake, is_real=False)},
        )


class GanTask(TextureTask):
    """A phase whose perceptual loss is LPIPS, or SRGAN's squared distance between the deepest feature maps."""

    options: GanOptions

    def add_loss_networks(self) -> None:
        """Build the discriminator and load VGG-16."""
        self.add_discriminator()
        self.lpips = Lpips()
        self.vgg = self.lpips.vgg

    def compute_feature_terms(self, result: Sequence[Tensor], target: Sequence[Tensor]) -> dict[str, Tensor]:
        count = resolve_sample_count(self.options.perceptual_patches)
        result, target = ([maps[:count] for maps in features] for features in (result, target))
        if self.options.perceptual == "lpips":
            distance = self.lpips.distance(result, target)
        else:
            distance = F.mse_loss(result[-1].float(), target[-1].float())
        return {"perceptual": self.options.perceptual_weight * distance}


def _halve_image(image: Tensor) -> Tensor:
    """Downsample by two with a 4×4 filter whose response at the Nyquist frequency is zero."""
    return F.avg_pool2d(F.avg_pool2d(image.contiguous(), 2, 1), 3, 2, 1, count_include_pad=False)
