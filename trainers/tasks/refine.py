"""Refinement: the deterministic network continues to train, with perceptual and adversarial losses."""

from pathlib import Path

from trainers.data.batches import Batch
from trainers.tasks.base import Losses, TrainingRun
from trainers.tasks.texture import GanTask


class RefineTask(GanTask):
    phase = "refine"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        assert run.options.refine
        self.options, deterministic = run.options.refine, self.load_prerequisite("deterministic")
        self.spec, self.trainable["main"] = deterministic.header.network, deterministic.network.requires_grad_()
        self.add_loss_networks()

    def warm_start(self, init: Path) -> None:
        """The generator always continues from this run's deterministic phase."""
        self.warm_start_discriminator(init, self.phase)

    def compute_losses(self, batch: Batch) -> Losses:
        with self.autocast():
            result = self.predict(batch.low_resolution)
        terms = self.compute_flicker_term(batch.low_resolution, result)
        yield from self.compute_texture_losses(batch, result, batch.target, terms)
