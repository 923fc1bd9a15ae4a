"""Replaces a graph's symbolic input dimensions with constants."""

from collections.abc import Mapping

import onnx


def set_input_shapes(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> onnx.ModelProto:
    """Return a copy of `model` whose inputs have `shapes`."""
    static_model = onnx.ModelProto()
    static_model.CopyFrom(model)
    for value in static_model.graph.input:
        for dim, length in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            dim.dim_value = length
    return static_model
