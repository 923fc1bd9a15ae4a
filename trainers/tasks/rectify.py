"""Local statistical rectification: the fusion network continues to train, under equation 14."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from sdk.torch_utils.perceptual import Lpips
from trainers.data.batches import Batch
from trainers.losses.local_statistics import local_correlation_loss, local_gram_loss
from trainers.options import RectifyOptions, resolve_sample_count
from trainers.tasks.base import Losses, TrainingRun
from trainers.tasks.fusion import FusionTask
from trainers.tasks.texture import TextureTask


class RectifyTask(FusionTask, TextureTask):
    phase = "rectify"
    options: RectifyOptions
    min_vgg_size = 40  # One 5×5 window of pool3.

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        self.options, self.lpips = run.options.rectify, Lpips()
        self.vgg = self.lpips.vgg
        self.add_discriminator()
        self.warm_start_discriminator(run.directory, "stochastic")

    def _create_network(self) -> nn.Module:
        fusion = self.load_prerequisite("fusion")
        self.spec = fusion.header.network
        return fusion.network.requires_grad_()

    def warm_start(self, init: Path) -> None:
        """This phase always continues from this run's fusion phase."""

    def compute_losses(self, batch: Batch) -> Losses:
        fused, guided, deterministic = self._fuse_batch(batch)
        terms = {"guided": self.options.guided_weight * guided}
        yield from self.compute_texture_losses(batch, fused, batch.select_texture_target(deterministic), terms)

    def compute_feature_terms(self, result: Sequence[Tensor], target: Sequence[Tensor]) -> dict[str, Tensor]:
        options = self.options
        pool2, pool3 = ([F.max_pool2d(maps[block], 2).float() for maps in (result, target)] for block in (1, 2))
        sample_count = resolve_sample_count(options.correlation_samples)
        terms = {
            "correlation": options.correlation_weight * local_correlation_loss(pool2[0], pool2[1], 7, sample_count),
            "gram_pool3": options.gram_pool3_weight * local_gram_loss(pool3[0], pool3[1], 5),
            "gram_conv4": options.gram_conv4_weight * local_gram_loss(result[3].float(), target[3].float(), 3),
        }
        if options.lpips_weight:
            terms["lpips"] = options.lpips_weight * self.lpips.distance(result, target)
        return terms
