"""What a lowering rule can ask of its node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from engines.backends.winograd.onnx_graph import OnnxGraph
from engines.backends.winograd.views import Size, View
from engines.graph.proto import get_attributes


class UnsupportedNodeError(Exception):
    """The kernels cannot compute this node."""


def require(condition: object) -> None:
    """Raise `UnsupportedNodeError` unless `condition` holds."""
    if not condition:
        raise UnsupportedNodeError


ViewSource = Callable[[Sequence[str], Size | None, int, bool], list[View]]
"""Implements `Operands.get_views`. The views' grid becomes the grid of the node's result."""


@dataclass(frozen=True)
class Operands:
    """The inputs and attributes of one node."""

    node: onnx.NodeProto
    graph: OnnxGraph
    view_source: ViewSource

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return get_attributes(self.node)

    def has_input(self, index: int) -> bool:
        """Return whether the optional input is given."""
        return index < len(self.node.input) and bool(self.node.input[index])

    def get_constant(self, index: int, default: Any = None) -> np.ndarray:
        """Return the value of a constant input, or `default` for an omitted one."""
        value = self.graph.evaluate_constant(self.node.input[index]) if self.has_input(index) else default
        require(value is not None)
        return np.asarray(value)

    def get_views(
        self,
        names: Sequence[str],
        *,
        block_size: Size | None = None,
        block_multiple: int = 1,
        is_worth_import: bool = False,
    ) -> list[View]:
        """Return tensors of one size as views.

        Args:
            names: The tensors.
            block_size: The block that the views must have. By default they keep the largest that one of them has.
            block_multiple: What the block's sides must be multiples of.
            is_worth_import: Whether to take the node even if all its inputs come from OpenVINO.
        """
        return self.view_source(names, block_size, block_multiple, is_worth_import)

    def get_view(self, *, block_multiple: int = 1) -> View:
        """Return the first input as a view."""
        return self.get_views(self.node.input[:1], block_multiple=block_multiple)[0]

    def get_producer(self, index: int) -> "Operands":
        """Return the operands of the node that computes an input."""
        return Operands(self.graph.get_producer(self.node.input[index]), self.graph, self.view_source)


Rule = Callable[[Operands], View]
