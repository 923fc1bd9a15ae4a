"""The stochastic stage: a GAN that starts with the output of its twin. The stage's output is their difference."""

import copy
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from trainers.data.batches import Batch
from trainers.networks.gan_residual import GanResidual
from trainers.networks.texture_branch import TextureBranch
from trainers.options import TwinOptions
from trainers.tasks.base import Losses, TrainingRun, TrainingTask
from trainers.tasks.texture import GanTask
from trainers.utils.warm_start import transfer_weights


def _compute_twin_loss(result: Tensor, target: Tensor, options: TwinOptions | None) -> Tensor:
    return (F.mse_loss if options and options.colour == "l2" else F.l1_loss)(result, target)


class TwinTask(TrainingTask):
    phase = "twin"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        assert run.options.twin
        self.spec = run.options.twin.network
        self.trainable["main"] = self.spec.build(run.options.scale)

    def compute_losses(self, batch: Batch) -> Losses:
        with self.autocast():
            result = self.predict(batch.low_resolution)
        yield "main", {"colour": _compute_twin_loss(result, batch.target, self.run.options.twin)}


class StochasticTask(GanTask):
    """The generator is a copy of the `[twin]` network or, without that table, the deterministic one with a branch."""

    phase = "stochastic"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        self.options, scale = run.options.stochastic, run.options.scale
        twin = self.load_prerequisite("twin" if run.options.twin else "deterministic")
        self.twin = twin.network
        if run.options.twin:
            self.spec, self.trainable["main"] = twin.header.network, copy.deepcopy(self.twin).requires_grad_()
        else:
            self.spec, self.trainable["main"] = (
                run.options.stochastic.branch,
                run.options.stochastic.branch.build(scale),
            )
            features = {key: tensor for key, tensor in self.twin.state_dict().items() if not key.startswith("tail")}
            transfer_weights(self.trainable["main"], features, scale, scale)
        self.add_loss_networks()

    def warm_start(self, init: Path) -> None:
        super().warm_start(init)
        self.warm_start_discriminator(init, self.phase)

    def compute_color_loss(self, result: Tensor, target: Tensor) -> Tensor:
        return _compute_twin_loss(result, target, self.run.options.twin)

    def compute_losses(self, batch: Batch) -> Losses:
        with self.autocast():
            twin, result = self._run_twin_and_gan(batch.low_resolution)
        yield from self.compute_texture_losses(batch, result, batch.select_texture_target(twin), {})

    def predict(self, image: Tensor) -> Tensor:
        return self._run_twin_and_gan(image)[1]

    def get_export_network(self) -> nn.Module:
        main = self.trainable["main"]
        return main if isinstance(main, TextureBranch) else GanResidual(main, self.twin)

    def _run_twin_and_gan(self, image: Tensor) -> tuple[Tensor, Tensor]:
        twin, main = self.twin(image), self.trainable["main"]
        return twin, twin + main(image, twin) if isinstance(main, TextureBranch) else main(image)
