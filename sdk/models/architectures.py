"""The model families: their stages, and each stage's role and inputs."""

from dataclasses import dataclass
from typing import Literal

ArchitectureName = Literal["single", "dtsn", "ihn", "dhn"]
StageName = Literal["deterministic", "stochastic", "fusion", "ihn", "ehn"]
StageRole = Literal["upscaler", "texture", "fusion", "reference"]


@dataclass(frozen=True)
class StageSpec:
    """A stage has one output, named after it. Every tensor except `image` is at output resolution."""

    role: StageRole
    """`upscaler` is a model by itself, `texture` is a signed residual, and `reference` needs a reference image."""
    default_inputs: tuple[str, ...]
    """For a network that declares no `input_names`. An exported stage's inputs are those in its manifest."""
    input_channels: int = 3
    output_channels: int = 3


STAGES: dict[StageName, StageSpec] = {
    "deterministic": StageSpec("upscaler", ("image",)),
    "stochastic": StageSpec("texture", ("image",)),
    "fusion": StageSpec("fusion", ("image", "deterministic", "stochastic")),
    "ihn": StageSpec("upscaler", ("image",), 1, 1),
    "ehn": StageSpec("reference", ("difference", "reference", "ihn"), 1, 2),
}
STAGE_NAMES = tuple(STAGES)
STANDALONE_STAGES = tuple(name for name, spec in STAGES.items() if spec.role == "upscaler")
"""Any single-image upscaler can replace one of these."""


@dataclass(frozen=True)
class Architecture:
    stages: tuple[StageName, ...]
    """In execution order."""

    @property
    def upscaling_stages(self) -> tuple[StageName, ...]:
        """The stages that run without a reference image."""
        return tuple(stage for stage in self.stages if STAGES[stage].role != "reference")

    @property
    def reference_stage(self) -> StageName | None:
        return next((stage for stage in self.stages if STAGES[stage].role == "reference"), None)

    @property
    def accepts_references(self) -> bool:
        return self.reference_stage is not None


ARCHITECTURES: dict[ArchitectureName, Architecture] = {
    "single": Architecture(("deterministic",)),
    "dtsn": Architecture(("deterministic", "stochastic", "fusion")),
    "ihn": Architecture(("ihn",)),
    "dhn": Architecture(("ihn", "ehn")),
}


def get_full_architecture(stage: StageName) -> Architecture:
    """Return the architecture with the most stages among those that contain `stage`."""
    candidates = (architecture for architecture in ARCHITECTURES.values() if stage in architecture.stages)
    return max(candidates, key=lambda architecture: len(architecture.stages))
