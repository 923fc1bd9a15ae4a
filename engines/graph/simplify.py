"""Simplification of a merged graph for GPU runtimes and other tools."""

from collections import ChainMap

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engines.graph.merge import merge_graphs, merge_program
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.graph.subpixel import sink_depth_to_space


def merge_steps(program: Program) -> ProgramStep:
    """Return `program` as one simplified step, with the merged FP32 graphs as its reference."""
    steps = program.steps
    references = [onnx.load_from_string(step.reference_graph) if step.reference_graph else step.graph for step in steps]
    profiles = [(step.sizes.min, step.sizes.opt, step.sizes.max) for step in steps]
    # The first step unpacks pixels, so its profile is the narrowest.
    profile = ShapeProfile(*(dict(ChainMap(*map(dict, bounds))) for bounds in zip(*profiles, strict=True)))
    graph = simplify_graph(merge_program(program))
    return ProgramStep(graph, profile, reference_graph=merge_graphs(*references).SerializeToString())


def simplify_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return an equivalent graph that computes at input resolution wherever it can.

    It has no `Identity` between steps (TensorRT rejects one on uint8), no cast of a constant, no FP16 to FP32 to FP16
    round trip and no duplicate node, and every node has a name.
    """
    simplified = ir.from_proto(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(simplified)
    passes.IdentityEliminationPass()(simplified)
    _fold_constant_casts(simplified.graph)
    passes.RemoveUnusedNodesPass()(simplified)
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(simplified)
    _remove_redundant_casts(simplified)
    sink_depth_to_space(simplified.graph)
    _remove_redundant_casts(simplified)
    passes.RemoveUnusedNodesPass()(simplified)
    passes.DeduplicateInitializersPass()(simplified)
    passes.CommonSubexpressionEliminationPass()(simplified)
    passes.NameFixPass()(simplified)

    result = ir.to_proto(simplified)
    # Shape inference invents names for dynamic dimensions, and TensorSpec parses the original ones.
    del result.graph.value_info[:]
    for output, original in zip(result.graph.output, model.graph.output, strict=True):
        output.type.CopyFrom(original.type)
    return result


def _fold_constant_casts(graph: ir.Graph) -> None:
    for node in graph:
        source, result = node.inputs[0] if node.op_type == "Cast" else None, node.outputs[0]
        if source is not None and source.const_value is not None and not result.is_graph_output():
            values = source.const_value.numpy().astype(ir.DataType(node.attributes["to"].as_int()).numpy())
            constant = ir.val(f"{result.name}.folded", const_value=ir.tensor(values))
            graph.register_initializer(constant)
            result.replace_all_uses_with(constant)


def _remove_redundant_casts(model: ir.Model) -> None:
    """Remove each cast to the dtype that a value already has, or had before a lossless cast to FP32."""
    graph = model.graph
    for node in graph:
        source, result = node.inputs[0] if node.op_type == "Cast" else None, node.outputs[0]
        if source is None:
            continue
        dtype, producer = node.attributes["to"].as_int(), source.producer()
        is_widened = producer is not None and producer.op_type == "Cast" and source.dtype == ir.DataType.FLOAT
        if producer is not None and is_widened and dtype == ir.DataType.FLOAT16:
            source = producer.inputs[0]
        if source is not None and source.dtype == dtype:
            identity = ir.node("Identity", [source])
            ir.convenience.replace_nodes_and_values(graph, node, [node], [identity], [result], identity.outputs)
    passes.IdentityEliminationPass()(model)
