"""ONNX Runtime's CUDA provider on the simulated GPU. Like the real one, it prints to standard output."""

from types import SimpleNamespace

import onnx


def create_onnxruntime(gpu, real):
    class Binding:
        def __init__(self):
            self.shapes, self.addresses = {}, {}

        def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
            self.shapes[name], self.addresses[name] = shape, buffer_ptr

        bind_output = bind_input

    class InferenceSession:
        def __init__(self, graph, options, providers, enable_fallback=1):
            onnx.checker.check_model(graph)
            self.graph, self.stream = graph, int(providers[0][1]["user_compute_stream"])
            if enable_fallback and "CUDAExecutionProvider" not in module.started_providers:
                print("EP Error. Falling back to ['CPUExecutionProvider'] and retrying.")

        io_binding = Binding

        def get_providers(self):
            return module.started_providers

        def run_with_iobinding(self, binding, options):
            assert options.get_run_config_entry("disable_synchronize_execution_providers") == "1"
            gpu.launch(self.stream, self.graph, binding.shapes, binding.addresses)
            if module.uses_host_buffers:
                gpu.queue(self.stream, HostBufferRelease())

    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    module = SimpleNamespace(
        __version__=real.__version__,
        get_available_providers=lambda: providers,
        started_providers=providers,
        uses_host_buffers=False,
        preload_dlls=lambda: print("Failed to load libcufft.so"),
        InferenceSession=InferenceSession,
        RunOptions=real.RunOptions,
    )
    return module


class HostBufferRelease:
    """The host function with which the provider frees a run's pinned buffers."""

    is_host_function, is_released = True, False

    def __call__(self):
        assert not self.is_released, "double free"
        self.is_released = True
