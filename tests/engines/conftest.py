import gc
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from engines import registry
from engines.backends.onnxruntime.session import import_onnxruntime
from engines.backends.tensorrt.library import RTX, find_installed_package, load_library
from engines.cuda import driver
from engines.cuda.bindings import retain_primary_context
from engines.cuda.pycuda import retain_pycuda_context
from tests.support.simulated import drivers
from tests.support.simulated.gpu import Gpu
from tests.support.simulated.onnxruntime import create_onnxruntime
from tests.support.simulated.tensorrt import create_tensorrt


def clear_process_caches():
    for function in (load_library, retain_primary_context, retain_pycuda_context, registry._log_once):
        function.cache_clear()


@pytest.fixture
def simulated_gpu(monkeypatch):
    """A machine with one GPU, TensorRT, PyCUDA and ONNX Runtime's CUDA provider."""
    import cuda.bindings.driver

    gpu = Gpu()
    gpu.tensorrt, gpu.pycuda = create_tensorrt(gpu), drivers.create_pycuda_driver(gpu)
    gpu.onnxruntime = create_onnxruntime(gpu, import_onnxruntime())
    monkeypatch.setattr(driver, "load_driver", lambda: drivers.create_libcuda(gpu))
    monkeypatch.setitem(sys.modules, "tensorrt", gpu.tensorrt)
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=gpu.pycuda, __spec__=ModuleSpec("pycuda", None)))
    monkeypatch.setitem(sys.modules, "pycuda.driver", gpu.pycuda)
    monkeypatch.setattr(cuda.bindings, "driver", drivers.create_bindings_driver(gpu))
    monkeypatch.setattr("engines.backends.onnxruntime.cuda.import_onnxruntime", lambda: gpu.onnxruntime)
    # Importing the real torch backend would take seconds, only to find no GPU.
    monkeypatch.setitem(sys.modules, "engines.backends.torch.cuda", None)
    clear_process_caches()
    yield gpu
    gc.collect()
    pushed_context_count = gpu.pushed_context_count
    clear_process_caches()
    assert pushed_context_count == 0, "a context that is left pushed aborts the process at exit"


@pytest.fixture
def simulated_rtx(simulated_gpu, monkeypatch):
    """The simulated GPU with TensorRT-RTX as its only TensorRT, and without PyCUDA."""
    simulated_gpu.tensorrt = create_tensorrt(simulated_gpu, RTX, "1.7.1")
    for name, module in {RTX: simulated_gpu.tensorrt, "tensorrt": None, "pycuda": None}.items():
        monkeypatch.setitem(sys.modules, name, module)
    return simulated_gpu


@pytest.fixture(
    params=[
        "simulated tensorrt",
        "simulated onnxruntime",
        *(pytest.param(name, marks=pytest.mark.cuda) for name in ("torch", "tensorrt", "onnxruntime", "pycuda torch")),
    ]
)
def gpu(request, monkeypatch):
    """The name of each GPU backend, with functions that upload, download and slice its device arrays."""
    variant, _, backend = request.param.rpartition(" ")
    if variant == "simulated":
        request.getfixturevalue("simulated_gpu")
        array = drivers.GPUArray
        return SimpleNamespace(
            backend=backend, upload=array.from_host, download=drivers.read_device_array, view=array.create_view
        )

    if variant == "pycuda":
        pytest.importorskip("pycuda.driver")
        spec = registry.BackendSpec("torch", "cuda", "tests.support.hybrid_backend:HybridBackend", "")
        monkeypatch.setattr(registry, "BACKENDS", (spec, *registry.find_specs("auto", "cpu")))
    if backend == "tensorrt" and not find_installed_package(gpu=True):
        pytest.skip("TensorRT is not installed")
    if backend == "onnxruntime" and not (
        find_spec("onnxruntime") and "CUDAExecutionProvider" in import_onnxruntime().get_available_providers()
    ):
        pytest.skip("onnxruntime-gpu is not installed")
    import torch

    return SimpleNamespace(
        backend=backend,
        upload=lambda array: torch.tensor(array).cuda(),
        download=lambda array: torch.from_dlpack(array).cpu().numpy(),
        view=lambda array, transform: transform(array),
    )
