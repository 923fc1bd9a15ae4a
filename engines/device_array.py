"""Arrays in GPU memory, as views that slice like NumPy's and are never read on the host."""

import ctypes
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 1, 2, 13
_LEGACY_DEFAULT_STREAM = 1
"""The default stream, in DLPack's numbering."""


@dataclass(frozen=True, repr=False, eq=False)
class DeviceArray:
    """A strided view of GPU memory. torch, CuPy, JAX and PyAV accept it through DLPack or the CUDA array interface."""

    _view: np.ndarray
    """Has the device address, and keeps the memory alive. NumPy computes its views; reading a value would crash."""
    device_index: int = 0

    @classmethod
    def from_pointer(
        cls,
        address: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        owner: object,
        strides: tuple[int, ...] | None = None,
        device_index: int = 0,
    ) -> "DeviceArray":
        """Return a view of the memory at `address`, which `owner` keeps allocated. `strides` are in bytes."""
        interface = {"data": (address, False), "shape": shape, "typestr": np.dtype(dtype).str, "strides": strides}
        base = SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner)
        return cls(np.asarray(base), device_index)

    @classmethod
    def from_cuda_array(cls, array: Any) -> "DeviceArray":
        """Return a view of an array that has `__cuda_array_interface__`, as in PyCUDA, CuPy and torch."""
        if isinstance(array, DeviceArray):
            return array
        interface = array.__cuda_array_interface__
        address, strides = int(interface["data"][0]), interface.get("strides")
        shape = tuple(interface["shape"])
        return cls.from_pointer(address, shape, interface["typestr"], array, strides and tuple(strides))

    @property
    def address(self) -> int:
        return get_address(self._view)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._view.strides

    @property
    def dtype(self) -> np.dtype:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def nbytes(self) -> int:
        return self._view.nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {"shape": self.shape, "typestr": self.dtype.str, "strides": self.strides}
        return layout | {"data": (self.address, False), "version": 2}

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device_index

    def __dlpack__(self, **options: Any) -> Any:
        """Export the view without a copy. Results are complete when they are returned, so no stream has to wait."""
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError(f"A DeviceArray is exported only in place, on cuda:{self.device_index}.")
        return _set_capsule_device(self._view.__dlpack__(), *self.__dlpack_device__())

    def __getitem__(self, index: Any) -> "DeviceArray":
        """Slice it. An index for every axis, or an array index, would read the memory and is not allowed."""
        return replace(self, _view=self._view[index])

    def broadcast_to(self, shape: tuple[int, ...]) -> "DeviceArray":
        """Return a view of `shape` that repeats the axes of length 1."""
        return replace(self, _view=np.broadcast_to(self._view, shape))

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        """Return a view of the same bytes as `dtype`."""
        return replace(self, _view=self._view.view(dtype))

    def overlaps(self, other: "DeviceArray") -> bool:
        """Return whether the two address ranges intersect."""
        return np.may_share_memory(self._view, other._view)


Array = np.ndarray | DeviceArray


def get_address(array: Array) -> int:
    """Return the address of the first element."""
    return array.address if isinstance(array, DeviceArray) else int(array.ctypes.data)


def from_dlpack(array: Any, *, synchronize: bool = True) -> Array:
    """Return a view of a DLPack producer's host or CUDA memory.

    With `synchronize`, the producer orders its queued work before CUDA's default stream. PyAV does not support that.

    Raises:
        TypeError: NumPy has no such dtype, or the array is on another kind of device.
    """
    device_type, device_index = array.__dlpack_device__()
    try:
        if device_type not in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
            return np.from_dlpack(array)
        capsule = array.__dlpack__(stream=_LEGACY_DEFAULT_STREAM if synchronize else None)
        # NumPy parses the capsule and calls its deleter, but only for memory that is labeled as the host's.
        producer: Any = SimpleNamespace(__dlpack__=lambda **_: _set_capsule_device(capsule, _DLPACK_CPU, 0))
        view = np.from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        raise TypeError(str(error)) from error
    return DeviceArray.from_pointer(get_address(view), view.shape, view.dtype, view, view.strides, device_index)


class _DlTensorHeader(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _set_capsule_device(capsule: Any, device_type: int, device_index: int) -> Any:
    header = _DlTensorHeader.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    header.device_type, header.device_id = device_type, device_index
    return capsule
