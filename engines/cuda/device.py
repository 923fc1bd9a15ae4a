"""The interfaces between the scheduler, a GPU and a backend's runtime. Work on a stream is asynchronous."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from engines.device_array import DeviceArray
from engines.graph.tensor_spec import DimValues


class Copy2D(NamedTuple):
    """`height` rows of `width` contiguous bytes, in device or pinned memory. Each pitch is at least `width`."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


class Stream(Protocol):
    """A CUDA stream that does not synchronize with the default stream."""

    handle: int

    def upload(self, address: int, source: np.ndarray) -> None:
        """Queue a copy of a contiguous pinned array to the device."""

    def download(self, target: np.ndarray, address: int) -> None:
        """Queue a copy from the device to contiguous pinned bytes."""

    def copy_2d(self, copy: Copy2D) -> None:
        """Queue a pitched copy."""

    def synchronize(self) -> None:
        """Return when the queued work is complete."""


class Device(Protocol):
    """One GPU's primary context. Call every other method, here and on a stream, inside `activate`."""

    model: str
    capability: tuple[int, int]

    def activate(self) -> AbstractContextManager[object]:
        """Make the context current in this thread, and translate the library's errors."""

    def get_free_memory(self) -> int:
        """Return the bytes that can be allocated."""

    def allocate(self, size: int) -> DeviceArray:
        """Return `size` bytes aligned to 256, which are freed with their last view."""

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Return `size` bytes of page-locked host memory, which are freed with their last view."""

    def create_stream(self) -> Stream:
        """Return a new stream."""

    def capture_graph(self, stream: Stream, launch: Callable[[], None]) -> Callable[[], None] | None:
        """Return a function that replays what `launch` queues on `stream`, or None if it cannot be captured."""

    def synchronize_owner(self, address: int) -> None:
        """If another CUDA context allocated `address`, wait for that context's queued work."""


class StepExecutor(ABC):
    """One compiled program step, on one stream."""

    @abstractmethod
    def bind(self, tensors: Mapping[str, DeviceArray], sizes: DimValues) -> None:
        """Set the step's contiguous inputs and outputs. The stream is idle, and no captured graph is left."""

    @abstractmethod
    def launch(self) -> None:
        """Queue the step."""

    @abstractmethod
    def capture(self) -> Callable[[], None] | None:
        """Return a function that queues the step as one CUDA graph, or None. It follows `launch` in the same thread."""

    def specialize(self) -> bool:
        """Compile for the bound sizes, which recur. Return whether that invalidated the captured graph."""
        return False


StepExecutorFactory = Callable[[Stream], StepExecutor]
