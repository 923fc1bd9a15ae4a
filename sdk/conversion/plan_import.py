"""A TensorRT plan with no manifest, as a model. Its scale, layout and sizes are read from the engine."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from engines.backends.tensorrt.backend import TensorRtBackend
from engines.backends.tensorrt.standalone import StandalonePlan, inspect_plan
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.graph.tensor_spec import DimValues
from engines.interfaces import Backend, InferenceRequest, OutputView, Precision
from engines.registry import select_backend
from engines.utils.cache import CacheEntry
from sdk.conversion.halo import measure_halos
from sdk.conversion.samples import load_samples
from sdk.conversion.stage_runner import StageFunction
from sdk.errors import BackendError, ModelError
from sdk.models.architectures import StageName
from sdk.models.manifest import ErrorMetrics, Manifest, SizeConstraints, StageMetadata
from sdk.models.model import Model, read_model

log = logging.getLogger(__name__)

_MERGED_SUFFIX = ".merged.plan"
_STAGE: StageName = "deterministic"
_ASSUMED_CHANNEL_COUNT = 64
"""Of the widest layer, which a plan does not reveal. It only sets the default tile size."""
_MIN_DYNAMIC_SIZE = 512
"""Measuring the halo of a dynamic model takes inputs up to about this size."""
_MAX_MEAN_ERROR = 0.1
"""Between an image in [0, 1] and its downscaled result."""


@dataclass(frozen=True)
class PlanModel(Model):
    """A model that only the TensorRT backend can run. Every precision stands for the one that it was built in."""

    plan: StandalonePlan

    @property
    def shape_profile(self) -> ShapeProfile:
        return self.plan.profile

    def create_step(self, stage: StageName, precision: Precision) -> ProgramStep:
        return self.plan.create_step(stage)


def import_plan(path: Path, backend_name: str = "auto", device: object = None) -> Model:
    """Load the plan at `path` on `device`, check it on a sample image, and measure its halo once.

    Where `NAME.merged.plan` cannot be loaded, the model that it was exported with is returned, if that is beside it.

    Raises:
        BackendError: There is no GPU or TensorRT here, they cannot load this plan, or another backend was named.
        ModelError: It does not upscale one RGB or grayscale image.
    """
    manifest_path = path.with_name(path.name.removesuffix(_MERGED_SUFFIX) + ".json")
    has_graphs = path.name.endswith(_MERGED_SUFFIX) and manifest_path.is_file()
    try:
        if backend_name not in ("auto", "tensorrt"):
            raise BackendError(f"backend is {backend_name!r}.")
        backend = select_backend(lambda backend: backend, "tensorrt", device)
    except BackendError as error:
        if has_graphs:
            return read_model(manifest_path)
        raise BackendError(f"{path} runs only on TensorRT; elsewhere, pass the model's ONNX file. {error}") from error
    try:
        return _import_on_backend(path, backend)
    except BackendError as error:
        if not has_graphs:
            raise BackendError(f"{path} cannot be used. {error} Build it again with this TensorRT and GPU.") from error
        log.warning("%s cannot be used, so the model's ONNX graphs run instead. %s", path, error)
        return read_model(manifest_path)


def _import_on_backend(path: Path, backend: Backend) -> PlanModel:
    assert isinstance(backend, TensorRtBackend)
    try:
        plan = inspect_plan(backend.library, backend.gpu, path)
    except ValueError as error:
        raise ModelError(
            f"{path} cannot run on its own: {error}. Keep the manifest of an exported model beside its plans, "
            "or export one plan with sr-export --merged --format plan."
        ) from error
    step, constraints = plan.create_step(_STAGE), _get_size_constraints(plan)
    with closing(backend.build_engine(Program((step,)), "fp32")) as engine:

        def run_plan(image: np.ndarray) -> np.ndarray:
            sizes = {"height": image.shape[2], "width": image.shape[3]}
            result = np.empty(step.outputs[_STAGE].shape(sizes), np.float32)
            engine.run(InferenceRequest(sizes, {"image": image}, {_STAGE: OutputView(result, (0, 0, 0, 0))}))
            return result

        sample_constraints = constraints
        if not constraints.fixed and min(plan.profile.max.values()) < _MIN_DYNAMIC_SIZE:
            sample_constraints = _fix_size(plan, plan.profile.max)
        samples = load_samples(None, sample_constraints, {_STAGE: step.graph})
        _validate_result(path, samples.verification[0], run_plan(samples.verification[0]))
        entry = CacheEntry("plans", f"{plan.sha256}.halo")
        if (data := entry.read()) is None:
            images = [*samples.verification, *samples.patterns]
            halos, blend = measure_halos({_STAGE: StageFunction(("image",), run_plan)}, images, sample_constraints)
            entry.write(data := json.dumps([halos[_STAGE], blend]).encode())
    halo, blend = json.loads(data)

    no_error = ErrorMetrics(psnr=100, max_levels=0)
    stage = StageMetadata(
        inputs={"image": plan.channel_count},
        channels=plan.channel_count,
        halo=halo,
        widest=max(_ASSUMED_CHANNEL_COUNT, plan.channel_count * plan.scale**2),
        graphs={"fp32": plan.sha256, "fp16": plan.sha256},
        verified={"fp32": no_error, "fp16": no_error},
    )
    manifest = Manifest(kind="single", scale=plan.scale, sizes=constraints, blend=blend, stages={_STAGE: stage})
    return PlanModel(path, manifest, {}, plan)


def _get_size_constraints(plan: StandalonePlan) -> SizeConstraints:
    """`SizeConstraints` has one range for both axes, so a profile without a common range is used at one size."""
    profile = plan.profile
    constraints = SizeConstraints(multiple=plan.multiple, smallest=max(profile.min.values()))
    has_range = profile.min != profile.max and constraints.round_up(1) <= min(profile.max.values())
    return constraints if has_range else _fix_size(plan, profile.opt)


def _fix_size(plan: StandalonePlan, sizes: DimValues) -> SizeConstraints:
    height, width = (sizes[name] - sizes[name] % plan.multiple for name in ("height", "width"))
    return SizeConstraints(multiple=plan.multiple, fixed=(height, width))


def _validate_result(path: Path, image: np.ndarray, result: np.ndarray) -> None:
    height, width = image.shape[2:]
    downscaled = np.stack([cv2.resize(plane, (width, height), interpolation=cv2.INTER_AREA) for plane in result[0]])
    if not (mean_error := float(np.abs(downscaled - image[0]).mean())) <= _MAX_MEAN_ERROR:
        raise ModelError(
            f"{path} does not upscale a test image: its output, downscaled, is off by {mean_error:.2f} on average, "
            f"expected under {_MAX_MEAN_ERROR}. Float tensors must be in [0, 1], and uint8 tensors in [0, 255]. "
            "For another range, pass the model's ONNX file."
        )
