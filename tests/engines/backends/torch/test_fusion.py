"""The generated kernels against torch's own operators: compiled for the CPU by g++, and on a real GPU."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engines.backends.torch.fusion.interpreter import FusingInterpreter
from engines.backends.torch.fusion.kernels import add_prelude, get_compiler
from engines.backends.torch.interpreter import OnnxInterpreter
from engines.cuda.bindings import BindingsDevice
from engines.cuda.nvrtc import compile_cubin
from engines.graph.builder import GraphBuilder
from engines.graph.fp16 import convert_to_fp16
from engines.graph.program import ProgramStep, ShapeProfile
from engines.graph.simplify import merge_steps
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.array import RGB24, ArrayFormat
from sdk.pixel_formats.base import make_image_spec
from tests.support.models import compute_max_abs_error, write_tiny_model
from tests.support.programs import NV12, P010, build_program, generate_inputs, join_byte_pairs
from tests.support.simulated.host_kernels import HostCompiler


@pytest.fixture(scope="module")
def host_compiler(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    return HostCompiler(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    if request.param == "host":
        yield SimpleNamespace(device=torch.device("cpu"), compiler=request.getfixturevalue("host_compiler"))
        return
    gpu = BindingsDevice(0)
    with gpu.activate():
        yield SimpleNamespace(device=torch.device("cuda", 0), compiler=get_compiler(0, gpu.capability))


def run_both(target, step, rng, *all_sizes):
    """Yield the fused and the unfused value of each output, at each size."""
    fused = FusingInterpreter(OnnxInterpreter(step.graph, target.device), target.compiler)
    for height, width in all_sizes:
        sizes = {"height": height, "width": width}
        inputs = {name: torch.from_numpy(array) for name, array in generate_inputs(step, sizes, rng).items()}
        expected = OnnxInterpreter(step.graph, torch.device("cpu"))(inputs)
        outputs = {name: torch.zeros(t.shape, dtype=t.dtype, device=target.device) for name, t in expected.items()}
        fused.run({name: tensor.to(target.device) for name, tensor in inputs.items()}, outputs)
        for name, output in outputs.items():
            yield join_byte_pairs(output.cpu().numpy()), join_byte_pairs(expected[name].numpy())


def build_step(add_nodes, input_channels, output_channels, scale=1):
    graph = GraphBuilder("test")
    result = add_nodes(graph, graph.add_input(make_image_spec("image", 1, input_channels)))
    graph.add_output(result, make_image_spec("result", scale, output_channels))
    return ProgramStep(convert_to_fp16(graph.build()), ShapeProfile({}, {}, {}))


@pytest.mark.parametrize(
    ("input_channels", "output_channels", "kernel_size", "padding", "activation"),
    [
        (3, 20, 3, 1, "PRelu"),
        pytest.param(48, 48, 3, 1, "Relu", marks=pytest.mark.slow),
        pytest.param(64, 64, 3, 0, "LeakyRelu", marks=pytest.mark.slow),
        pytest.param(32, 16, 1, 0, "Identity", marks=pytest.mark.slow),
        pytest.param(80, 72, 3, 1, "PRelu", id="cudnn"),
    ],
)
def test_convolution_matches_torch(target, rng, input_channels, output_channels, kernel_size, padding, activation):
    filters = rng.normal(size=(output_channels, input_channels, kernel_size, kernel_size))
    filters /= np.sqrt(filters[0].size)

    def add_layer(graph, image):
        features = graph.add_node("Conv", image, filters, rng.normal(size=output_channels), pads=[padding] * 4)
        slopes = [rng.normal(size=(output_channels, 1, 1))] if activation == "PRelu" else []
        return graph.add_node(activation, features, *slopes)

    for actual, expected in run_both(target, build_step(add_layer, input_channels, output_channels), rng, (19, 21)):
        np.testing.assert_allclose(actual, expected, rtol=3e-3, atol=3e-3)


def test_convolution_propagates_overflow_through_relu(target, rng):
    def add_layers(graph, image):
        for _ in range(3):
            image = graph.add_node("Relu", graph.add_node("Conv", image, 3e3 * rng.normal(size=(16, 16, 1, 1))))
        return image

    ((actual, _),) = run_both(target, build_step(add_layers, 16, 16), rng, (2, 2))
    assert np.isnan(actual).any()


@pytest.mark.parametrize(
    ("pixel_format", "scale"),
    [
        (RGB24, 4),
        (P010, 3),
        pytest.param(NV12, 2, marks=pytest.mark.slow),
        pytest.param(ArrayFormat(np.dtype("uint16"), 4, bgr=True, alpha="soft"), 2, marks=pytest.mark.slow),
        pytest.param(ArrayFormat(np.dtype("float16"), 1, planar=True), 8, marks=pytest.mark.slow),
    ],
    ids=range(5),
)
def test_pixel_conversion_matches_torch(target, tmp_path, rng, pixel_format, scale):
    step = merge_steps(build_program(write_tiny_model(tmp_path, "single", scale), pixel_format, "fp32"))
    for actual, expected in run_both(target, step, rng, (4, 6), (10, 4)):
        tolerance = 1e-3 if expected.dtype.kind == "f" else 64 if pixel_format is P010 else 1
        assert compute_max_abs_error(actual, expected) <= tolerance
        assert expected.dtype.kind == "f" or np.mean(actual != expected) < 0.02


def add_attention(graph, image):
    weights = graph.add_node("Sigmoid", graph.add_node("ReduceMean", image, [2, 3]))
    subpixels = graph.add_node("Concat", *[graph.add_node("Mul", image, weights), image] * 2, axis=1)
    shuffled = graph.add_node("DepthToSpace", subpixels, blocksize=2, mode="CRD")
    return graph.add_node("Max", shuffled, graph.add_node("Tanh", upsample_nearest(graph, image, 2)))


def test_broadcasts_and_unfused_operators_match_torch(target, rng):
    for actual, expected in run_both(target, build_step(add_attention, 3, 3, 2), rng, (5, 3), (1, 1), (3, 3)):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_one_kernel_serves_a_pointwise_chain_at_every_size(host_compiler, rng):
    target, step = (
        SimpleNamespace(device=torch.device("cpu"), compiler=host_compiler),
        build_step(add_attention, 3, 3, 2),
    )
    list(run_both(target, step, rng, (5, 3)))
    source_count, host_compiler.launch_count = len(host_compiler.sources), 0
    list(run_both(target, step, rng, (7, 16)))
    assert (len(host_compiler.sources), host_compiler.launch_count) == (source_count, 2), "before and after the mean"


@pytest.mark.parametrize("capability", [(8, 0), *(pytest.param(c, marks=pytest.mark.slow) for c in ((7, 5), (12, 0)))])
def test_nvrtc_compiles_the_kernels_of_a_frame(tiny_model_path, rng, capability):
    sources = set()
    compiler = SimpleNamespace(
        has_tensor_cores=capability >= (8, 0), compile_kernel=lambda source: sources.add(source) or (lambda *_: None)
    )
    step = merge_steps(build_program(tiny_model_path, detail=0))
    list(run_both(SimpleNamespace(device=torch.device("cpu"), compiler=compiler), step, rng, (4, 6)))
    assert sources and all(compile_cubin(add_prelude(source), capability).startswith(b"\x7fELF") for source in sources)
