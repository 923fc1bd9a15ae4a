"""Writes a model's files, all of them or none."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from engines.utils.files import hash_bytes, hash_file, stage_atomic_write
from sdk.errors import ModelError, OptionError
from sdk.models.architectures import StageName
from sdk.models.manifest import read_manifest
from sdk.models.model import Model

_PLAN_CHECKSUM_KEY = "sr_sdk.plan_sha256"
"""In the merged graph's metadata. It tells an exported merged plan from one that the user built under that name."""


def write_model(
    model: Model,
    plans: Mapping[StageName, bytes] | None = None,
    merged_graph: onnx.ModelProto | None = None,
    merged_plan: bytes | None = None,
) -> None:
    """Replace the model of the same name, and no other file. A stage whose plan is not given keeps the one on disk."""
    path, manifest = model.path, model.manifest
    files = {
        manifest.get_file_path(path, stage, precision): data
        for stage, graphs in model.graphs.items()
        for precision, data in graphs.items()
    }
    files |= {manifest.get_file_path(path, stage, "plan"): data for stage, data in (plans or {}).items()}
    if merged_graph:
        if merged_plan:
            merged_graph.metadata_props.add(key=_PLAN_CHECKSUM_KEY, value=hash_bytes(merged_plan))
            files[get_merged_path(path, ".plan")] = merged_plan
        files[get_merged_path(path)] = merged_graph.SerializeToString()
    owned_files = _list_owned_files(path)
    for file, data in files.items():
        if file.exists() and file not in owned_files and file.read_bytes() != data:
            raise OptionError(f"{file} exists, and is not part of an exported model. Choose another -o or --name.")
    write_files({path: manifest.to_bytes(), **files})
    for stale_file in owned_files - {*manifest.list_files(path), get_merged_path(path), *files}:
        stale_file.unlink(missing_ok=True)


def write_files(files: Mapping[Path, bytes]) -> None:
    """Write every file completely before renaming any. The first is renamed last."""
    with ExitStack() as renames:
        for file, data in files.items():
            renames.enter_context(stage_atomic_write(file)).write_bytes(data)


def get_merged_path(manifest_path: Path, suffix: str = ".onnx") -> Path:
    """Return the path of a model's merged graph or plan."""
    return manifest_path.with_suffix(f".merged{suffix}")


def read_merged_graph(manifest_path: Path) -> onnx.ModelProto | None:
    """Return the merged graph of the model on disk, if it has one. A corrupt one is returned as an empty graph."""
    if not (manifest_path.exists() and get_merged_path(manifest_path).is_file()):
        return None
    with suppress(DecodeError):
        return onnx.load_from_string(get_merged_path(manifest_path).read_bytes())
    return onnx.ModelProto()


def _list_owned_files(path: Path) -> set[Path]:
    if not path.exists():
        return set()
    try:
        files = {*read_manifest(path).list_files(path), get_merged_path(path)}
    except ModelError as error:
        raise OptionError(
            f"{path} exists, and is not a manifest that can be replaced. Move it, or choose another -o."
        ) from error
    graph, plan_path = read_merged_graph(path), get_merged_path(path, ".plan")
    metadata = {entry.key: entry.value for entry in graph.metadata_props} if graph else {}
    return (
        files | {plan_path}
        if plan_path.is_file() and metadata.get(_PLAN_CHECKSUM_KEY) == hash_file(plan_path)
        else files
    )
