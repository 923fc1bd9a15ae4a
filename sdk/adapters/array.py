"""Adapts NumPy, torch, CUDA and DLPack arrays."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import psutil

from engines.device_array import Array, DeviceArray, from_dlpack
from engines.interfaces import AsyncBackend
from sdk.adapters.base import ImageAdapter, view_as_bytes
from sdk.errors import BackendError, InputError, InputTypeError, OutOfMemoryError
from sdk.pixel_formats.array import ArrayFormat

_FORMAT_DTYPES: dict[type, np.dtype] = {
    **{scalar: np.dtype(scalar) for scalar in (np.uint8, np.uint16, np.float16, np.float32)},
    np.float64: np.dtype(np.float32),
}
_MIN_CHECKED_BYTES = 2**28


def _get_library_name(array: object) -> str:
    return "torch" if hasattr(array, "new_empty") else type(array).__module__.partition(".")[0]


_get_array_format = cache(ArrayFormat)


@dataclass(eq=False)
class ArrayAdapter:
    """An `ImageAdapter` for an array. Construction validates its dtype and shape."""

    array: Any
    """From NumPy, torch, CuPy or PyCUDA, or any producer of DLPack."""
    bgr: bool = False
    planar: bool = False
    backend: AsyncBackend | None = None
    """The GPU backend, which allocates results in memory that it writes directly."""
    convert_result: Callable[[Any], Any] | None = None
    """Turns a result of the type of `array` into one of the caller's type, where the two differ."""
    view: Array = field(init=False)

    @classmethod
    def from_array(
        cls, array: Any, bgr: bool = False, planar: bool = False, backend: AsyncBackend | None = None
    ) -> "ArrayAdapter":
        """Adapt the caller's array. bfloat16 is computed as float16, and other libraries' arrays through DLPack."""
        if isinstance(array, np.ndarray):
            return cls(array, bgr, planar, backend)
        library = _get_library_name(array)
        if library == "torch":
            if str(array.dtype) == "torch.bfloat16":
                return cls(array.detach().half(), bgr, planar, backend, lambda result: result.bfloat16())
            return cls(array.detach(), bgr, planar, backend)
        if library in ("cupy", "pycuda") or not hasattr(array, "__dlpack__"):
            return cls(array, bgr, planar, backend)
        try:
            view = from_dlpack(array)
        except TypeError as error:
            raise InputTypeError(f"This array cannot be read ({error}). Use uint8, uint16 or float32.") from error
        has_namespace = hasattr(array, "__array_namespace__")
        return cls(view, bgr, planar, backend, array.__array_namespace__().from_dlpack if has_namespace else None)

    def __post_init__(self) -> None:
        view = self.view = self._create_view()
        if view.dtype.type not in _FORMAT_DTYPES:
            raise InputTypeError(f"Images of {view.dtype} are not supported. Use uint8, uint16, or float in [0, 1].")
        if isinstance(view, DeviceArray) and view.dtype == np.float64:
            raise InputTypeError("CUDA arrays of float64 are not supported. Use float32.")
        if 0 in view.shape:
            raise InputError(f"The image is empty: its shape is {view.shape}. Check what produced it.")
        image = (view[None] if self.planar else view[:, :, None]) if view.ndim == 2 else view
        self._batch = image[None] if image.ndim == 3 else image
        if self._batch.ndim != 4 or self._channels > 4:
            expected_shape, other_layout = ("C×H×W", "hwc") if self.planar else ("H×W×C", "chw")
            raise InputError(
                f"An image is H×W, or {expected_shape} with 1 to 4 channels and an optional batch axis; "
                f"got {view.shape}. If its channels are at the other end, use layout={other_layout!r}."
            )

    def _create_view(self) -> Array:
        array = self.array
        if isinstance(array, np.ndarray):
            return np.asarray(array)
        try:
            array = array.detach() if _get_library_name(array) == "torch" else array
            if hasattr(array, "__cuda_array_interface__"):
                return DeviceArray.from_cuda_array(array)
            if _get_library_name(array) == "torch":
                return array.numpy()
        except (TypeError, KeyError) as error:
            raise InputTypeError(f"This array cannot be read ({error}). Use uint8, uint16 or float32.") from error
        hint = "The file may not have been read." if array is None else "Load or convert it first."
        raise InputTypeError(
            "An image is a NumPy, torch or CUDA array, a PIL image or an av.VideoFrame, "
            f"not {type(array).__name__}. {hint}"
        )

    @cached_property
    def format(self) -> ArrayFormat:
        dtype = _FORMAT_DTYPES[self.view.dtype.type]
        alpha = "none" if self._channels % 2 else "soft"
        if alpha == "soft" and isinstance(batch := self._batch, np.ndarray):
            values = batch[:, -1] if self.planar else batch[..., -1]
            alpha = "uniform" if values.min() == values.max() else "soft"
        return _get_array_format(dtype, self._channels, self.bgr and self._channels > 2, self.planar, alpha)

    @property
    def size(self) -> tuple[int, int]:
        height, width = self._batch.shape[2:] if self.planar else self._batch.shape[1:3]
        return height, width

    @property
    def planes(self) -> dict[str, Array]:
        return {"pixels": view_as_bytes(self._batch)}

    def allocate_output(self, size: tuple[int, int]) -> "ArrayAdapter":
        shape, dtype, library = self.get_shape(size), self.view.dtype, _get_library_name(self.array)
        if isinstance(self.view, np.ndarray):
            _validate_free_memory(math.prod(shape) * dtype.itemsize)
            array = self.backend.allocate_host(shape, dtype) if self.backend else np.empty(shape, dtype)
            return self._wrap_result(sys.modules["torch"].from_numpy(array) if library == "torch" else array)
        if library == "torch":
            return self._wrap_result(self.array.new_empty(shape))
        if library in ("cupy", "pycuda"):
            return self._wrap_result(type(self.array)(shape, dtype))
        return self._wrap_result(_require_gpu(self.backend).allocate_device(shape, dtype))

    def get_shape(self, size: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of an array with this layout and the height and width `size`."""
        shape = self.view.shape
        height_axis = len(shape) - (2 if self.planar or len(shape) == 2 else 3)
        return (*shape[:height_axis], *size, *shape[height_axis + 2 :])

    def wrap_array(self, array: Any) -> "ArrayAdapter":
        """Return an adapter of `array` with the same channel order and layout."""
        return ArrayAdapter(array, self.bgr, self.planar, self.backend)

    def copy(self) -> "ArrayAdapter":
        if isinstance(self.array, DeviceArray):
            return self._wrap_result(_require_gpu(self.backend).copy_to_device(self.array))
        if self.backend and isinstance(self.array, np.ndarray):  # Pinned memory is uploaded with no staging copy.
            array = self.backend.allocate_host(self.array.shape, self.array.dtype)
            array[...] = self.array
            return self._wrap_result(array)
        return self._wrap_result(self.array.clone() if _get_library_name(self.array) == "torch" else self.array.copy())

    def unwrap(self) -> Any:
        return self.convert_result(self.array) if self.convert_result else self.array

    def _wrap_result(self, array: Any) -> "ArrayAdapter":
        return ArrayAdapter(array, self.bgr, self.planar, self.backend, self.convert_result)

    @property
    def _channels(self) -> int:
        return self._batch.shape[1 if self.planar else 3]


def is_cuda_array(array: object) -> bool:
    """Return whether `array` is a torch, CuPy or PyCUDA array on a GPU."""
    return bool(getattr(array, "is_cuda", False)) or hasattr(array, "__cuda_array_interface__")


def is_single_image(array: object, *, planar: bool) -> bool:
    """Return whether `array` has the shape of one image. A stack of gray images has no axis as short as channels."""
    shape = getattr(array, "shape", ())
    return len(shape) == 2 or (len(shape) == 3 and shape[0 if planar else 2] <= 4)


def bind_output(source: ImageAdapter, out: Any, size: tuple[int, int]) -> tuple[ImageAdapter, ImageAdapter]:
    """Return `source`, copied if it overlaps `out`, and the adapter of `out`, which must have `size`."""
    if not isinstance(source, ArrayAdapter):
        raise InputTypeError("out= works with arrays only. Omit it, or pass the image as an array.")
    target = ArrayAdapter.from_array(out, source.bgr, source.planar, source.backend)
    is_temporary = _get_library_name(out) == "torch" and target.convert_result is not None

    def write_back(result: Any) -> Any:
        if is_temporary:
            out.detach().copy_(result)
        return out

    target = replace(target, convert_result=write_back)
    source_view, target_view, shape = source.view, target.view, source.get_shape(size)
    if (target_view.shape, target_view.dtype) != (shape, source_view.dtype):
        raise InputError(
            f"out is {target_view.dtype} {target_view.shape}. For this image it must be {source_view.dtype} {shape}."
        )
    if isinstance(target_view, np.ndarray):
        if not target_view.flags.writeable:
            raise InputError("out is read-only. Pass an array that can be written.")
        is_overlapping = isinstance(source_view, np.ndarray) and np.may_share_memory(source_view, target_view)
    else:
        is_overlapping = isinstance(source_view, DeviceArray) and source_view.overlaps(target_view)
    return source.copy() if is_overlapping else source, target


def _require_gpu(backend: AsyncBackend | None) -> AsyncBackend:
    if backend is None:
        raise BackendError("CUDA arrays need a GPU backend. Pass device='cuda', or copy the array to the host.")
    return backend


def _validate_free_memory(size: int) -> None:
    """With overcommit, the allocation would succeed and the process be killed while filling it."""
    if size > _MIN_CHECKED_BYTES and size > (free := psutil.virtual_memory().available):
        raise OutOfMemoryError(
            f"The result needs {size / 1e9:.1f} GB and {free / 1e9:.1f} GB is free. "
            "Split the image, or pass a numpy.memmap as out=."
        )
