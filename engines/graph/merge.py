"""A program as one graph, so that a backend can fuse across its steps."""

import onnx
from onnx import compose, helper

from engines.graph.program import Program, ProgramStep, ShapeProfile


def merge_program(program: Program) -> onnx.ModelProto:
    """Return one graph with the inputs and outputs of `program`. `Identity` nodes connect its steps."""
    graph = onnx.GraphProto(name="+".join(step.graph.graph.name for step in program.steps))
    versions: dict[str, int] = {}
    for index, step in enumerate(program.steps):
        prefix = f"{index}/"
        part = compose.add_prefix_graph(step.graph.graph, prefix)
        graph.node.extend(_make_identity(name, prefix + name) for name in step.inputs)
        graph.node.extend(part.node)
        graph.node.extend(_make_identity(prefix + name, name) for name in step.outputs)
        graph.initializer.extend(part.initializer)
        for opset in step.graph.opset_import:
            versions[opset.domain] = max(opset.version, versions.get(opset.domain, 0))
    graph.input.extend(spec.value_info() for spec in program.inputs.values())
    graph.output.extend(spec.value_info() for spec in program.outputs.values())
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()],
        ir_version=max(step.graph.ir_version for step in program.steps),
    )


def _make_identity(source: str, target: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [target])


def rename_values(model: onnx.ModelProto, names: dict[str, str]) -> onnx.ModelProto:
    """Rename inputs and outputs of `model` in place, and return it."""
    graph = model.graph
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
    return model


def merge_graphs(*graphs: onnx.ModelProto) -> onnx.ModelProto:
    """Return one graph in which `graphs` are connected by tensor name."""
    return merge_program(Program(tuple(ProgramStep(graph, ShapeProfile({}, {}, {})) for graph in graphs)))
