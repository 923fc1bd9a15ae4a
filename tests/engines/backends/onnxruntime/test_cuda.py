import pytest

from sdk import BackendError, Upscaler
from tests.support.models import compute_max_abs_error


def test_backend_rejects_a_cpu_fallback_and_prints_nothing(simulated_gpu, tiny_model_path, capsys):
    """Standard output may carry a video."""
    simulated_gpu.onnxruntime.started_providers = ["CPUExecutionProvider"]
    with pytest.raises(BackendError, match="CUDA provider did not start"):
        Upscaler(tiny_model_path, backend="onnxruntime")
    assert capsys.readouterr().out == ""


def test_run_is_not_replayed_if_it_uses_host_buffers(simulated_gpu, tiny_model_path, sample_image):
    simulated_gpu.onnxruntime.uses_host_buffers = True
    upscaler = Upscaler(tiny_model_path, backend="onnxruntime")
    results = [upscaler.run(sample_image) for _ in range(5)]
    assert compute_max_abs_error(results[0], results[-1]) == simulated_gpu.counts["graph_launches"] == 0
