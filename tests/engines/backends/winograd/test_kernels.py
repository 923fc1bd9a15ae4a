"""The kernels against literal convolutions in float64 and int64."""

from dataclasses import replace

import numpy as np
import pytest
from llvmlite import binding

from engines.backends.winograd.backend import WinogradBackend, partition_program
from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.jit import generate_module
from engines.backends.winograd.schedule import create_schedule
from engines.graph.builder import GraphBuilder
from engines.graph.tensor_spec import SymbolicDim, TensorSpec

SIZES = [(1, 1), (1, 7), (2, 3), (4, 4), (5, 97), (13, 26), (7, 145), (9, 193)]
ACTIVATIONS = {
    "none": lambda x, slope: x,
    "Relu": lambda x, slope: np.maximum(x, 0),
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "LeakyRelu": lambda x, slope: np.where(x < 0, 0.2 * x, x),
    "SiLU": lambda x, slope: x / (1 + np.exp(-x)),
    "Tanh": lambda x, slope: np.tanh(x),
}


def make_spec(name, channel_count):
    return TensorSpec(name, np.dtype(np.float32), (1, channel_count, SymbolicDim("height"), SymbolicDim("width")))


def convolve_reference_impl(array, filters, mode="constant"):
    (height, width), radius = array.shape[2:], filters.shape[2] // 2
    padded = np.pad(array[0], [(0, 0), (radius, radius), (radius, radius)], mode=mode)
    taps = np.ndindex(filters.shape[2:])
    return sum(np.einsum("oi,ihw->ohw", filters[..., y, x], padded[:, y : y + height, x : x + width]) for y, x in taps)[
        None
    ]


def add_activation(graph, name, tensor, slope):
    if name == "SiLU":
        return graph.add_node("Mul", tensor, graph.add_node("Sigmoid", tensor))
    if name == "LeakyRelu":
        return graph.add_node(name, tensor, alpha=0.2)
    return tensor if name == "none" else graph.add_node(name, tensor, *[slope] * (name == "PRelu"))


def build_integer_convolution(filters, zero_point):
    """With unit scales, so that the result is the integer sum."""
    graph, grid = GraphBuilder("integer"), (1.0, np.uint8(zero_point))
    levels = graph.add_node("QuantizeLinear", graph.add_input(make_spec("x", filters.shape[1])), *grid)
    weights = graph.add_node("DequantizeLinear", filters, 1.0, np.int8(0))
    sums = graph.add_node("Conv", graph.add_node("DequantizeLinear", levels, *grid), weights, pads=[1] * 4)
    graph.add_output(sums, make_spec("y", len(filters)))
    return graph


def generate_cases(everyday_count, total_count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= everyday_count)) for seed in range(total_count)]


