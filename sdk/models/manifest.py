"""The manifest, which describes a model on disk. Its field names are stored, so they cannot change."""

import json
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import NonNegativeInt, PositiveInt, ValidationError, model_validator

from engines.interfaces import Precision
from sdk.errors import ModelError, format_validation_error
from sdk.models.architectures import ARCHITECTURES, STAGES, Architecture, ArchitectureName, StageName
from sdk.utils.schema import StrictModel

FORMAT_VERSION = 1
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

GraphPrecision = Literal["fp32", "fp16", "int8"]


def get_graph_precision(precision: Precision) -> GraphPrecision:
    """Return the precision of the graph that runs in `precision`. BF16 uses the FP32 graph."""
    return "fp32" if precision == "bf16" else precision


class SizeConstraints(StrictModel):
    """The input sizes that the graphs take. Others are padded or tiled."""

    multiple: PositiveInt = 1
    smallest: PositiveInt = 1
    fixed: tuple[PositiveInt, PositiveInt] | None = None
    """The only height and width that the graphs accept."""

    def round_up(self, length: int) -> int:
        """Return the smallest length of at least `length` that `multiple` and `smallest` allow."""
        return -(-max(length, self.smallest) // self.multiple) * self.multiple


class ErrorMetrics(StrictModel):
    """The error of a stage's output against its reference, with all earlier stages in the same precision."""

    psnr: float
    max_levels: float
    """The largest error, in 8-bit code values."""


class PlanMetadata(StrictModel):
    """An exported TensorRT plan."""

    precision: GraphPrecision
    sha256: str
    key: str
    """The hash of the graph, the shape profile and `built_with`."""
    built_with: dict[str, str]


class StageMetadata(StrictModel):
    """The measured properties of one stage, and the checksums of its files."""

    inputs: dict[str, PositiveInt]
    """The channel count of each input."""
    channels: PositiveInt
    halo: NonNegativeInt
    """The overlap, in input pixels, at which tiling changes this stage's output by less than one 8-bit code value."""
    widest: PositiveInt
    """The elements in the graph's largest tensor, for each input pixel."""
    graphs: dict[GraphPrecision, str]
    """The SHA-256 of each ONNX file."""
    verified: dict[Precision, ErrorMetrics]
    plan: PlanMetadata | None = None


class Manifest(StrictModel):
    """The contents of `NAME.json`. The names of the model's other files are derived from it."""

    format_version: int = FORMAT_VERSION
    kind: ArchitectureName
    scale: PositiveInt
    sizes: SizeConstraints = SizeConstraints()
    blend: bool = False
    """A network has a global receptive field. No halo makes its tiles exact, so they are crossfaded."""
    stages: dict[StageName, StageMetadata]

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.kind]

    @model_validator(mode="after")
    def _validate_stages(self) -> Self:
        if set(self.stages) != set(self.architecture.stages):
            raise ValueError(f"a {self.kind} model has the stages {', '.join(self.architecture.stages)}")
        for name, stage in self.stages.items():
            if "fp32" not in stage.verified or not {get_graph_precision(p) for p in stage.verified} <= set(
                stage.graphs
            ):
                raise ValueError(f"the {name} stage lacks a graph")
            earlier = self.architecture.stages[: self.architecture.stages.index(name)]
            if unknown := set(stage.inputs) - {*STAGES[name].default_inputs, *earlier}:
                raise ValueError(f"the {name} stage reads {', '.join(sorted(unknown))}, which no earlier stage writes")
        return self

    def get_file_path(self, path: Path, stage: StageName, precision: GraphPrecision | Literal["plan"]) -> Path:
        """Return the path of a graph or plan of the manifest at `path`. The last stage takes the model's name."""
        infix = "" if stage == self.architecture.stages[-1] else f".{stage}"
        suffix = {"fp32": ".onnx", "plan": ".plan"}.get(precision, f".{precision}.onnx")
        return path.with_name(path.stem + infix + suffix)

    def list_files(self, path: Path) -> list[Path]:
        """Return the paths of all graphs and plans of the manifest at `path`."""
        graphs = [
            self.get_file_path(path, name, precision)
            for name, stage in self.stages.items()
            for precision in stage.graphs
        ]
        return graphs + [self.get_file_path(path, name, "plan") for name, stage in self.stages.items() if stage.plan]

    def to_bytes(self) -> bytes:
        """Return the manifest as JSON."""
        return (self.model_dump_json(indent=2, exclude_none=True) + "\n").encode()


def is_third_party_json(path: Path) -> bool:
    """Return whether `path` is JSON but no manifest. A file that is not JSON may be a corrupt manifest."""
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    return not (isinstance(fields, dict) and "format_version" in fields)


def read_manifest(path: Path) -> Manifest:
    """Read and validate the manifest at `path`. Raises `ModelError` if it is corrupt or of an unknown version."""
    hint = "Restore it, or export the model again with sr-export."
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is corrupt: {error}. {hint}") from error
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise ModelError(f"{path} is not the manifest of a model. {hint}")
    if version != FORMAT_VERSION:
        raise ModelError(f"{path} has format {version}, and this sr-sdk reads {FORMAT_VERSION}. Upgrade sr-sdk.")
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise ModelError(f"{path} is corrupt: {format_validation_error(error)}. {hint}") from error
