"""The interface between a training phase and the loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from sdk.errors import OptionError
from trainers.data.batches import Batch, to_tensor
from trainers.data.cache import PackedArrays
from trainers.data.dataset import DatasetSplits, ImagePair
from trainers.losses.flicker import flicker_loss
from trainers.networks import StageSpec
from trainers.networks.gan_residual import GanResidual
from trainers.networks.third_party import ThirdPartyNetwork
from trainers.options import PhaseOptions, TrainingOptions, resolve_sample_count
from trainers.storage.weights import LoadedWeights, Phase, find_latest_weights, get_weights_path, load_weights
from trainers.utils.distributed import DistributedContext
from trainers.utils.warm_start import transfer_weights

type Losses = Iterator[tuple[str, dict[str, Tensor]]]


@dataclass(frozen=True)
class TrainingRun:
    directory: Path
    options: TrainingOptions
    context: DistributedContext
    init: Path | None = None
    """The run directory or the weights file to start from."""


class TrainingTask(nn.Module, ABC):
    """One phase of training. `trainable` holds the networks that learn; `trainable["main"]` is the one that is kept."""

    phase: ClassVar[Phase]
    spec: StageSpec

    def __init__(self, run: TrainingRun) -> None:
        super().__init__()
        self.run = run
        self.trainable = nn.ModuleDict()
        self.sources: dict[str, str] = {}

    @property
    def phase_options(self) -> PhaseOptions:
        return getattr(self.run.options, self.phase)

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether a step is known to be free of host synchronization, which other packages' networks may have."""
        return all(type(module).__module__.startswith(("trainers.", "sdk.", "torch.")) for module in self.modules())

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context for forward passes."""
        third_party = [module.descriptor for module in self.modules() if isinstance(module, ThirdPartyNetwork)]
        is_supported = self.run.context.has_bf16 and all(descriptor.supports_bfloat16 for descriptor in third_party)
        enabled = self.run.options.mixed_precision and is_supported
        return torch.autocast(self.run.context.device.type, torch.bfloat16, enabled, cache_enabled=False)

    @abstractmethod
    def compute_losses(self, batch: Batch) -> Losses:
        """Yield the name of a network and its weighted loss terms. The loop updates that network before it resumes."""

    def predict(self, image: Tensor) -> Tensor:
        """Return the upscaled RGB `image`."""
        return self.trainable["main"](image)

    def predict_validation(self, pair: ImagePair) -> Tensor:
        """Return the image to score against the ground truth of `pair`."""
        return self.predict(to_tensor([pair.low_resolution], self.run.context.device))

    def get_export_network(self) -> nn.Module:
        """Return the network that goes into the weights file."""
        return self.trainable["main"]

    def load_masks(self, dataset: DatasetSplits, indexes: Sequence[int]) -> PackedArrays | None:
        """Return a structure mask for each training image in `indexes`, if the losses need them."""
        return None

    def compute_flicker_term(self, inputs: Tensor, outputs: Tensor) -> dict[str, Tensor]:
        """Return the weighted flicker loss of the main network, which gave `outputs` for `inputs`, if it is enabled."""
        options = self.phase_options
        if not options.flicker_weight:
            return {}
        subset = slice(resolve_sample_count(options.flicker_patches))
        with self.autocast():
            loss = flicker_loss(self.trainable["main"], inputs[subset], outputs[subset])
        return {"flicker": options.flicker_weight * loss}

    def warm_start(self, init: Path) -> None:
        """Copy this phase's weights from `init`. Their scale and depth may differ, and they may be narrower."""
        stage: Phase = "stochastic" if self.phase == "twin" else self.phase
        weights = load_weights(init if init.is_file() else find_latest_weights(init, stage))
        source, expected = (
            spec.model_dump(exclude={"layers", "guided"}) for spec in (weights.header.network, self.spec)
        )
        if source["kind"] == "plain" and expected["kind"] == "plain":
            source["channels"] = max(source["channels"], expected["channels"])
        if source != expected:
            raise OptionError(
                f"The {self.phase} network of --init is {weights.header.network}, but the preset has {self.spec}. "
                "Use a preset with that network."
            )
        network = weights.network
        if isinstance(network, GanResidual):
            network = network.twin if self.phase == "twin" else network.gan
        transfer_weights(self.trainable["main"], network.state_dict(), self.run.options.scale, weights.header.scale)
        self.sources["init"] = weights.checksum

    def load_prerequisite(self, phase: Phase) -> LoadedWeights:
        """Load the weights of an earlier `phase` of this run, and record their checksum."""
        weights = load_weights(get_weights_path(self.run.directory, phase))
        if weights.header.scale != self.run.options.scale:
            raise OptionError(
                f"The {phase} weights in {self.run.directory} have scale {weights.header.scale}, not "
                f"{self.run.options.scale}. Pass --scale {weights.header.scale}."
            )
        self.sources[phase] = weights.checksum
        return weights
