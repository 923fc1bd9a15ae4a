"""Safetensors files with a versioned JSON header: the container of weights and checkpoints."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engines.utils.files import write_atomically
from sdk.errors import ModelError, format_validation_error
from sdk.utils.schema import StrictModel

FORMAT_VERSION = 2
"""Version 2 adds header fields that have defaults, so version 1 loads unchanged."""
_METADATA_KEY = "sr_sdk"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: StrictModel) -> None:
    """Write `tensors` and `header` atomically."""
    text = json.dumps({"format_version": FORMAT_VERSION, **header.model_dump(mode="json")})
    # Copied, since safetensors rejects tensors that share memory.
    copies = {name: tensor.detach().contiguous().to("cpu", copy=True) for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(copies, metadata={_METADATA_KEY: text}))


def has_sdk_header(path: Path) -> bool:
    """Return whether `sr-train` wrote `path`."""
    try:
        with safe_open(path, "pt") as file:
            return _METADATA_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def load_tensors[Header: StrictModel](path: Path, header_type: type[Header]) -> tuple[dict[str, Tensor], Header]:
    """Read a file of `save_tensors`. Raises `ModelError` if it is corrupt, too new, or has another type of header."""
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[_METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version = fields.pop("format_version")
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise ModelError(f"{path} is corrupt, or sr-train did not write it. Restore it or train it again.") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise ModelError(f"{path} has format_version {version}; expected at most {FORMAT_VERSION}. Upgrade sr-sdk.")
    try:
        return tensors, header_type.model_validate(fields)
    except ValidationError as error:
        raise ModelError(
            f"{path} is not the type of file that is expected here: {format_validation_error(error)}."
        ) from error
