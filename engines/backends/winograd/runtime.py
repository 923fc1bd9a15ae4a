"""Runs a kernel segment. The kernels check no bounds, so every array is validated here."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from engines.backends.winograd.dataflow import ArrayAccess, ArrayLayout
from engines.backends.winograd.instruction_sets import COLUMN_ALIGNMENT, InstructionSet
from engines.backends.winograd.jit import load_kernel
from engines.backends.winograd.kernels.specs import (
    CACHE_LINE_BYTES,
    DispatcherSpec,
    Header,
    Plan,
    round_up,
)
from engines.backends.winograd.schedule import Buffer, create_schedule, get_scratch_row_bytes
from engines.backends.winograd.thread_pool import run_workers
from engines.backends.winograd.workspace import WorkspacePool, allocate_aligned
from engines.errors import BackendError

_Dispatcher = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

Rectangle = tuple[int, int, int, int]
"""Top, left, bottom and right, in pixels of the grid."""


@dataclass(frozen=True)
class BoundArray:
    """An array that holds the `rectangle` of the grid."""

    array: np.ndarray
    rectangle: Rectangle


def is_addressable(array: np.ndarray, layout: ArrayLayout) -> bool:
    """Return whether the array has the layout's dtype, and is contiguous from its width axis on."""
    return array.size > 0 and array.dtype == layout.dtype and array[(0,) * layout.axes[1]].flags.c_contiguous


