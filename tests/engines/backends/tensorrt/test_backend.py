"""The life cycle of plans, on the simulated device."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from engines.backends.tensorrt.backend import TensorRtBackend
from engines.cuda import scheduler
from engines.graph.simplify import merge_steps
from export.job import export_model
from sdk import BackendError, Upscaler
from tests.support.models import compute_max_abs_error, write_tiny_model
from tests.support.programs import build_program, generate_inputs

CORRUPTIONS = {
    "altered header": lambda data: b"x" + data[1:],
    "truncated": lambda data: data[: len(data) // 2],
    "flipped bit": lambda data: data[:-400] + bytes([data[-400] ^ 64]) + data[-399:],
}


@pytest.fixture
def expected(tiny_model_path, sample_image):
    return Upscaler(tiny_model_path, device="cpu", precision="fp32").run(sample_image)


@pytest.mark.slow
def test_pretrained_plan_is_one_engine_built_once(simulated_gpu, sample_image):
    for _ in range(2):
        upscaler = Upscaler("dtsn_x4.plan")
        assert (upscaler.info.backend, simulated_gpu.counts["builds"]) == ("tensorrt", 1)
    assert upscaler.run(sample_image[:8, :8]).shape == (32, 32, 3)


def test_run_reference_runs_the_unsimplified_pretrained_cascade(simulated_gpu, rng):
    step = merge_steps(build_program("dtsn_x4"))
    inputs = generate_inputs(step, {"height": 5, "width": 7}, rng)
    outputs = TensorRtBackend(0).run_reference(onnx.load_from_string(step.reference_graph), inputs)
    assert outputs["result.pixels"].shape == (1, 20, 28, 3)


def test_plans_are_cached_for_each_version_and_gpu(simulated_gpu, tiny_model_path):
    Upscaler(tiny_model_path)
    simulated_gpu.tensorrt.__version__ = "11.5.0"
    Upscaler(tiny_model_path)
    simulated_gpu.model = "Another GPU"
    Upscaler(tiny_model_path)
    assert simulated_gpu.counts["builds"] == 3


def test_concurrent_upscalers_build_once(simulated_gpu, tiny_model_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Upscaler, [tiny_model_path] * 4))
    assert simulated_gpu.counts["builds"] == 1


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cached_plan_is_rebuilt(simulated_gpu, tiny_model_path, sample_image, cache_directory, corruption):
    expected = Upscaler(tiny_model_path).run(sample_image)
    for path in (*cache_directory.rglob("*.plan"), *cache_directory.rglob("*.timing")):
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes().ljust(400)))
    assert (Upscaler(tiny_model_path).run(sample_image) == expected).all()
    assert simulated_gpu.counts["builds"] == 2


def test_cached_plan_that_no_longer_loads_is_rebuilt(simulated_gpu, tiny_model_path):
    Upscaler(tiny_model_path)
    simulated_gpu.tensorrt.unloadable_builds.add(0)
    assert Upscaler(tiny_model_path).info.backend == "tensorrt"
    assert simulated_gpu.counts["builds"] == 2


def test_unwritable_cache_only_warns(simulated_gpu, tiny_model_path, sample_image, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SR_SDK_CACHE", str(tmp_path / "file"))
    assert Upscaler(tiny_model_path).run(sample_image).shape == (80, 104, 3)
    assert "SR_SDK_CACHE" in caplog.text


def test_warmup_builds_a_static_engine_with_the_timing_cache(simulated_gpu, tiny_model_path, sample_image, expected):
    upscaler, counts = Upscaler(tiny_model_path), simulated_gpu.counts
    upscaler.warmup(*sample_image.shape[:2])
    assert (counts["static_builds"], counts["timing_cache_hits"]) == (1, 1)
    assert upscaler.run(sample_image[:9]).shape == (18, 104, 3)
    assert compute_max_abs_error(upscaler.run(sample_image), expected) <= 1
    assert counts["builds"] == 2


def test_recurring_size_builds_a_static_engine(simulated_gpu, tiny_model_path, sample_image, expected, monkeypatch):
    monkeypatch.setattr(scheduler, "RECURRING_REQUEST_COUNT", 8)
    upscaler = Upscaler(tiny_model_path)
    for frame_count, build_count in ((7, 0), (9, 1)):
        assert all(compute_max_abs_error(r, expected) <= 1 for r in upscaler.stream([sample_image] * frame_count))
        assert simulated_gpu.counts["static_builds"] == build_count


def test_failed_static_build_keeps_the_dynamic_engine(simulated_gpu, tiny_model_path, sample_image, expected, caplog):
    upscaler = Upscaler(tiny_model_path)
    simulated_gpu.tensorrt.unloadable_builds.add(1)
    upscaler.warmup(*sample_image.shape[:2])
    assert caplog.text.count("No static engine") == 1
    assert compute_max_abs_error(upscaler.run(sample_image), expected) <= 1


def test_large_profile_is_built_only_for_large_tiles(simulated_gpu, tiny_model_path):
    upscaler = Upscaler(tiny_model_path, tile=0)
    for width, build_count in ((1280, 1), (1281, 2), (2048, 2)):
        upscaler.run(np.zeros((2, width, 3), np.uint8))
        assert simulated_gpu.counts["builds"] == build_count


def test_scratch_memory_follows_the_shape_in_use(simulated_gpu, tiny_model_path, sample_image):
    upscaler = Upscaler(tiny_model_path)
    upscaler.run(sample_image)
    assert 0 < simulated_gpu.used_bytes < 1_000_000


def test_old_driver_error_names_the_fix(simulated_gpu, tiny_model_path):
    simulated_gpu.driver_version = 570
    with pytest.raises(BackendError, match=r"error: 35.*r580.*tensorrt-cu12"):
        Upscaler(tiny_model_path, backend="tensorrt")


def test_plan_request_falls_back_to_next_gpu_backend_and_warns_once(simulated_gpu, tiny_model_path, caplog):
    simulated_gpu.driver_version = 570
    for _ in range(2):
        info = Upscaler(tiny_model_path.with_suffix(".plan")).info
        assert (info.backend, info.device) == ("onnxruntime", "cuda:0")
    assert caplog.text.count("r580") == 1
    simulated_gpu.onnxruntime.started_providers = ["CPUExecutionProvider"]
    with pytest.raises(BackendError, match=r"r580.*device='cpu'"):
        Upscaler(tiny_model_path.with_suffix(".plan"))


def test_backend_runs_without_pycuda(simulated_gpu, tiny_model_path, sample_image, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda", None)
    assert compute_max_abs_error(Upscaler(tiny_model_path, backend="tensorrt").run(sample_image), expected) <= 1


def test_rtx_saves_kernels_compiled_during_inference(simulated_rtx, tiny_model_path):
    for is_first_run in (True, False):
        simulated_rtx.counts.clear()
        with Upscaler(tiny_model_path) as upscaler:
            upscaler.warmup(8, 8)
        assert bool(simulated_rtx.counts["kernel_compilations"]) == is_first_run


def test_miscompiled_engine_is_never_used_or_cached(simulated_gpu, tiny_model_path, cache_directory):
    def miscompile(data):
        model = onnx.load_model_from_string(data)
        next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
        return model.SerializeToString()

    simulated_gpu.tensorrt.miscompile = miscompile
    with pytest.raises(BackendError, match="does not match its FP32 graph"):
        Upscaler(tiny_model_path, backend="tensorrt")
    assert not list(cache_directory.rglob("*.plan"))


@pytest.fixture
def exported_plan(simulated_gpu, tmp_path):
    (directory := tmp_path / "source").mkdir()
    export_model(str(write_tiny_model(directory)), tmp_path, precisions=["fp16"], export_format="plan")
    simulated_gpu.counts.clear()
    return tmp_path / "tiny.plan"


def test_exported_plans_run_as_a_cascade(simulated_gpu, exported_plan, sample_image, expected):
    upscaler = Upscaler(exported_plan)
    assert all(compute_max_abs_error(upscaler.run(sample_image), expected) <= 1 for _ in range(3))
    assert simulated_gpu.counts["builds"] == 2, "only unpacking and packing"
    built_with = json.loads(exported_plan.with_suffix(".json").read_text())["stages"]["fusion"]["plan"]["built_with"]
    assert (built_with["version"], built_with["gpu"]) == ("11.4.0", "Simulated GPU (SM 8.9)")


def test_onnx_request_ignores_exported_plans_and_runs_one_engine(simulated_gpu, exported_plan):
    Upscaler(exported_plan.with_suffix(".onnx"))
    assert simulated_gpu.counts["builds"] == 1


@pytest.mark.parametrize("defect", ["flipped bit", "missing", "stale"])
def test_invalid_exported_plan_is_rebuilt(simulated_gpu, exported_plan, sample_image, expected, caplog, defect):
    if defect == "stale":
        simulated_gpu.tensorrt.__version__ = "11.5.0"
    elif defect == "missing":
        exported_plan.unlink()
    else:
        exported_plan.write_bytes(CORRUPTIONS[defect](exported_plan.read_bytes()))
    assert compute_max_abs_error(Upscaler(exported_plan).run(sample_image), expected) <= 1
    assert "tiny.plan is rebuilt" in caplog.text and "sr-export --format plan" in caplog.text
