"""A model repository for Triton Inference Server."""

import re
from pathlib import Path

import onnx

from engines.graph.tensor_spec import TensorSpec
from export.writer import write_files
from sdk.errors import OptionError

_DATA_TYPES = {"float32": "TYPE_FP32", "uint8": "TYPE_UINT8"}


def write_triton_repository(repository: Path, name: str, graph: onnx.ModelProto) -> Path:
    """Write `graph` as version 1 of the model `name`, and return the path of its `config.pbtxt`.

    It uses the server's ONNX Runtime backend: a plan loads only on the exact TensorRT version that built it. A
    configuration that an earlier export wrote for the same tensors is kept, with the user's edits.
    """
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name):
        raise OptionError(
            f"A Triton model cannot be named {name!r}. Pass --name with letters, digits, _, . and - only."
        )
    config_path, graph_path = repository / name / "config.pbtxt", repository / name / "1" / "model.onnx"
    specs = TensorSpec.read(graph.graph.input[0]), TensorSpec.read(graph.graph.output[0])
    header = f"# Written by sr-export: {' to '.join(f'{spec.dtype} {_list_dims(spec)}' for spec in specs)}\n"
    files = {graph_path: graph.SerializeToString()}
    if not (config_path.exists() or graph_path.exists()):
        files = {config_path: (header + _format_config(name, *specs)).encode(), **files}
    elif not (config_path.is_file() and header.strip().encode() in config_path.read_bytes()):
        raise OptionError(
            f"{config_path.parent} holds another model, or one with other tensors. Remove it, or choose another "
            "-o or --name."
        )
    write_files(files)
    return config_path


def _format_config(name: str, input_spec: TensorSpec, output_spec: TensorSpec) -> str:
    tensors = (
        f'{field} [ {{ name: "{spec.name}" data_type: {_DATA_TYPES[spec.dtype.name]} dims: {_list_dims(spec)} }} ]\n'
        for field, spec in (("input", input_spec), ("output", output_spec))
    )
    return f'name: "{name}"\nplatform: "onnxruntime_onnx"\nmax_batch_size: 0\n{"".join(tensors)}'


def _list_dims(spec: TensorSpec) -> list[int]:
    return [dim if isinstance(dim, int) else -1 for dim in spec.dims]
