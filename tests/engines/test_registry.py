import sys
from types import SimpleNamespace

import pytest

from engines import registry
from engines.backends.tensorrt import library
from engines.cuda import driver
from sdk import BackendError, OptionError, Upscaler


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "load_driver", lambda: None)
    registry._log_once.cache_clear()


def test_plan_without_gpu_runs_on_cpu_and_warns_once(no_gpu, caplog):
    for _ in range(2):
        assert Upscaler("dtsn_x4.plan", detail=0).info.backend == "winograd"
    assert caplog.text.count("No NVIDIA GPU") == 1


@pytest.mark.parametrize("options", [{"backend": "tensorrt"}, {"device": "cuda"}, {"backend": "torch", "device": 0}])
def test_select_backend_rejects_missing_gpu(no_gpu, tiny_model_path, options):
    with pytest.raises(BackendError, match="needs an NVIDIA GPU, and none was found"):
        Upscaler(tiny_model_path, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "openvino", "device": "cuda"}, BackendError, "CPU only"),
        ({"backend": "tensorrt", "device": "cpu"}, BackendError, "GPUs only"),
        ({"device": "cuda:1"}, BackendError, "last one here is cuda:0"),
        ({"device": "tpu"}, OptionError, "cpu, cuda"),
        ({"device": -1}, OptionError, "cpu, cuda"),
        ({"backend": "tensorrt", "precision": "int8"}, BackendError, "does not compute in int8"),
    ],
)
def test_select_backend_never_replaces_named_option(simulated_gpu, tiny_model_path, options, error, message):
    with pytest.raises(error, match=message):
        Upscaler(tiny_model_path, **options)


def test_plan_never_falls_back_to_cpu_when_a_gpu_exists(simulated_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    simulated_gpu.onnxruntime.started_providers = ["CPUExecutionProvider"]
    with pytest.raises(BackendError, match=r"pycuda.*\[tensorrt\].*device='cpu'"):
        Upscaler("dtsn_x4.plan")
    assert Upscaler("dtsn_x4.plan", device="cpu", detail=0).info.device == "cpu"


def test_auto_selects_first_working_backend(simulated_gpu, tiny_model_path, monkeypatch, caplog):
    assert Upscaler(tiny_model_path).info.backend == "tensorrt"
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    library.load_library.cache_clear()
    assert Upscaler(tiny_model_path).info.backend == "onnxruntime"
    simulated_gpu.onnxruntime.started_providers = ["CPUExecutionProvider"]
    assert Upscaler(tiny_model_path).info.device == "cpu"
    assert "no backend can use the GPU" in caplog.text


def test_onnxruntime_cpu_fallback_raises(simulated_gpu, tiny_model_path):
    simulated_gpu.onnxruntime.started_providers = ["CPUExecutionProvider"]
    with pytest.raises(BackendError, match="would have dropped to the CPU"):
        Upscaler(tiny_model_path, backend="onnxruntime")


def test_driver_failure_is_not_treated_as_no_gpu(monkeypatch):
    monkeypatch.setattr(driver, "load_driver", lambda: SimpleNamespace(cuInit=lambda flags: 803))
    with pytest.raises(BackendError, match="CUDA error 803"):
        Upscaler("dtsn_x4.plan")
