"""The settings that only TensorRT-RTX has. It compiles a plan's kernels on the GPU that loads it."""

from typing import Any

from engines.backends.tensorrt.library import TURING
from engines.cuda.device import Device
from engines.utils.cache import CacheEntry


def set_compute_capability(trt: Any, config: Any, gpu: Device | None) -> bool:
    """Target Turing if `gpu` is one, and return whether that succeeded. By default a plan serves Ampere and later."""
    if gpu is None or gpu.capability != TURING:
        return True
    config.num_compute_capabilities = 1
    return bool(config.set_compute_capability(trt.ComputeCapability.SM75, 0))


def configure_runtime(trt: Any, config: Any, *, is_recurring: bool) -> None:
    """Have TensorRT-RTX capture its own CUDA graph, and compile for a shape only if it `is_recurring`.

    The default, `LAZY`, compiles in a thread that logs. The Python logger needs the GIL, which a destructor that waits
    for that thread would hold.
    """
    strategies = trt.DynamicShapesKernelSpecializationStrategy
    config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER if is_recurring else strategies.NONE
    config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE


class RuntimeCache:
    """The compiled kernels of one plan, kept in the user's cache."""

    def __init__(self, config: Any, entry: CacheEntry) -> None:
        self._entry, self._cache, self._stored = entry, config.create_runtime_cache(), entry.read()
        if self._stored and not self._cache.deserialize(self._stored):
            self._stored = None  # It is from another driver.
        self._is_attached = config.set_runtime_cache(self._cache)

    def save(self) -> None:
        """Store the cache if kernels were added to it, which also happens during inference."""
        if self._is_attached and len(data := bytes(self._cache.serialize())) > len(self._stored or b""):
            self._entry.write(data)
            self._stored = data
