"""A model in memory, and reading one with its checksums."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from engines.graph.program import PlanFile, ProgramStep, ShapeProfile
from engines.interfaces import Precision
from engines.utils.files import hash_bytes
from sdk.errors import ModelError, NotFoundError
from sdk.models.architectures import StageName
from sdk.models.catalog import PRETRAINED_DIRECTORY
from sdk.models.manifest import GraphPrecision, Manifest, get_graph_precision, read_manifest

_MAX_PROFILE_SIDE_LENGTH = 2048
_MAX_TENSOR_ELEMENTS = 2**30
"""Half of what TensorRT can index."""
_OPTIMAL_SIZE = {"height": 270, "width": 480}

Graphs = Mapping[StageName, Mapping[GraphPrecision, bytes]]


@dataclass(frozen=True)
class Model:
    """A manifest, and the serialized graph of each stage in each precision."""

    path: Path
    """The manifest's path."""
    manifest: Manifest
    graphs: Graphs

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def shape_profile(self) -> ShapeProfile:
        """The tile sizes that plans are built for."""
        constraints = self.manifest.sizes
        if constraints.fixed:
            return ShapeProfile(*[dict(zip(_OPTIMAL_SIZE, constraints.fixed, strict=True))] * 3)
        elements_per_pixel = max(stage.widest for stage in self.manifest.stages.values())
        min_length = constraints.round_up(1)

        def clamp_length(length: int) -> int:
            length = min(length, math.isqrt(_MAX_TENSOR_ELEMENTS // elements_per_pixel))
            return max(min_length, length - length % constraints.multiple)

        return ShapeProfile(
            min=dict.fromkeys(_OPTIMAL_SIZE, min_length),
            opt={name: clamp_length(length) for name, length in _OPTIMAL_SIZE.items()},
            max=dict.fromkeys(_OPTIMAL_SIZE, clamp_length(_MAX_PROFILE_SIDE_LENGTH)),
        )

    def drop_plans(self) -> "Model":
        """Return the model without its stages' plans, which TensorRT would run one by one and not as one engine."""
        stages = {name: stage.model_copy(update={"plan": None}) for name, stage in self.manifest.stages.items()}
        return replace(self, manifest=self.manifest.model_copy(update={"stages": stages}))

    def create_step(self, stage: StageName, precision: Precision) -> ProgramStep:
        """Return `stage` in `precision` as a program step, with its exported plan if it has one."""
        graphs, plan = self.graphs[stage], self.manifest.stages[stage].plan
        plan_file = None
        if plan and plan.precision == precision:
            plan_file = PlanFile(self.manifest.get_file_path(self.path, stage, "plan"), plan.sha256, plan.key)
        graph = onnx.load_model_from_string(graphs[get_graph_precision(precision)])
        return ProgramStep(graph, self.shape_profile, plan_file, graphs["fp32"])


def read_model(path: Path) -> Model:
    """Read the model whose manifest is at `path`. Raises `ModelError` if a checksum does not match."""
    manifest = read_manifest(path)
    hint = (
        "Reinstall sr-sdk."
        if path.parent == PRETRAINED_DIRECTORY
        else "Restore it, or export the model again with sr-export."
    )

    def read_graph(file: Path, checksum: str) -> bytes:
        if not file.is_file():
            raise NotFoundError(f"{file} is missing, and {path.name} lists it. {hint}")
        data = file.read_bytes()
        if hash_bytes(data) != checksum:
            raise ModelError(f"{file} is corrupt or was replaced: its checksum is not the one in {path.name}. {hint}")
        return data

    graphs = {
        name: {
            key: read_graph(manifest.get_file_path(path, name, key), checksum)
            for key, checksum in manifest.stages[name].graphs.items()
        }
        for name in manifest.architecture.stages
    }
    return Model(path, manifest, graphs)
