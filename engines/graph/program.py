"""Several graphs that feed one another, wired by tensor name."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx

from engines.graph.tensor_spec import DimValues, TensorSpec


@dataclass(frozen=True)
class ShapeProfile:
    """The range of sizes of an engine that must know them at build time."""

    min: DimValues
    opt: DimValues
    max: DimValues

    def align_to(self, multiple: int) -> "ShapeProfile":
        """Return the profile narrowed to multiples of `multiple`."""
        min_sizes = {name: math.lcm(size, multiple) for name, size in self.min.items()}
        opt_sizes, max_sizes = (
            {name: max(min_sizes[name], size - size % multiple) for name, size in sizes.items()}
            for sizes in (self.opt, self.max)
        )
        return ShapeProfile(min_sizes, opt_sizes, max_sizes)


@dataclass(frozen=True)
class PlanFile:
    """A TensorRT plan on disk."""

    path: Path
    sha256: str
    key: str
    """The hash of its graph, its profile, the TensorRT version and the GPU."""


@dataclass(frozen=True, eq=False)
class ProgramStep:
    """One graph of a program."""

    graph: onnx.ModelProto
    sizes: ShapeProfile
    plan: PlanFile | None = None
    reference_graph: bytes | None = None
    """The FP32 graph, if `graph` has another precision. A new engine is verified against it."""

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        return {value.name: TensorSpec.read(value) for value in self.graph.graph.input}

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        return {value.name: TensorSpec.read(value) for value in self.graph.graph.output}


@dataclass(frozen=True, eq=False)
class Program:
    """Steps in topological order. A tensor that no step produces is an input; one that none consumes, an output."""

    steps: tuple[ProgramStep, ...]

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self._consumed.items() if name not in self._produced}

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self._produced.items() if name not in self._consumed}

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor that enters or leaves a step."""
        return self._consumed | self._produced

    @cached_property
    def _consumed(self) -> dict[str, TensorSpec]:
        return {name: spec for step in self.steps for name, spec in step.inputs.items()}

    @cached_property
    def _produced(self) -> dict[str, TensorSpec]:
        return {name: spec for step in self.steps for name, spec in step.outputs.items()}
