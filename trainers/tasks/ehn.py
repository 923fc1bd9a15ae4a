"""The EHN: the detail of synthetic references, under equation 2 of DHN."""

import numpy as np
import torch
from torch import Tensor

from sdk.reference.transfer.fusion import fuse_residuals
from trainers.data.batches import Batch, to_tensor
from trainers.data.dataset import ImagePair
from trainers.data.synthetic_references import synthesize_references
from trainers.losses.luma import to_luma
from trainers.tasks.base import Losses, TrainingRun, TrainingTask
from trainers.tasks.ihn import merge_chroma

_MIN_SQUARED_ERROR = (1 / 255) ** 2


class EhnTask(TrainingTask):
    phase = "ehn"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        self.options = run.options.ehn
        self.ihn = self.load_prerequisite("ihn").network
        self.spec = self.options.network
        self.trainable["main"] = self.spec.build(run.options.scale)

    @property
    def supports_cuda_graph(self) -> bool:
        """References are synthesized on the host."""
        return False

    def compute_losses(self, batch: Batch) -> Losses:
        target = to_luma(batch.target)
        intermediate, maps = self._extract_detail(to_luma(batch.low_resolution), target, int(torch.randint(2**31, ())))

        def compute_log_error(detail: Tensor) -> Tensor:
            """The logarithm weights one decibel equally in every patch."""
            return ((intermediate + detail - target).square().mean(dim=(-3, -2, -1)) + _MIN_SQUARED_ERROR).log().mean()

        yield "main", {"alone": compute_log_error(maps[:, :, :1]), "together": compute_log_error(_fuse_maps(maps))}

    def predict_validation(self, pair: ImagePair) -> Tensor:
        image, target = (to_tensor([x], self.run.context.device) for x in (pair.low_resolution, pair.ground_truth))
        intermediate, maps = self._extract_detail(to_luma(image), to_luma(target), target.numel())
        return merge_chroma(intermediate + _fuse_maps(maps), image)

    def _extract_detail(self, luma: Tensor, target: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Return the IHN's result, and the EHN's for each reference and patch."""
        count, patches = self.options.references, [x[:, 0].contiguous().cpu().numpy() for x in (luma, target)]
        arrays = synthesize_references(patches[0], patches[1], count, np.random.default_rng(seed))
        references, downsampled = (torch.from_numpy(array)[:, None].to(luma) for array in arrays)
        with self.autocast():
            intermediate, reconstructed = self.ihn(torch.cat([luma, downsampled])).split([len(luma), len(references)])
            inputs = references - reconstructed, reconstructed, intermediate.repeat(count, 1, 1, 1)
            return intermediate, self.trainable["main"](*inputs).unflatten(0, (count, -1))


def _fuse_maps(maps: Tensor) -> Tensor:
    return fuse_residuals([(reference[:, :1], reference[:, 1:]) for reference in maps])[0]
