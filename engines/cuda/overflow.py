"""Keeps an FP16 overflow visible in a program's result.

Infinities of both signs sum to NaN in the next convolution, and the ReLU of a GPU runtime turns NaN into 0. The result
would then be finite and wrong, and would not be computed again in FP32.
"""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engines.cuda.verification import ReferenceRunner, select_test_sizes
from engines.graph.merge import merge_program
from engines.graph.program import Program, ProgramStep
from engines.graph.proto import set_repeated_field
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes

_MAX_SAFE_ACTIVATION = float(np.finfo(np.float16).max) / 16
"""On the stress pattern. The margin is for images that excite a network more."""


def expose_overflow(program: Program, run_reference: ReferenceRunner) -> Program:
    """Return an FP16 `program` whose ReLUs propagate NaN, if its networks come near an overflow.

    Such a ReLU is not fused with its convolution, so other programs are returned unchanged.
    """
    networks = [step for step in program.steps if step.reference_graph]
    has_relu = any(node.op_type == "Relu" for step in networks for node in step.graph.graph.node)
    if not has_relu or _get_peak_activation(networks, run_reference) <= _MAX_SAFE_ACTIVATION:
        return program
    steps = (
        replace(step, graph=_replace_relus(step.graph), plan=None) if step in networks else step
        for step in program.steps
    )
    return Program(tuple(steps))


def _get_peak_activation(networks: list[ProgramStep], run_reference: ReferenceRunner) -> float:
    """Return the largest input magnitude of any ReLU in FP32, on black and white noise beside a white area."""
    graphs = [step.reference_graph or b"" for step in networks]
    entry = CacheEntry("plans", f"{hash_bytes(b''.join(graphs))}.peak")
    if data := entry.read():
        return float(data)
    program = Program(tuple(ProgramStep(onnx.load_from_string(graph), networks[0].sizes) for graph in graphs))
    model, rng, sizes = merge_program(program), np.random.default_rng(0), select_test_sizes(networks[0].sizes)
    names = dict.fromkeys(node.input[0] for node in model.graph.node if node.op_type == "Relu")
    model.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    inputs = {name: rng.integers(2, size=spec.shape(sizes)).astype(spec.dtype) for name, spec in program.inputs.items()}
    for pattern in inputs.values():
        pattern[..., : pattern.shape[-1] // 3] = 1
    peak = max(float(np.abs(values).max()) for values in run_reference(model, inputs).values())
    entry.write(repr(peak).encode())
    return peak


def _replace_relus(original: onnx.ModelProto) -> onnx.ModelProto:
    model, zero, nodes = onnx.ModelProto(), "overflow.zero", []
    model.CopyFrom(original)
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float16), zero))
    for node in model.graph.node:
        if node.op_type == "Relu":
            is_negative = f"{node.output[0]}.is_negative"
            nodes.append(helper.make_node("Greater", [zero, node.input[0]], [is_negative]))
            node = helper.make_node("Where", [is_negative, zero, node.input[0]], node.output)
        nodes.append(node)
    set_repeated_field(model.graph.node, nodes)
    return model
