"""The TensorRT backend: finds or builds each step's plan, and verifies it before use."""

import logging
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec

import numpy as np
import onnx

from engines.backends.openvino import OpenVinoBackend
from engines.backends.tensorrt.build import build_plan, compute_plan_key
from engines.backends.tensorrt.executor import LoadedPlan, TensorRtStepExecutor
from engines.backends.tensorrt.library import load_library
from engines.backends.tensorrt.profiles import ProfileSelector
from engines.backends.tensorrt.standalone import PLAN_INPUT, PLAN_OUTPUT, StandalonePlan, expand_step
from engines.cuda.base import GpuBackend
from engines.cuda.bindings import BindingsDevice
from engines.cuda.device import StepExecutorFactory
from engines.cuda.pycuda import PyCudaDevice
from engines.cuda.verification import Arrays
from engines.errors import BackendError
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.graph.simplify import merge_steps
from engines.graph.static_shapes import set_input_shapes
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes

log = logging.getLogger(__name__)


class TensorRtBackend(GpuBackend):
    """`backend="tensorrt"`, on PyCUDA where that is installed."""

    name = "tensorrt"

    def __init__(self, index: int, context_count: int | None = None) -> None:
        self.library = load_library(gpu=True)
        super().__init__((PyCudaDevice if find_spec("pycuda") else BindingsDevice)(index), context_count)

    def get_max_input_size(self, sizes: ShapeProfile) -> int:
        return min(sizes.max["height"], sizes.max["width"])

    def prepare_program(self, program: Program) -> Program:
        """Keep the steps apart if the model has exported plans, and merge them otherwise."""
        steps = program.steps
        for index, step in enumerate(steps):
            if isinstance(step.plan, StandalonePlan):
                before, plan_step, after = expand_step(step, step.plan)
                parts = Program((*steps[:index], before)), Program((after, *steps[index + 1 :]))
                return Program((merge_steps(parts[0]), plan_step, merge_steps(parts[1])))
        return program if any(step.plan for step in steps) else super().prepare_program(program)

    def compile_step(self, step: ProgramStep) -> StepExecutorFactory:
        if isinstance(step.plan, StandalonePlan):
            tensor_names = {PLAN_INPUT: step.plan.input.name, PLAN_OUTPUT: step.plan.output.name}
            return partial(self._create_factory(step, step.plan.data), tensor_names=tensor_names)
        if plan := self._load_exported_plan(step):
            return self._create_factory(step, plan)
        return partial(TensorRtStepExecutor, self.library, self.gpu, step, ProfileSelector(step, self._load_plan))

    def run_reference(self, graph: onnx.ModelProto, inputs: Arrays) -> Mapping[str, np.ndarray]:
        # With dynamic shapes, OpenVINO fails to compile a DepthToSpace that feeds a SpaceToDepth.
        graph = set_input_shapes(graph, {name: array.shape for name, array in inputs.items()})
        return OpenVinoBackend().compile_function(graph, "fp32")(inputs)

    def build_verified_plan(self, step: ProgramStep) -> bytes:
        """Return a new plan for `step`, which has been compared with its FP32 graph."""
        log.info("Building a TensorRT engine for %s. This is done once.", step.graph.graph.name)
        with self.gpu.activate():
            plan = build_plan(self.library, step, self.gpu)
        if failure_reason := self._validate_plan(step, plan):
            raise BackendError(f"{failure_reason} Try another TensorRT version, precision='fp32' or backend='torch'.")
        return plan

    def _load_plan(self, step: ProgramStep) -> bytes:
        """Return the cached plan of `step`, or build it."""
        entry = CacheEntry("plans", f"{compute_plan_key(self.library, step, self.gpu)}.plan")
        with entry.acquire_lock():
            plan = entry.read()
            if plan is None or self._validate_plan(step, plan):
                plan = self.build_verified_plan(step)
                entry.write(plan)
        return plan

    def _load_exported_plan(self, step: ProgramStep) -> bytes | None:
        """Return the step's exported plan if it is valid. TensorRT itself would load one with a flipped bit."""
        if step.plan is None:
            return None
        path = step.plan.path
        plan = path.read_bytes() if path.is_file() else b""
        if hash_bytes(plan) != step.plan.sha256:
            failure_reason: str | None = "It is missing or corrupt."
        elif step.plan.key != compute_plan_key(self.library, step, self.gpu):
            failure_reason = "It was built for another TensorRT or GPU."
        elif not (failure_reason := self._validate_plan(step, plan)):
            return plan
        log.warning(
            "%s is rebuilt from its ONNX graph, in the cache. %s To replace it: sr-export --format plan",
            path,
            failure_reason,
        )
        return None

    def _validate_plan(self, step: ProgramStep, plan: bytes) -> str | None:
        """Return why `plan` cannot be used on this GPU, if it cannot."""
        try:
            with self.gpu.activate():
                LoadedPlan(self.library, self.gpu, plan)
            self.verify_once(step, self._create_factory(step, plan), plan)
        except BackendError as error:
            return str(error)
        return None

    def _create_factory(self, step: ProgramStep, plan: bytes) -> partial[TensorRtStepExecutor]:
        return partial(TensorRtStepExecutor, self.library, self.gpu, step, lambda sizes, is_recurring: plan)
