"""Helpers for ONNX protobuf messages."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper


def get_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """Return the attributes of `node` by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def iterate_node_inputs(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names that `node` reads, and those that the nodes of its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from iterate_node_inputs(inner_node)


def set_repeated_field(field: Any, items: Any) -> None:
    """Replace the contents of a repeated protobuf field. `items` may iterate over that field."""
    items = list(items)
    del field[:]
    field.extend(items)
