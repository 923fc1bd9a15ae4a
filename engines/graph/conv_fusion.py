"""Joins a convolution and its activation in one node, for runtimes that compute both in one kernel."""

from collections import Counter

from onnx import GraphProto, NodeProto

ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu")


def fuse_conv_activations(graph: GraphProto) -> list[NodeProto]:
    """Return the nodes of `graph`, with `ConvRelu`, `ConvLeakyRelu` and `ConvPRelu` where they apply.

    A fused node has the three inputs of `Conv`, then any slope, and the attributes of both nodes.
    """
    consumer_counts = Counter(name for node in graph.node for name in node.input)
    consumer_counts.update(value.name for value in graph.output)
    producers: dict[str, NodeProto] = {}
    for node in graph.node:
        conv = producers.get(node.input[0]) if node.op_type in ACTIVATIONS else None
        if conv and conv.op_type == "Conv" and consumer_counts[node.input[0]] == 1:
            del producers[node.input[0]]
            inputs, attributes = [*[*conv.input, ""][:3], *node.input[1:]], [*conv.attribute, *node.attribute]
            node = NodeProto(op_type=f"Conv{node.op_type}", input=inputs, output=node.output, attribute=attributes)
        producers[node.output[0]] = node
    return list(producers.values())
