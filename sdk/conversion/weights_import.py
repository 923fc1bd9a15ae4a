"""Loads PyTorch weights as a model: `sr-export` converts them once, and the result is cached.

It runs as a subprocess, so that `sdk` does not import `export` and the caller's process never loads torch.
"""

import logging
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from engines.utils.files import hash_file
from sdk.conversion.model_cache import load_cached_model
from sdk.errors import ModelError
from sdk.models.model import Model, read_model

log = logging.getLogger(__name__)

_REQUIRED_MODULES = ("torch", "onnxscript", "safetensors", "spandrel")


def import_weights(path: Path, requested_precision: str) -> Model:
    """Return the model in a `.pth` or `.safetensors` file. Only the first call needs the `[train]` extra."""
    return load_cached_model(
        path, f"{hash_file(path)} {requested_precision}", lambda: _export_weights(path, requested_precision)
    )


def _export_weights(path: Path, precision: str) -> Model:
    if missing := [name for name in _REQUIRED_MODULES if find_spec(name) is None]:
        raise ModelError(
            f"{path} holds PyTorch weights, and converting them needs {', '.join(missing)}. "
            "Install sr-sdk with its [train] extra, or pass an .onnx file."
        )
    log.info("Converting %s. This is done once.", path.name)
    # `-P` keeps an `export` module in the current directory from shadowing the one installed beside this package.
    search_path = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search_path), "PYTHONIOENCODING": "utf-8"}
    with tempfile.TemporaryDirectory() as directory:
        arguments = [str(path.absolute()), "--format", "onnx", "--name", "model", "--output", directory]
        arguments += [] if precision == "auto" else ["--precision", precision]
        process = subprocess.run(
            [sys.executable, "-P", "-m", "export.command", *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            raise ModelError(f"{path.name} cannot be converted: {last_line.removeprefix('error: ')}")
        return read_model(Path(directory, "model.json"))
