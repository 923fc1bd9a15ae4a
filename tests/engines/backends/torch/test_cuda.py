import pytest

from sdk import BackendError, Upscaler
from tests.support.models import compute_max_abs_error


@pytest.mark.cuda
def test_backend_runs_unfused_if_a_kernel_does_not_compile(tiny_model_path, sample_image, monkeypatch, caplog):
    def fail_compilation(compiler, source):
        raise BackendError("NVRTC is missing.")

    expected = Upscaler(tiny_model_path, backend="torch", device="cuda").run(sample_image)
    monkeypatch.setattr("engines.backends.torch.fusion.kernels.NvrtcCompiler.compile_kernel", fail_compilation)
    upscaler = Upscaler(tiny_model_path, backend="torch", device="cuda")
    assert max(compute_max_abs_error(upscaler.run(sample_image), expected) for _ in range(3)) <= 1
    assert caplog.text.count("NVRTC is missing") == 1
