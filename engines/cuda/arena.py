"""Several tensors in one device allocation, so that one copy transfers them all."""

import math
from collections.abc import Mapping

import numpy as np

from engines.cuda.device import Device
from engines.device_array import DeviceArray
from engines.graph.tensor_spec import DimValues, TensorSpec

_ALIGNMENT = 256
"""TensorRT requires it of every tensor."""


class TensorArena:
    """Contiguous tensors, the largest first. Its memory only grows, so a video allocates for its first frame alone."""

    def __init__(self, device: Device, specs: Mapping[str, TensorSpec]) -> None:
        self._device, self._specs = device, specs
        self._memory: DeviceArray | None = None
        self._staging: np.ndarray | None = None
        self._staged_views: dict[str, np.ndarray] = {}
        self.ranges: dict[str, tuple[int, int]] = {}
        """The start and end of each tensor, in bytes."""
        self.tensors: dict[str, DeviceArray] = {}
        self.address = self.size = 0

    def resize(self, sizes: DimValues) -> None:
        """Lay the tensors out for `sizes`. Nothing else may hold a view of the previous ones."""
        shapes = {name: spec.shape(sizes) for name, spec in self._specs.items()}
        byte_counts = {name: math.prod(shapes[name]) * spec.dtype.itemsize for name, spec in self._specs.items()}
        self.tensors, self.ranges, self._staged_views, self.size = {}, {}, {}, 0
        for name in sorted(byte_counts, key=byte_counts.__getitem__, reverse=True):
            start = -(-self.size // _ALIGNMENT) * _ALIGNMENT
            self.size = start + byte_counts[name]
            self.ranges[name] = start, self.size
        if self.size > (self._memory.nbytes if self._memory else 0):
            self._memory = None
            self._memory = self._device.allocate(self.size)
            self.address = self._memory.address
        for name, (start, _) in self.ranges.items():
            dtype = self._specs[name].dtype
            self.tensors[name] = DeviceArray.from_pointer(self.address + start, shapes[name], dtype, self._memory)

    def get_staging(self) -> np.ndarray:
        """Return pinned bytes with the arena's layout."""
        if self._staging is None or self._staging.size < self.size:
            self._staging = None
            self._staging = self._device.allocate_pinned(self.size)
        return self._staging

    def get_staged_view(self, name: str) -> np.ndarray:
        """Return the tensor `name` in the staging bytes."""
        if (view := self._staged_views.get(name)) is None:
            view = self._staged_views[name] = self.get_host_view(name, self.get_staging())
        return view

    def get_host_view(self, name: str, host_bytes: np.ndarray) -> np.ndarray:
        """Return the tensor `name` in host memory that has the arena's layout."""
        tensor = self.tensors[name]
        return np.ndarray(tensor.shape, tensor.dtype, host_bytes, self.ranges[name][0])
