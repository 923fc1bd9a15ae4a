"""Finds the stages to export: in a training run, an exported or pretrained model, or one file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from export.stage import ExportStage
from sdk.conversion.onnx_adapter import adapt_graph, read_onnx
from sdk.errors import ModelError, NotFoundError
from sdk.loader import find_manifest, resolve_model
from sdk.models.architectures import STAGE_NAMES, STANDALONE_STAGES, StageName
from sdk.models.catalog import list_pretrained_models
from sdk.models.model import Model


@dataclass(frozen=True)
class ModelSource:
    """A model's name, and a loader for each of its stages."""

    name: str
    stages: dict[StageName, Callable[[], ExportStage]]
    """A stage is converted only when its loader is called."""


def resolve_source(weights: str, stage: StageName = "deterministic") -> ModelSource:
    """Return the stages that `weights` names. A file with one network counts as `stage`."""
    path = Path(weights).expanduser()
    if weights in list_pretrained_models() and not any(path.glob("*.safetensors")):
        return create_model_source(resolve_model(weights).model)
    if path.is_dir():
        return _create_run_source(path)
    if path.suffix == ".plan" and path.is_file() and not (find_manifest(path) or path.with_suffix(".onnx").is_file()):
        raise ModelError(f"{path} cannot be exported, as a plan holds no graph. Give its weights or its ONNX file.")
    if path.suffix in (".plan", ".json") or find_manifest(path):
        return create_model_source(resolve_model(path).model)
    if not path.is_file():
        raise NotFoundError(
            f"There are no weights {weights!r}. Give a run's directory, a weights file, or one of: "
            f"{', '.join(list_pretrained_models())}."
        )
    return ModelSource(path.stem, {stage: partial(_load_stage_file, path, stage)})


def create_model_source(model: Model) -> ModelSource:
    """Return the stages of an exported model."""
    manifest = model.manifest
    stages: dict[StageName, Callable[[], ExportStage]] = {
        stage: partial(ExportStage, manifest.scale, graphs, None, manifest.sizes)
        for stage, graphs in model.graphs.items()
    }
    return ModelSource(model.name, stages)


def _load_stage_file(path: Path, stage: StageName) -> ExportStage:
    if path.suffix.lower() != ".onnx":
        from trainers.storage.serialization import has_sdk_header

        if has_sdk_header(path):
            return _convert_trained_weights(path, stage)
    if stage not in STANDALONE_STAGES:
        raise ModelError(
            f"{path} was not written by sr-train, so it can only be the {' or '.join(STANDALONE_STAGES)} stage."
        )
    if path.suffix.lower() == ".onnx":
        adapted = adapt_graph(read_onnx(path), str(path), stage)
        return ExportStage(adapted.scale, {"fp32": adapted.graph.SerializeToString()}, None, adapted.sizes)
    from export.importers.spandrel import convert_spandrel_model

    return convert_spandrel_model(path, stage)


def _convert_trained_weights(path: Path, stage: StageName) -> ExportStage:
    from export.importers.pytorch import convert_weights
    from export.importers.spandrel import convert_descriptor
    from trainers.networks.third_party import ThirdPartyNetwork
    from trainers.storage.weights import load_weights

    weights = load_weights(path)
    if isinstance(weights.network, ThirdPartyNetwork) and stage in STANDALONE_STAGES:
        return convert_descriptor(weights.network.descriptor, path, stage)
    return convert_weights(weights, path, stage)


def _create_run_source(run_directory: Path) -> ModelSource:
    from trainers.storage.weights import find_latest_weights

    paths = {stage: path for stage in STAGE_NAMES if (path := find_latest_weights(run_directory, stage)).is_file()}
    if not paths:
        raise NotFoundError(
            f"{run_directory} holds no trained weights. Give the directory that sr-train wrote with -o."
        )
    return ModelSource(
        run_directory.resolve().name,
        {stage: partial(_convert_trained_weights, path, stage) for stage, path in paths.items()},
    )
