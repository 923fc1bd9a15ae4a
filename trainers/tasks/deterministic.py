"""The deterministic stage: regression under equation 4."""

from pathlib import Path

from engines.utils.files import hash_file
from trainers.data.batches import Batch
from trainers.losses.gabor import OrientationLoss
from trainers.losses.gradient import gradient_loss
from trainers.losses.luma import luma_loss
from trainers.losses.sharpness import sharpness_loss
from trainers.networks.third_party import ThirdPartyNetwork, ThirdPartySpec, load_descriptor
from trainers.options import resolve_sample_count
from trainers.storage.serialization import has_sdk_header
from trainers.storage.weights import find_latest_weights, load_weights
from trainers.tasks.base import Losses, TrainingRun, TrainingTask


def load_third_party_network(init: Path) -> tuple[ThirdPartyNetwork, Path] | None:
    """Return the network in `init` and its file, if it is another tool's weights or was fine-tuned from them."""
    path = init if init.is_file() else find_latest_weights(init, "deterministic")
    if not path.is_file():
        return None
    network = load_weights(path).network if has_sdk_header(path) else ThirdPartyNetwork(load_descriptor(path))
    return (network, path) if isinstance(network, ThirdPartyNetwork) else None


class DeterministicTask(TrainingTask):
    phase = "deterministic"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        self.options = run.options.deterministic
        self.spec = self.options.network
        if isinstance(self.spec, ThirdPartySpec) and run.init and (loaded := load_third_party_network(run.init)):
            self.trainable["main"], self.sources["init"] = loaded[0].requires_grad_(), hash_file(loaded[1])
        else:
            self.trainable["main"] = self.spec.build(run.options.scale)
        if self.options.orientation_weight:
            self.orientation = OrientationLoss(self.options.patch * run.options.scale)

    def warm_start(self, init: Path) -> None:
        if not isinstance(self.spec, ThirdPartySpec):  # That network was built from its weights.
            super().warm_start(init)

    def compute_losses(self, batch: Batch) -> Losses:
        options = self.options
        with self.autocast():
            result = self.predict(batch.low_resolution)
        # Equations 1 to 3 are all linear in the image, so each is a function of the error alone.
        error = result - batch.target
        terms = {"colour": luma_loss(error) if options.colour == "luma" else error.abs().mean()}
        subset = error[: resolve_sample_count(options.structure_patches)]
        if weight := options.gradient_weight:
            terms["gradient"] = weight * gradient_loss(subset, resolve_sample_count(options.gradient_samples))
        if weight := options.orientation_weight:
            terms["orientation"] = weight * self.orientation(subset, resolve_sample_count(options.orientation_samples))
        if weight := options.sharpness_weight:
            terms["sharpness"] = weight * sharpness_loss(result, batch.target)
        yield "main", terms | self.compute_flicker_term(batch.low_resolution, result)
