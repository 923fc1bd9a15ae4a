"""Loads and runs plans."""

from collections.abc import Callable, Mapping
from typing import Any

from engines.backends.tensorrt import rtx
from engines.backends.tensorrt.library import RTX, TensorRtLibrary
from engines.cuda.device import Device, StepExecutor, Stream
from engines.device_array import DeviceArray
from engines.graph.program import ProgramStep
from engines.graph.tensor_spec import DimValues
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes

PlanSelector = Callable[[DimValues, bool], bytes]
"""Returns the plan for some sizes, given whether they recur. The same plan is always the same object."""


class LoadedPlan:
    """An engine and an execution context of its own, so that streams share no profile or scratch memory."""

    def __init__(self, library: TensorRtLibrary, gpu: Device, plan: bytes, *, is_recurring: bool = False) -> None:
        self.plan, self.is_recurring, self._gpu = plan, is_recurring, gpu
        self._runtime_cache: rtx.RuntimeCache | None = None
        self.context: Any = None
        trt = library.trt
        self._runtime = library.create_runtime()
        self.engine: Any = self._runtime.deserialize_cuda_engine(plan)
        if self.engine is None:
            raise library.create_error("cannot load a plan on this GPU")
        self._config: Any = self.engine.create_runtime_config()
        # Scratch memory is then allocated for the shape in use, and not for the largest in the profile.
        self._config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if library.name == RTX:
            rtx.configure_runtime(trt, self._config, is_recurring=is_recurring)
            entry = CacheEntry("kernels", hash_bytes(plan + gpu.model.encode()))
            self._runtime_cache = rtx.RuntimeCache(self._config, entry)
        self.context = self.engine.create_execution_context(self._config)
        if self.context is None:
            raise library.create_error("cannot create an execution context on this GPU")
        if self._runtime_cache:
            self._runtime_cache.save()

    def __del__(self) -> None:
        """Destroy TensorRT's objects in the reverse order of their creation, with their CUDA context current."""
        with self._gpu.activate():
            if self._runtime_cache:
                self._runtime_cache.save()
            self.context = self._config = self._runtime_cache = self.engine = self._runtime = None


class TensorRtStepExecutor(StepExecutor):
    """Runs the plan that `select_plan` returns for the bound sizes.

    `tensor_names` maps the step's tensors to the plan's, where they differ.
    """

    def __init__(
        self,
        library: TensorRtLibrary,
        gpu: Device,
        step: ProgramStep,
        select_plan: PlanSelector,
        stream: Stream,
        tensor_names: Mapping[str, str] | None = None,
    ) -> None:
        self._library, self._gpu, self._step, self._stream = library, gpu, step, stream
        self._select_plan, self._tensor_names = select_plan, tensor_names or {}
        self._tensors: Mapping[str, DeviceArray] = {}
        self._sizes = step.sizes.min
        self._scratch: DeviceArray | None = None
        self._loaded = LoadedPlan(library, gpu, select_plan(self._sizes, False))

    def bind(self, tensors: Mapping[str, DeviceArray], sizes: DimValues) -> None:
        self._tensors, self._sizes = tensors, sizes
        self._load_plan(is_recurring=False)
        self._bind_context()

    def specialize(self) -> bool:
        if has_changed := self._load_plan(is_recurring=True):
            self._bind_context()
        return has_changed

    def launch(self) -> None:
        self._library.clear_errors()
        if not self._loaded.context.execute_async_v3(self._stream.handle):
            raise self._library.create_error(f"failed to run the {self._step.graph.graph.name} graph")

    def capture(self) -> Callable[[], None] | None:
        return None if self._library.name == RTX else self._gpu.capture_graph(self._stream, self.launch)

    def _load_plan(self, *, is_recurring: bool) -> bool:
        """Return whether another engine or context was loaded."""
        plan = self._select_plan(self._sizes, is_recurring)
        is_recurring &= self._library.name == RTX  # Only its contexts depend on it.
        if plan is self._loaded.plan and is_recurring == self._loaded.is_recurring:
            return False
        self._loaded = LoadedPlan(self._library, self._gpu, plan, is_recurring=is_recurring)
        return True

    def _bind_context(self) -> None:
        context = self._loaded.context
        self._library.clear_errors()
        for name, tensor in self._tensors.items():
            plan_name = self._tensor_names.get(name, name)
            has_valid_shape = name not in self._step.inputs or context.set_input_shape(plan_name, tensor.shape)
            if not (has_valid_shape and context.set_tensor_address(plan_name, tensor.address)):
                raise self._library.create_error(f"rejects {plan_name} of shape {tensor.shape}")
        size = max(context.update_device_memory_size_for_shapes(), 1)
        if self._scratch is None or self._scratch.nbytes < size:
            self._scratch = None
            self._scratch = self._gpu.allocate(size)
        context.set_device_memory(self._scratch.address, self._scratch.nbytes)
