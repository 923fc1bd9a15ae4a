"""The calls that the simulated TensorRT records, against the bindings of TensorRT 10.16, 11.4 and TensorRT-RTX."""

import json
import re
from pathlib import Path

import pytest

from engines.backends.tensorrt.backend import TensorRtBackend
from engines.backends.tensorrt.build import build_plan
from engines.backends.tensorrt.standalone import inspect_plan
from engines.graph.builder import GraphBuilder
from engines.graph.program import ProgramStep
from sdk import BackendError, Upscaler
from sdk.loader import resolve_model
from sdk.pixel_formats.base import make_image_spec

SIGNATURES = json.loads((Path(__file__).parents[3] / "fixtures" / "tensorrt_api.json").read_text())


def record_calls(gpu, model_path, directory):
    """Build, run, inspect and fail, and return each (class, member, argument count) that was used."""
    with Upscaler(model_path, backend="tensorrt", detail=0) as upscaler:
        upscaler.warmup(4, 4)
    backend, step = TensorRtBackend(0), resolve_model(model_path).model.create_step("deterministic", "fp32")
    (directory / "model.plan").write_bytes(backend.build_verified_plan(step))
    inspect_plan(backend.library, backend.gpu, directory / "model.plan")
    graph = GraphBuilder("invalid")
    graph.add_output(graph.cast(graph.cast(graph.add_input(make_image_spec("x")), "u1"), "f4"), make_image_spec("y"))
    with backend.gpu.activate(), pytest.raises(BackendError, match="uint8"):
        build_plan(backend.library, ProgramStep(graph.build(), step.sizes), backend.gpu)
    return gpu.tensorrt.calls


def accepts_argument_count(signature, count):
    parameters = re.sub(r"<.*?>|\[.*?\]", "", signature.partition("(")[2].rpartition(") ->")[0]).split(",")[1:]
    return sum("=" not in parameter for parameter in parameters) <= count <= len(parameters)


def test_calls_match_tensorrt_10_and_11(simulated_gpu, tiny_model_path, tmp_path):
    calls = record_calls(simulated_gpu, tiny_model_path, tmp_path)
    for classes in SIGNATURES.values():
        assert {call[:2] for call in calls} == {(name, member) for name in classes for member in classes[name]}
        for name, member, count in calls:
            assert count is None or any(accepts_argument_count(each, count) for each in classes[name][member]), member


@pytest.fixture
def real_rtx():
    return pytest.importorskip("tensorrt_rtx")


def test_calls_exist_in_tensorrt_rtx(real_rtx, simulated_rtx, tiny_model_path, tmp_path):
    turing_calls = {("IBuilderConfig", "num_compute_capabilities"), ("IBuilderConfig", "set_compute_capability")}
    calls = {call[:2] for call in record_calls(simulated_rtx, tiny_model_path, tmp_path)} | turing_calls
    assert ("IRuntimeConfig", "cuda_graph_strategy") in calls
    assert [call for call in calls if not hasattr(getattr(real_rtx, call[0]), call[1])] == []
