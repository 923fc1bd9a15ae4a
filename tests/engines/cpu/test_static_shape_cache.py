import numpy as np
import pytest

from engines.backends.openvino import OpenVinoBackend
from sdk import Upscaler


@pytest.fixture
def static_runs(monkeypatch):
    """The input shape of each inference on a graph that was compiled with static shapes."""
    shapes, compile_graph = [], OpenVinoBackend.compile

    def compile_with_log(backend, graph, precision):
        factory = compile_graph(backend, graph, precision)
        shape = tuple(dim.dim_value for dim in graph.graph.input[0].type.tensor_type.shape.dim)

        def create_function():
            function = factory()
            return lambda arrays: (shapes.extend([shape] * all(shape)), function(arrays))[1]

        return create_function

    monkeypatch.setattr(OpenVinoBackend, "compile", compile_with_log)
    return shapes


def test_repeated_size_runs_on_static_graph_with_equal_bytes(tiny_model_path, sample_image, static_runs):
    upscaler = Upscaler(tiny_model_path, backend="openvino", precision="fp32")
    expected = upscaler.run(sample_image)
    assert not static_runs
    for _ in range(4):
        upscaler.run(sample_image)
    static_runs.clear()
    np.testing.assert_array_equal(upscaler.run(sample_image), expected)
    upscaler.run(sample_image[1:])
    assert static_runs == [(1, *sample_image.shape)]


def test_static_graph_with_other_results_is_not_used(tiny_model_path, sample_image, monkeypatch):
    compile_graph = OpenVinoBackend.compile

    def compile_inexactly(backend, graph, precision):
        factory = compile_graph(backend, graph, precision)
        if not graph.graph.input[0].type.tensor_type.shape.dim[1].dim_value:
            return factory
        return lambda: lambda arrays: {name: result ^ 1 for name, result in factory()(arrays).items()}

    monkeypatch.setattr(OpenVinoBackend, "compile", compile_inexactly)
    upscaler = Upscaler(tiny_model_path, backend="openvino", precision="fp32")
    assert len({upscaler.run(sample_image).tobytes() for _ in range(5)}) == 1
