"""INT8 graphs, calibrated on images, with standard QuantizeLinear and DequantizeLinear nodes.

Only convolutions of features are quantized. Tensors that carry pixel values, such as the first layer's input and the
upsampled image that a network corrects, stay float: 8 bits would show as banding.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engines.graph.proto import set_repeated_field
from engines.quantization.calibration import ActivationStatistics, calibrate, equalize_channels, quantize_weights

_ACTIVATIONS = {"Relu", "PRelu", "LeakyRelu", "Sigmoid", "Erf", "Tanh"}
_HOMOGENEOUS_ACTIVATIONS = {"Relu", "PRelu", "LeakyRelu"}
"""f(gain × x) = gain × f(x) for a positive gain."""
_MIN_CHANNEL_COUNT = 8


def quantize_graph(model: onnx.ModelProto, feeds: Sequence[Mapping[str, np.ndarray]]) -> onnx.ModelProto:
    """Return an INT8 copy of `model`, calibrated on the inputs `feeds`."""
    quantized = onnx.ModelProto()
    quantized.CopyFrom(model)
    graph = quantized.graph
    constants = _collect_constants(graph)
    convolutions = _find_feature_convolutions(graph, constants)
    statistics = calibrate(model, {node.input[0]: constants[node.input[1]].shape[1:] for node in convolutions}, feeds)
    original_constants = dict(constants)
    _equalize_layers(graph, convolutions, constants, statistics)

    def add_constant(name: str, value: np.ndarray | np.generic) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    nodes, quantized_names, results = [], set(), {node.output[0] for node in convolutions}
    for node in graph.node:
        if node.output[0] in results:
            features, weights = node.input[:2]
            node.input[:2] = f"{features}.rounded", f"{weights}.rounded"
            feature_statistics = statistics[features]
            if features not in quantized_names:
                scale = max(feature_statistics.high.max() - feature_statistics.low.min(), 1e-12) / 255
                parameters = (
                    add_constant(f"{features}.step", np.float32(scale)),
                    add_constant(f"{features}.zero", np.uint8(round(-feature_statistics.low.min() / scale))),
                )
                nodes.append(helper.make_node("QuantizeLinear", [features, *parameters], [f"{features}.int8"]))
                nodes.append(helper.make_node("DequantizeLinear", [f"{features}.int8", *parameters], [node.input[0]]))
            if weights not in quantized_names:
                integers, scales = quantize_weights(constants[weights], feature_statistics)
                stored = [
                    add_constant(f"{weights}.int8", integers),
                    add_constant(f"{weights}.step", scales),
                    add_constant(f"{weights}.zero", np.zeros(len(scales), np.int8)),
                ]
                nodes.append(helper.make_node("DequantizeLinear", stored, [node.input[1]], axis=0))
            quantized_names |= {features, weights}
        for index, name in enumerate(node.input):
            if constants.get(name) is not original_constants.get(name):
                node.input[index] = add_constant(f"{name}.balanced", constants[name])
        nodes.append(node)

    live_names = {name for node in nodes for name in node.input} | {value.name for value in graph.output}
    set_repeated_field(
        graph.node, (node for node in nodes if node.output[0] in live_names or node.output[0] not in constants)
    )
    live_names = {name for node in graph.node for name in node.input}
    set_repeated_field(
        graph.initializer,
        (tensor for tensor in graph.initializer if tensor.name in live_names or tensor.name not in constants),
    )
    return quantized


def _collect_constants(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    """Return the filters and the biases of the convolutions, in FP32."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Cast", "Identity") and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    names = {name for node in graph.node if node.op_type == "Conv" for name in node.input[1:]} & set(stored)
    names |= {stored[name].name for name in names}
    return {name: numpy_helper.to_array(stored[name]).astype(np.float32) for name in names}


def _find_feature_convolutions(graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]) -> list[onnx.NodeProto]:
    features: set[str] = set()
    convolutions = []
    for node in graph.node:
        if node.op_type in _ACTIVATIONS or features.intersection(node.input):
            features.update(node.output)
        if node.op_type == "Conv" and node.input[0] in features and node.input[1] in constants:
            shape = constants[node.input[1]].shape
            convolutions += [node] * (len(shape) == 4 and min(shape[:2]) >= _MIN_CHANNEL_COUNT)
    return convolutions


def _equalize_layers(
    graph: onnx.GraphProto,
    convolutions: Sequence[onnx.NodeProto],
    constants: dict[str, np.ndarray],
    statistics: dict[str, ActivationStatistics],
) -> None:
    """Move gain between convolutions that only an activation separates. The FP32 result does not change."""
    producers = {name: node for node in graph.node for name in node.output}
    consumer_counts = Counter(name for node in graph.node for name in node.input) + Counter(
        value.name for value in graph.output
    )
    for node in convolutions:
        features, filters = node.input[:2]
        activation = producers[features]
        first = producers.get(activation.input[0]) if activation.op_type in _HOMOGENEOUS_ACTIVATIONS else None
        if not first or first.op_type != "Conv" or not set(first.input[1:]) <= set(constants):
            continue
        is_exclusive = all(consumer_counts[name] == 1 for name in (features, filters, *first.output, *first.input[1:]))
        if is_exclusive and constants[filters].shape[1] == len(constants[first.input[1]]):
            gains, statistics[features] = equalize_channels(constants[filters], statistics[features])
            constants[filters] = constants[filters] / gains[:, None, None]
            for name in first.input[1:]:
                constants[name] = (constants[name].T * gains).T
