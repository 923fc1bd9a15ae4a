"""The fusion stage: texture where there is no structure, under equation 5."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from trainers.data.batches import Batch
from trainers.data.cache import PackedArrays
from trainers.data.dataset import DatasetSplits
from trainers.data.structure_masks import load_structure_masks
from trainers.losses.guided import guided_loss
from trainers.storage.weights import Phase
from trainers.tasks.base import Losses, TrainingRun, TrainingTask


class FusionTask(TrainingTask):
    phase: ClassVar[Phase] = "fusion"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        self.deterministic = self.load_prerequisite("deterministic").network
        self.stochastic = self.load_prerequisite("stochastic").network
        self.trainable["main"] = self._create_network()

    def _create_network(self) -> nn.Module:
        self.spec = self.run.options.fusion.network
        return self.spec.build(self.run.options.scale)

    def load_masks(self, dataset: DatasetSplits, indexes: Sequence[int]) -> PackedArrays:
        checksum, device = self.sources["deterministic"], self.run.context.device
        with self.autocast():
            return load_structure_masks(dataset, indexes, self.deterministic, checksum, device)

    def compute_losses(self, batch: Batch) -> Losses:
        yield "main", {"guided": self._fuse_batch(batch)[1]}

    def predict(self, image: Tensor) -> Tensor:
        return self._run_cascade(image)[0]

    def _run_cascade(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        deterministic = self.deterministic(image)
        stochastic = self.stochastic(image, deterministic).float()
        return self.trainable["main"](image, deterministic, stochastic), deterministic, stochastic

    def _fuse_batch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fused patches, their guided regression loss, and the deterministic patches."""
        assert batch.structural is not None
        with self.autocast():
            fused, deterministic, stochastic = self._run_cascade(batch.low_resolution)
        return fused, guided_loss(fused, deterministic, stochastic, batch.structural), deterministic
