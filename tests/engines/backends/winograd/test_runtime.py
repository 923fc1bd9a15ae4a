"""Validation of the arrays, writes in place, threads, and the kernel cache."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engines.backends.winograd.backend import WinogradBackend, partition_program
from engines.backends.winograd.instruction_sets import detect_instruction_set
from engines.backends.winograd.runtime import BoundArray, CompiledSegment
from engines.backends.winograd.thread_pool import run_workers
from engines.backends.winograd.workspace import WorkspacePool
from engines.errors import BackendError, OptionError
from engines.graph.builder import GraphBuilder
from engines.interfaces import InferenceRequest, OutputView
from sdk.pixel_formats.base import make_image_spec


@pytest.fixture
def program(rng, create_program):
    """Upscales by 2."""
    graph = GraphBuilder("upscale")
    features = graph.add_node(
        "Conv", graph.add_input(make_image_spec("x")), rng.normal(size=(8, 3, 3, 3)), pads=[1] * 4
    )
    subpixels = graph.add_node("Conv", features, rng.normal(size=(12, 8, 3, 3)), pads=[1] * 4)
    graph.add_output(graph.add_node("DepthToSpace", subpixels, blocksize=2), make_image_spec("y", 2))
    return create_program(graph)


def make_read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("name", "array", "rectangle"),
    [
        ("x", np.zeros((1, 3, 4, 5), np.float32), (0, 0, 4, 6)),
        ("x", np.zeros((1, 2, 4, 6), np.float32), (0, 0, 4, 6)),
        ("x", np.zeros((1, 3, 4, 6), np.float16), (0, 0, 4, 6)),
        ("x", np.zeros((1, 3, 4, 12), np.float32)[..., ::2], (0, 0, 4, 6)),
        ("x", np.zeros((1, 3, 2, 6), np.float32), (0, 0, 2, 6)),
        ("y", np.zeros((1, 3, 4, 6), np.float32), (0, 0, 4, 6)),
        ("y", np.zeros((1, 3, 8, 12), np.float32), (1, 0, 5, 6)),
        ("y", make_read_only(np.zeros((1, 3, 8, 12), np.float32)), (0, 0, 4, 6)),
    ],
)
def test_segment_rejects_mismatched_array(program, name, array, rectangle):
    segment = CompiledSegment(partition_program(program).segments[0].writes, detect_instruction_set(), 1)
    shapes = {"x": (1, 3, 4, 6), "y": (1, 3, 8, 12)}
    arrays = {key: BoundArray(np.zeros(shape, np.float32), (0, 0, 4, 6)) for key, shape in shapes.items()}
    segment.run((4, 6), arrays, WorkspacePool())
    with pytest.raises(BackendError, match=f"'{name}'"):
        segment.run((4, 6), arrays | {name: BoundArray(array, rectangle)}, WorkspacePool())


@pytest.mark.parametrize(("top", "left", "step"), [(0, 0, 1), (2, 196, 1), (3, 5, 1), (2, 4, 2)])
def test_engine_writes_only_the_requested_block(rng, program, compile_program, top, left, step):
    array = rng.random((1, 3, 9, 110), np.float32)[:, ::-1, ::-1]
    canvas = np.full((1, 3, 20, 40), 99, np.float32)
    block = canvas[:, :, 4:14, 6 : 6 + 12 * step : step]
    request = InferenceRequest({"height": 9, "width": 110}, {"x": array}, {"y": OutputView(block, (0, 0, top, left))})
    WinogradBackend().build_engine(program, "fp32").run(request)
    np.testing.assert_array_equal(
        block, compile_program(program)(array.copy())["y"][:, :, top : top + 10, left : left + 12]
    )
    assert np.count_nonzero(canvas != 99) == block.size


@pytest.mark.parametrize("thread_count", [1, 7])
def test_engine_gives_equal_results_with_any_threads(rng, program, compile_program, monkeypatch, thread_count):
    arrays = [rng.random((1, 3, *rng.integers(1, 200, 2)), np.float32) for _ in range(12)]
    expected = [compile_program(program)(array)["y"] for array in arrays]
    monkeypatch.setenv("SR_SDK_THREADS", str(thread_count))
    threads_before = set(threading.enumerate())
    with ThreadPoolExecutor(4) as callers:
        actual = [outputs["y"] for outputs in callers.map(compile_program(program, WinogradBackend(3)), arrays)]
    assert all(map(np.array_equal, actual, expected))
    assert len(set(threading.enumerate()) - threads_before) <= thread_count


@pytest.mark.parametrize(("variable", "value"), [("SR_SDK_THREADS", "-1"), ("SR_SDK_MAX_CPU_ISA", "sse2")])
def test_backend_rejects_invalid_environment_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(OptionError, match=f"{variable} is '{value}'"):
        WinogradBackend()


def test_run_workers_cancels_and_waits_after_an_error():
    is_started, is_cancelled, results = threading.Event(), threading.Event(), []

    def fail():
        is_started.wait(10)
        raise KeyboardInterrupt

    def work():
        is_started.set()
        results.append(is_cancelled.wait(10))
        return 1

    with pytest.raises(KeyboardInterrupt):
        run_workers([fail, work], 2, is_cancelled.set)
    assert results == [True]


@pytest.mark.slow
def test_kernel_cache_is_reused_repaired_and_optional(cache_directory, tmp_path):
    script = """
import hashlib, sys, numpy, sdk
result = sdk.Upscaler("fast_x2", backend="winograd").run(numpy.arange(192, dtype="uint8").reshape(8, 8, 3))
print(hashlib.sha256(result).hexdigest(), "engines.backends.winograd.kernels.simd" in sys.modules)
assert "openvino" not in sys.modules
"""

    def run_script(**environment):
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)

    digest, has_compiled = run_script().stdout.split()
    assert has_compiled == "True"
    assert run_script().stdout.split() == [digest, "False"]
    next((cache_directory / "kernels").glob("*.o")).write_bytes(b"truncated")
    assert run_script().stdout.split() == [digest, "True"]
    (tmp_path / "file").touch()
    unwritable = run_script(SR_SDK_CACHE=str(tmp_path / "file"))
    assert unwritable.stdout.split() == [digest, "True"]
    assert "SR_SDK_CACHE" in unwritable.stderr