@pytest.mark.parametrize("seed", generate_cases(1, 6))
def test_float_kernels_match_direct_convolution(target, create_program, compile_program, seed):
    rng = np.random.default_rng([seed, target.lane_count, target.pair_product is None])
    channel_counts = [rng.integers(1, 8), rng.integers(8, 70), rng.integers(1, 70)]
    graph, layers = GraphBuilder("stack"), []
    tensor = graph.add_input(make_spec("x", int(channel_counts[0])))
    for index in range(2):
        input_count, output_count = channel_counts[index : index + 2]
        size = 3 if index else rng.choice([1, 3, 5])
        filters = rng.normal(0, 1 / size / input_count**0.5, (output_count, input_count, size, size))
        bias, slope = rng.normal(size=(2, output_count, 1, 1))
        activation, mode = rng.choice(list(ACTIVATIONS)), rng.choice(["constant", "edge"])
        padded = graph.add_node("Pad", tensor, [0, 0, size // 2, size // 2] * 2, mode=str(mode)) if size > 1 else tensor
        tensor = add_activation(graph, str(activation), graph.add_node("Conv", padded, filters, bias.ravel()), slope)
        layers.append((filters, mode, bias, ACTIVATIONS[activation], slope))
    graph.add_output(tensor, make_spec("y", int(channel_counts[-1])))
    program = create_program(graph)
    assert not partition_program(program).fallback_models

    run = compile_program(program, WinogradBackend(target=target))
    for size in rng.permutation(SIZES):
        expected = array = rng.normal(size=(1, channel_counts[0], *size)).astype(np.float32)
        for filters, mode, bias, activate, slope in layers:
            expected = activate(convolve_reference_impl(expected, filters, mode) + bias, slope)
        np.testing.assert_allclose(run(array)["y"], expected, atol=1e-4)


@pytest.mark.parametrize("seed", generate_cases(1, 4))
def test_integer_kernel_equals_integer_convolution(target, create_program, compile_program, seed):
    rng = np.random.default_rng([seed, target.lane_count, target.pair_product is None])
    input_count, output_count, zero_point = int(rng.integers(8, 56)), int(rng.integers(4, 56)), rng.integers(256)
    filters = rng.integers(-128, 128, (output_count, input_count, 3, 3), np.int8)
    filters[0], filters[1], filters[2] = 127, -128, 127 * np.outer([1, -1, 1], [1, -1, 1])
    run = compile_program(
        create_program(build_integer_convolution(filters, zero_point)), WinogradBackend(target=target)
    )
    for size in SIZES:
        shape = (1, input_count, *size)
        extremes = np.broadcast_to(255 * rng.integers(2, size=size), shape)
        for levels in (rng.integers(256, size=shape), extremes, np.full(shape, 255)):
            actual = run((levels - zero_point).astype(np.float32))["y"]
            np.testing.assert_array_equal(
                actual, convolve_reference_impl(levels - zero_point, filters.astype(np.int64))
            )


def test_integer_convolution_that_could_overflow_runs_in_fp32(create_program, compile_program):
    filters = np.full((4, 120, 3, 3), 127, np.int8)
    actual = compile_program(create_program(build_integer_convolution(filters, 0)))(np.full((1, 120, 3, 3), 255, "f"))
    assert actual["y"].max() == pytest.approx(255 * 127 * 9 * 120, rel=1e-5)


def test_float_kernel_keeps_flat_areas_flat(rng, create_program, compile_program):
    graph = GraphBuilder("flat")
    padded = graph.add_node("Pad", graph.add_input(make_spec("x", 8)), [0, 0, 1, 1] * 2, mode="edge")
    graph.add_output(graph.add_node("Conv", padded, rng.normal(size=(8, 8, 3, 3))), make_spec("y", 8))
    actual = compile_program(create_program(graph))(np.tile(rng.random((1, 8, 1, 1), np.float32), (11, 103)))["y"]
    assert not np.ptp(actual, axis=(2, 3)).any()


AVX512 = InstructionSet("avx512", 16, 32, "llvm.x86.avx512.pmaddw.d.512", True, "znver4", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "foreign_target", "mnemonic"),
    [
        ("x86_64-linux-gnu", AVX512, "vpdpwssd"),
        ("x86_64-linux-gnu", replace(AVX512, has_vnni=False, cpu_name="skylake-avx512"), "vpmaddwd"),
        (
            "x86_64-linux-gnu",
            InstructionSet("avx2", 8, 16, "llvm.x86.avx2.pmadd.wd", True, "alderlake", ""),
            "vpdpwssd",
        ),
        ("aarch64-linux-gnu", InstructionSet("neon", 4, 32, None, False, "neoverse-n1", ""), "mla"),
    ],
)
def test_kernels_compile_for_other_cpus(create_program, triple, foreign_target, mnemonic):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(foreign_target.cpu_name)
    except RuntimeError:
        pytest.skip(f"this build of LLVM has no {triple} target")
    (segment,) = partition_program(
        create_program(build_integer_convolution(np.ones((48, 48, 3, 3), np.int8), 0))
    ).segments
    assembly = ""
    for calls in create_schedule(segment.writes, foreign_target).passes:
        for call in calls:
            module = generate_module("kernel", call.spec, foreign_target)
            module.triple = triple
            module.verify()
            assembly += machine.emit_assembly(module)
    assert mnemonic in assembly
