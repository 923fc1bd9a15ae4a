"""Loads tensors from untrusted weight files, without importing or running anything that a file names."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from sdk.errors import ModelError

_LEGACY_HEADER = [0x1950A86A20F9469CFC6C, 1001]
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_state_dict(path: Path) -> Any:
    """Load a safetensors file, or either format of `torch.save`, onto the CPU. Raises `ModelError` if it is invalid."""
    with path.open("rb") as file:
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            if file.peek(2).startswith(b"PK"):
                return torch.load(file, map_location="cpu", weights_only=True)
            return _load_legacy_format(file, path.stat().st_size)
        except Exception as error:  # A corrupt pickle can raise any exception.
            raise ModelError(
                f"{path} is corrupt, or holds objects other than tensors, which are never loaded. "
                "Save its state_dict alone, or pass an .onnx file."
            ) from error


def _load_legacy_format(file: BinaryIO, file_size: int) -> Any:
    """Load the format of PyTorch before 1.6, which `torch.load` rejects with `weights_only=True`.

    It consists of five pickles (magic number, protocol version, platform, content, storage keys), followed by the
    length and the bytes of each storage.
    """
    storages: dict[str, Tensor] = {}
    *header, _, content, keys = (_TensorUnpickler(file, file_size, storages).load() for _ in range(5))
    if header != _LEGACY_HEADER or sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("not written by torch.save")
    for storage in (storages[key] for key in keys):
        if int.from_bytes(file.read(8), "little") != len(storage):
            raise pickle.UnpicklingError("a storage's length differs from the declared one")
        storage.view(torch.uint8).numpy().data[:] = file.read(storage.nbytes)
    return content


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of zero-filled storages, which it adds to `storages`."""

    def __init__(self, file: BinaryIO, file_size: int, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._remaining_bytes, self._storages = file_size, storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: Tensor.as_strided(storage, shape, strides, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not a tensor")

    def persistent_load(self, persistent_id: Any) -> Tensor:
        _, dtype, key, _, length, view_metadata = persistent_id
        if key not in self._storages:
            self._remaining_bytes -= length * dtype.itemsize
            if self._remaining_bytes < 0:
                raise pickle.UnpicklingError("the storages are larger than the file")
            self._storages[key] = torch.zeros(length, dtype=dtype)
        if view_metadata is not None:
            raise pickle.UnpicklingError("a view of a storage, from before PyTorch 0.4")
        return self._storages[key]
