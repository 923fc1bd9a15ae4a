"""The interfaces that every backend implements. A backend is one module with a `Backend`, listed in `registry`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from engines.device_array import Array, DeviceArray
from engines.graph.program import Program, ShapeProfile
from engines.graph.tensor_spec import DimValues

Precision = Literal["fp32", "fp16", "bf16", "int8"]


@dataclass(slots=True)
class OutputView:
    """The destination of the block of an output that starts at `offset` and has the shape of `array`."""

    array: Array
    offset: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        """The block, as an index into the whole output."""
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.array.shape, strict=True))


@dataclass(slots=True)
class InferenceRequest:
    """One run of a program. Arrays are views of the caller's memory, with any strides, on the host or the device."""

    sizes: DimValues
    inputs: Mapping[str, Array]
    """An input that is smaller than `sizes` require is padded by repeating its last row and column."""
    outputs: Mapping[str, OutputView]
    is_repeated_shape: bool = False
    """Many more requests of these sizes are likely."""
    is_warmup: bool = False
    """The caller has announced these sizes, and waits for any compilation that makes them faster."""


class Engine(Protocol):
    """A compiled program."""

    def run(self, request: InferenceRequest, /) -> None:
        """Return when the outputs are written. It is thread-safe, and up to `Backend.context_count` calls overlap."""

    def close(self) -> None:
        """Free its memory. A later request allocates only what that request needs."""


class AsyncEngine(Engine, Protocol):
    """An engine whose requests overlap without threads."""

    def submit(self, request: InferenceRequest, /) -> Callable[[], None]:
        """Queue `request`, and return a function that waits until its outputs are written, or raises its error.

        Its inputs must not change until then. Any number of requests may be outstanding, from any thread.
        """


class Backend(Protocol):
    """An inference runtime on one device."""

    name: str
    device: str
    context_count: int

    def supports_precision(self, precision: Precision) -> bool:
        """Return whether this hardware computes in `precision` natively and correctly."""

    def supports_program(self, program: Program, precision: Precision) -> bool:
        """Return whether this backend suits `program`. If not, `backend="auto"` prefers the next backend."""

    def get_tile_element_budget(self) -> int:
        """Return the most efficient size of a request, as the element count of its largest tensor."""

    def get_max_input_size(self, sizes: ShapeProfile) -> int:
        """Return the largest height or width of a request, for steps with the profile `sizes`."""

    def build_engine(self, program: Program, precision: Precision) -> Engine:
        """Compile `program`, whose graphs are already FP16 or INT8. For BF16 they are FP32."""

    def synchronize_stream(self, cuda_stream: int) -> None:
        """Return when the work that is queued on the caller's CUDA stream is complete."""


@runtime_checkable
class AsyncBackend(Backend, Protocol):
    """A backend on a GPU."""

    def build_engine(self, program: Program, precision: Precision) -> AsyncEngine:
        """Compile `program`."""

    def allocate_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized array that engines write with no second copy, while the pinned pool has room."""

    def allocate_device(self, shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
        """Return an uninitialized array on the GPU."""

    def copy_to_device(self, array: DeviceArray, out: DeviceArray | None = None) -> DeviceArray:
        """Copy `array` to `out` or a new array, after the work on the default stream, and return the copy."""


def pad_to_shape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `array` extended to `shape` by repeating its edges, or `array` itself if it has that shape."""
    if array.shape == shape:
        return array
    return np.pad(array, [(0, size - length) for size, length in zip(shape, array.shape, strict=True)], mode="edge")
