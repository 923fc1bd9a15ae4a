"""Behavior shared by the CPU backends."""

import os
import subprocess
import sys

import numpy as np
import pytest

from engines.backends.onnxruntime.cpu import OnnxRuntimeCpuBackend
from engines.backends.openvino import OpenVinoBackend
from engines.cpu.host import is_arm
from engines.graph.builder import GraphBuilder
from engines.graph.tensor_spec import TensorSpec


@pytest.mark.parametrize("backend_type", [OpenVinoBackend, OnnxRuntimeCpuBackend])
def test_supports_int8_only_where_large_sums_are_exact(rng, backend_type):
    levels, filters = rng.integers(200, 256, (1, 16, 3, 3)), rng.integers(100, 128, (16, 16, 3, 3), np.int8)
    expected = np.einsum("nihw,oihw->o", levels, filters.astype(np.int64))
    graph, output_scale = GraphBuilder("large_sums"), float(expected.max()) / 250

    def add_quantization(tensor, scale):
        parameters = scale, np.uint8(0)
        return graph.add_node("DequantizeLinear", graph.add_node("QuantizeLinear", tensor, *parameters), *parameters)

    source = add_quantization(graph.add_input(TensorSpec("x", np.dtype("f"), levels.shape)), 1.0)
    sums = graph.add_node("Conv", source, graph.add_node("DequantizeLinear", filters, 1.0, np.int8(0)))
    graph.add_output(add_quantization(sums, output_scale), TensorSpec("y", np.dtype("f"), (1, 16, 1, 1)))
    backend = backend_type()
    actual = backend.compile_function(graph.build(), "int8")({"x": levels.astype("f")})["y"].ravel()
    assert backend.supports_precision("int8") == np.allclose(actual, expected, atol=output_scale)


@pytest.mark.slow
@pytest.mark.skipif(is_arm(), reason="ONEDNN_MAX_CPU_ISA limits x86 only")
def test_openvino_refuses_int8_without_vnni():
    script = "from engines.backends.openvino import OpenVinoBackend as B; print(B().supports_precision('int8'))"
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "False"


FORK_SCRIPT = """
import os, signal, sys, numpy, sdk
model, backend = sys.argv[1:]
image = numpy.full((40, 200, 3), 99, "uint8")
with sdk.Upscaler(model, backend=backend) as upscaler:
    expected = upscaler.run(image)
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(60)
try:
    print(numpy.array_equal(sdk.Upscaler(model, backend=backend).run(image), expected))
except sdk.BackendError as error:
    print(error)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the platform has no fork")
@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("winograd", "True"),
        pytest.param("onnxruntime", "True", marks=pytest.mark.slow),
        pytest.param("openvino", "'spawn'", marks=pytest.mark.slow),
    ],
)
def test_forked_child_works_or_raises(tiny_model_path, backend, expected):
    assert expected in subprocess.check_output([sys.executable, "-c", FORK_SCRIPT, tiny_model_path, backend], text=True)


MEMORY_SCRIPT = """
import sys, numpy, psutil, sdk
upscaler = sdk.Upscaler("fast_x4", backend=sys.argv[1])
for index in range(600):
    upscaler.run(numpy.zeros((4 + index // 25, 4 + index % 25, 3), "uint8"))
    if index in (199, 599):
        print(psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["winograd", "openvino"])
def test_memory_is_bounded_over_many_sizes(backend):
    before, after = map(int, subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, backend]).split())
    assert after - before < 20e6
