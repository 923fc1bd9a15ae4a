"""Resolves a model's name or path to a `Model`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from sdk.errors import InputTypeError, ModelError, NotFoundError
from sdk.models.architectures import STAGE_NAMES, StageName
from sdk.models.catalog import DEFAULT_MODEL, get_pretrained_manifest_path, list_pretrained_models
from sdk.models.manifest import is_third_party_json
from sdk.models.model import Model, read_model

_FILE_NAME = re.compile(
    rf"(?P<name>.+?)(\.(?P<stage>{'|'.join(STAGE_NAMES)}))?(\.(?P<precision>fp16|int8))?\.(onnx|plan|json)",
    re.DOTALL,
)
_WEIGHTS_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class ResolvedModel:
    """A model, and the options that its file name implies."""

    model: Model
    plan: bool = False
    stage: StageName | None = None
    precision: str | None = None


def find_manifest(path: Path) -> Path | None:
    """Return the path of the manifest that an `.onnx`, `.plan` or `.json` file belongs to, if it has one."""
    match = _FILE_NAME.fullmatch(path.name)
    for name in (path.stem, match["name"]) if match else ():
        manifest_path = path.with_name(f"{name}.json")
        # A plan that does not exist yet is built from the model's graphs.
        exists = os.path.isfile(manifest_path) and (path.suffix == ".plan" or path.is_file())  # noqa: PTH113  (no error on an over-long name)
        if exists and (manifest_path == path or not is_third_party_json(manifest_path)):
            return manifest_path
    return None


def resolve_model(
    model: str | os.PathLike[str],
    precision: str = "auto",
    *,
    cpu_only: bool = False,
    device: str | int | None = None,
    backend: str = "auto",
) -> ResolvedModel:
    """Load a pretrained model by name, any file of an exported model, a third-party ONNX file, or PyTorch weights.

    The other arguments are the caller's options; they decide what a first import has to verify, and where.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputTypeError(f"model must be a name or a path, not {type(model).__name__}. Try {DEFAULT_MODEL!r}.")
    text, path = os.fspath(model), Path(model).expanduser()
    is_plan, pretrained_names = path.suffix == ".plan", list_pretrained_models()
    if text in pretrained_names:
        return ResolvedModel(read_model(get_pretrained_manifest_path(text)))
    if manifest_path := find_manifest(path):
        match = _FILE_NAME.fullmatch(path.name) if manifest_path.stem != path.stem else None
        stage = next((name for name in STAGE_NAMES if match and name == match["stage"]), None)
        return ResolvedModel(read_model(manifest_path), is_plan, stage, match["precision"] if match else None)
    if os.path.isfile(path):  # noqa: PTH113
        return ResolvedModel(_import_model(path, precision, cpu_only, device, backend), is_plan)
    if is_plan and text.removesuffix(".plan") in pretrained_names:
        return ResolvedModel(read_model(get_pretrained_manifest_path(path.stem)), is_plan)
    raise NotFoundError(
        f"There is no model {text!r}. Expected an .onnx, .plan, .pth or .safetensors file, "
        f"or one of: {', '.join(pretrained_names)}."
    )


def _import_model(path: Path, precision: str, cpu_only: bool, device: str | int | None, backend: str) -> Model:
    """Import a file that has no manifest."""
    graph_path = path.with_suffix(".onnx") if path.suffix == ".plan" else path
    if path.name.endswith(".merged.plan") or (path.suffix == ".plan" and not graph_path.is_file()):
        from sdk.conversion.plan_import import import_plan

        return import_plan(path, backend, device)
    if graph_path.suffix.lower() == ".onnx" and graph_path.is_file():
        from sdk.conversion.onnx_import import import_onnx_model

        return import_onnx_model(graph_path, precision, cpu_only)
    if path.suffix.lower() in _WEIGHTS_SUFFIXES:
        from sdk.conversion.weights_import import import_weights

        return import_weights(path, precision)
    raise ModelError(f"{path} is not a model. Expected one of: .onnx, .plan, {', '.join(_WEIGHTS_SUFFIXES)}.")
