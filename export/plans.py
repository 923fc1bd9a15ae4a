"""A model's TensorRT plans. Building them needs no torch, and with TensorRT-RTX no GPU."""

import logging
from collections.abc import Collection
from dataclasses import replace

from engines.backends.tensorrt.backend import TensorRtBackend
from engines.backends.tensorrt.build import build_plan, compute_plan_key
from engines.backends.tensorrt.library import find_installed_package, load_library
from engines.cuda import driver
from engines.graph.program import ProgramStep
from engines.registry import find_specs
from engines.utils.files import hash_bytes, hash_file
from sdk.errors import ModelError
from sdk.models.architectures import StageName
from sdk.models.manifest import GraphPrecision, PlanMetadata
from sdk.models.model import Model

log = logging.getLogger(__name__)


def can_build_plans() -> bool:
    """Return whether a TensorRT that can build on this machine is installed."""
    return find_installed_package(gpu=driver.get_device_count() > 0) is not None


class PlanBuilder:
    """Builds plans in `precision`. On a GPU, it also compares each with its FP32 graph."""

    def __init__(self, precision: GraphPrecision) -> None:
        self.precision = precision
        backend = find_specs("tensorrt", "cuda")[0].create_backend() if driver.get_device_count() else None
        self._backend = backend if isinstance(backend, TensorRtBackend) else None
        self._library, self._gpu = load_library(gpu=backend is not None), self._backend.gpu if self._backend else None
        if backend is None:
            log.info("There is no GPU here, so the plans are not run. Upscaler verifies each when it first loads it.")

    def build_plan(self, step: ProgramStep) -> bytes:
        """Return the plan of `step`."""
        return self._backend.build_verified_plan(step) if self._backend else build_plan(self._library, step, None)

    def build_stage_plans(self, model: Model, stages: Collection[StageName]) -> tuple[Model, dict[StageName, bytes]]:
        """Return `model` with the new plans of `stages` in its manifest, and those plans."""
        validate_plan_precision(model, stages, self.precision)
        plans, metadata = {}, {}
        for stage in stages:
            step = model.create_step(stage, self.precision)
            plans[stage] = self.build_plan(step)
            metadata[stage] = PlanMetadata(
                precision=self.precision,
                sha256=hash_bytes(plans[stage]),
                key=compute_plan_key(self._library, step, self._gpu),
                built_with=self._library.get_build_info(self._gpu),
            )
        return _record_plans(model, metadata), plans


def validate_plan_precision(model: Model, stages: Collection[StageName], precision: GraphPrecision) -> None:
    """Raise `ModelError` unless every one of `stages` was verified in `precision`."""
    for stage in stages:
        if precision not in model.manifest.stages[stage].verified:
            raise ModelError(f"The {stage} stage is not accurate in {precision}. Export it with --precision fp32.")


def reuse_valid_plans(model: Model, existing_model: Model) -> Model:
    """Return `model` with each plan of `existing_model` that is on disk and was built from the same graph."""
    valid_plans = {
        name: stage.plan
        for name, stage in existing_model.manifest.stages.items()
        if stage.plan
        and name in model.graphs
        and model.shape_profile == existing_model.shape_profile
        and model.graphs[name].get(stage.plan.precision) == existing_model.graphs[name][stage.plan.precision]
        and (path := model.manifest.get_file_path(model.path, name, "plan")).is_file()
        and hash_file(path) == stage.plan.sha256
    }
    return _record_plans(model, valid_plans)


def _record_plans(model: Model, plans: dict[StageName, PlanMetadata]) -> Model:
    stages = {
        name: stage.model_copy(update={"plan": plans.get(name, stage.plan)})
        for name, stage in model.manifest.stages.items()
    }
    return replace(model, manifest=model.manifest.model_copy(update={"stages": stages}))