class CompiledSegment:
    """The machine code and the packed weights of a kernel segment. Any number of threads may run it."""

    def __init__(self, writes: Sequence[ArrayAccess], target: InstructionSet, thread_count: int) -> None:
        self._schedule, self._thread_count = create_schedule(writes, target), thread_count
        self._calls = [call for calls in self._schedule.passes for call in calls]
        self._passes = np.array([0, *accumulate(map(len, self._schedule.passes))], np.int64)
        self._dispatch = _Dispatcher(load_kernel(DispatcherSpec(), self._schedule.target))
        self._headers = []
        for call in self._calls:
            addresses = (
                0 if array is None else array.ctypes.data for array in (call.constants, call.weights, call.taps)
            )
            tap_count = 0 if call.taps is None else len(call.taps)
            self._headers.append(
                [load_kernel(call.spec, self._schedule.target), *addresses, tap_count, call.fill_value]
            )
        assert len(self._headers[0]) == Header.TOP

        accesses = [operand for call in self._calls for operand in call.operands if isinstance(operand, ArrayAccess)]
        self.inputs = {access.layout.name: access.layout for access in accesses if access.op == "read"}
        self.outputs = {access.layout.name: access.layout for access in accesses if access.op == "write"}
        self.croppable_outputs = {call.sole_output for call in self._calls if call.sole_output}
        """The outputs of which a part can be written alone."""

    def get_grid_size(self, arrays: Mapping[str, np.ndarray]) -> tuple[int, int]:
        """Return the height and the width of the grid under the input `arrays`."""
        name, layout = next(iter(self.inputs.items()))
        height, width = (arrays[name].shape[axis] // layout.block_shape[axis] for axis in layout.axes)
        return height, width

    def run(self, size: tuple[int, int], arrays: Mapping[str, BoundArray], workspaces: WorkspacePool) -> None:
        """Compute a grid of this `size`, given an array for each input and output.

        Raises:
            BackendError: An array does not match its layout and its rectangle.
        """
        for layout in (*self.inputs.values(), *self.outputs.values()):
            self._validate_array(arrays[layout.name], layout, size)
        (height, width), border, target = size, self._schedule.border_width, self._schedule.target
        padded_width = round_up(width, COLUMN_ALIGNMENT) + 2 * border
        padded_area = (round_up(height, target.tile_size) + 2 * border) * padded_width
        blocks_per_column = -(-height // target.tile_size)
        block_count = blocks_per_column * -(-width // target.block_width)
        worker_count = min(self._thread_count, block_count)

        byte_counts = [padded_area * pixel_bytes for pixel_bytes in self._schedule.slot_pixel_bytes]
        byte_counts += [self._schedule.scratch_bytes] * worker_count
        # The extra cache line is for a vector load at the last pixel.
        offsets = [0, *accumulate(round_up(count, CACHE_LINE_BYTES) + CACHE_LINE_BYTES for count in byte_counts)]
        with workspaces.acquire(offsets.pop()) as memory:
            addresses = [memory.ctypes.data + offset for offset in offsets]
            arguments, calls = self._bind_arguments(size, arrays, addresses, padded_width)
            tasks = _split_into_tasks(block_count, worker_count)
            task_count = (len(tasks) - 1) * len(self._schedule.passes)
            plan = allocate_aligned(8 * Plan.FINISHED_COUNT + CACHE_LINE_BYTES).view(np.int64)
            plan[Plan.BLOCKS_PER_COLUMN] = blocks_per_column
            plan[[Plan.TASKS_PER_PASS, Plan.TASK_COUNT]] = len(tasks) - 1, task_count
            plan[[Plan.TASKS, Plan.PASSES, Plan.CALLS]] = [table.ctypes.data for table in (tasks, self._passes, calls)]
            owners = self, arrays, memory, arguments, calls, tasks, plan
            workers = [partial(self._dispatch_tasks, plan, scratch, owners) for scratch in addresses[-worker_count:]]
            run_workers(workers, self._thread_count, cancel=partial(plan.__setitem__, Plan.STARTED_COUNT, task_count))

    def _dispatch_tasks(self, plan: np.ndarray, scratch_address: int, owners: object) -> int:
        """`owners` keeps alive the memory that `plan` points to, even if the caller is interrupted."""
        return self._dispatch(plan.ctypes.data, scratch_address)

    def _bind_arguments(
        self, size: tuple[int, int], arrays: Mapping[str, BoundArray], slot_addresses: Sequence[int], padded_width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the arguments of all the calls, and the address of each call's."""

        def bind_operand(operand: Buffer | ArrayAccess) -> tuple[int, int, bool]:
            if isinstance(operand, ArrayAccess):
                return *_locate_run(operand, arrays[operand.layout.name]), False
            if operand.scratch_offset is not None:
                return operand.scratch_offset, get_scratch_row_bytes(operand.spec, self._schedule.target), True
            row_bytes = padded_width * operand.spec.pixel_bytes
            border_bytes = self._schedule.border_width * (row_bytes + operand.spec.pixel_bytes)
            return slot_addresses[operand.slot] + border_bytes, row_bytes, False

        words: list[int] = []
        offsets = []
        for call, header in zip(self._calls, self._headers, strict=True):
            offsets.append(8 * len(words))
            words += (*header, *(arrays[call.sole_output].rectangle if call.sole_output else (0, 0, *size)))
            for operand in call.operands:
                words += bind_operand(operand)
        arguments = np.array(words, np.int64)
        return arguments, np.array(offsets, np.int64) + arguments.ctypes.data

    def _validate_array(self, bound: BoundArray, layout: ArrayLayout, size: tuple[int, int]) -> None:
        (top, left, bottom, right), array = bound.rectangle, bound.array
        is_inside = 0 <= top < bottom <= size[0] and 0 <= left < right <= size[1]
        is_allowed = bound.rectangle == (0, 0, *size) or layout.name in self.croppable_outputs
        expected_shape = layout.get_shape(bottom - top, right - left)
        if not (is_inside and is_allowed and array.shape == expected_shape and is_addressable(array, layout)):
            raise BackendError(
                f"winograd got {layout.name!r} as {array.dtype} {array.shape} with strides {array.strides}; expected "
                f"{layout.dtype} {expected_shape} with contiguous rows, for {bound.rectangle} of a {size} grid."
            )
        if layout.name in self.outputs and not array.flags.writeable:
            raise BackendError(f"winograd got a read-only array for the output {layout.name!r}.")


def _split_into_tasks(block_count: int, worker_count: int) -> np.ndarray:
    """Return the boundaries of ever shorter tasks: long ones prefetch well, and short ones finish a pass together."""
    boundaries = [0]
    while remaining_count := block_count - boundaries[-1]:
        boundaries.append(boundaries[-1] + -(-remaining_count // (3 * worker_count)))
    return np.array(boundaries, np.int64)


def _locate_run(access: ArrayAccess, bound: BoundArray) -> tuple[int, int]:
    """Return the address of the run at pixel (0, 0) of the grid, and its row stride."""
    layout, strides = access.layout, bound.array.strides
    row_bytes = strides[layout.axes[0]] * layout.block_shape[layout.axes[0]]
    offset = sum(index * stride for index, stride in zip(access.run_index, strides, strict=False))
    origin = bound.rectangle[0] * row_bytes + bound.rectangle[1] * access.channel_count * layout.dtype.itemsize
    return bound.array.ctypes.data + offset - origin, row_bytes
