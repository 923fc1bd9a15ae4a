"""One stage, ready to be exported."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sdk.conversion.stage_runner import StageFunction
from sdk.models.manifest import GraphPrecision, SizeConstraints


@dataclass(frozen=True)
class ExportStage:
    """The graphs of one stage, and what is known of its network."""

    scale: int
    graphs: Mapping[GraphPrecision, bytes]
    """FP32, and any other precisions that already exist."""
    reference_function: StageFunction | None = None
    """The PyTorch network, if that is where the graph came from."""
    sizes: SizeConstraints = field(default_factory=SizeConstraints)
