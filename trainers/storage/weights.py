"""Trained networks on disk. A weights file describes its own network, so no caller restates it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import nn

from engines.utils.files import hash_file
from sdk.errors import ModelError, NotFoundError
from sdk.utils.schema import StrictModel
from trainers.networks import StageSpec
from trainers.networks.gan_residual import GanResidual
from trainers.networks.texture_branch import TextureBranch
from trainers.networks.third_party import ThirdPartyNetwork, ThirdPartySpec, build_descriptor
from trainers.storage.serialization import load_tensors, save_tensors

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "shipped"

Phase = Literal["deterministic", "refine", "twin", "stochastic", "fusion", "rectify", "ihn", "ehn"]
FINE_TUNING_PHASES: dict[Phase, Phase] = {"deterministic": "refine", "fusion": "rectify"}
"""The phase that continues to train each stage's network."""


class WeightsHeader(StrictModel):
    phase: Phase
    scale: int
    network: StageSpec
    steps: int
    sources: dict[str, str]
    """The checksums of the earlier phases' weights that these were trained with."""


@dataclass(frozen=True)
class LoadedWeights:
    network: nn.Module
    header: WeightsHeader
    checksum: str


def get_weights_path(run_directory: Path, phase: Phase) -> Path:
    """Return the path that `phase` writes."""
    return run_directory / f"{phase}.safetensors"


def find_latest_weights(run_directory: Path, stage: Phase) -> Path:
    """Return the fine-tuned weights of `stage`, unless there are none or `stage` has been trained again since."""
    path = get_weights_path(run_directory, stage)
    fine_tuned = get_weights_path(run_directory, FINE_TUNING_PHASES.get(stage, stage))
    if fine_tuned == path or not fine_tuned.is_file():
        return path
    source_checksum = load_tensors(fine_tuned, WeightsHeader)[1].sources.get(stage)
    return path if path.is_file() and hash_file(path) != source_checksum else fine_tuned


def save_weights(path: Path, network: nn.Module, header: WeightsHeader) -> None:
    """Write the state of `network` atomically."""
    save_tensors(path, network.state_dict(), header)


def load_weights(path: Path) -> LoadedWeights:
    """Return the network in `path`, frozen and in evaluation mode."""
    if not path.is_file():
        stage = "stochastic" if path.stem == "twin" else path.stem
        raise NotFoundError(f"{path} does not exist. Train it first: sr-train --stage {stage} -o {path.parent}")
    tensors, header = load_tensors(path, WeightsHeader)
    network: nn.Module
    if isinstance(header.network, ThirdPartySpec):
        state = {key.removeprefix("network."): tensor for key, tensor in tensors.items()}
        network = ThirdPartyNetwork(build_descriptor(state, path))
    else:
        network = header.network.build(header.scale)
    if header.phase == "stochastic" and not isinstance(network, TextureBranch):
        network = GanResidual(network, copy.deepcopy(network))
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:
        raise ModelError(f"The tensors in {path} do not fit its network, {header.network}. Train it again.") from error
    return LoadedWeights(network.eval().requires_grad_(False), header, hash_file(path))
