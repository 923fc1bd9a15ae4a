"""One stream with its buffers and executors, which takes a request through upload, launch and download."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from engines.cuda.arena import TensorArena
from engines.cuda.device import Device, StepExecutor, StepExecutorFactory
from engines.cuda.pinned_pool import PinnedBufferPool
from engines.cuda.strided_copy import copy_padded, copy_strided, has_wide_rows
from engines.device_array import DeviceArray
from engines.graph.program import Program
from engines.graph.tensor_spec import DimValues
from engines.interfaces import InferenceRequest, pad_to_shape

HostCopy = tuple[np.ndarray, np.ndarray]
"""A target, and the pinned memory to copy it from once the stream is idle."""


class _StepLauncher:
    """Launches a step directly at a new size, captures it when the size repeats, and then replays it."""

    def __init__(self, executor: StepExecutor) -> None:
        self._executor = executor
        self._replay: Callable[[], None] | None = None
        self._has_launched = False

    def reset(self) -> None:
        self._replay, self._has_launched = None, False

    def bind(self, tensors: dict[str, DeviceArray], sizes: DimValues) -> None:
        self._executor.bind(tensors, sizes)

    def specialize(self) -> None:
        if self._executor.specialize():
            self.reset()

    def launch(self) -> None:
        if self._replay:
            self._replay()
            return
        self._executor.launch()
        if self._has_launched:
            self._replay = self._executor.capture() or self._executor.launch
        self._has_launched = True


class CudaExecutionContext:
    """Runs one request at a time: `start`, then `finish`. It is not thread-safe."""

    def __init__(
        self, device: Device, program: Program, factories: Sequence[StepExecutorFactory], pool: PinnedBufferPool
    ) -> None:
        self._device, self._program, self._pool = device, program, pool
        self._sizes: DimValues | None = None
        self._is_specialized = False
        internal = {n: spec for n, spec in program.tensors.items() if n not in program.inputs | program.outputs}
        self._arenas = [TensorArena(device, specs) for specs in (program.inputs, program.outputs, internal)]
        with device.activate():
            self._streams = [device.create_stream()]
            self._launchers = [_StepLauncher(create_executor(self._streams[0])) for create_executor in factories]
        self.close = weakref.finalize(self, _release, device, self._streams, self._launchers, self._arenas)

    def start(self, request: InferenceRequest, *, is_recurring: bool) -> list[HostCopy]:
        """Queue `request`, and return the argument for `finish`."""
        with self._device.activate():
            try:
                self._bind(request.sizes, is_recurring)
                self._queue_inputs(request)
                for launcher in self._launchers:
                    launcher.launch()
                return self._queue_outputs(request)
            except BaseException:
                self._streams[0].synchronize()  # Queued work must not reach the next request's buffers or the caller's.
                raise

    def finish(self, host_copies: Sequence[HostCopy]) -> None:
        """Return when the outputs of the started request are written."""
        with self._device.activate():
            self._streams[0].synchronize()
        for target, source in host_copies:
            target[...] = source

    def _bind(self, sizes: DimValues, is_recurring: bool) -> None:
        if sizes != self._sizes:
            self._sizes, self._is_specialized = None, False
            for launcher in self._launchers:
                launcher.reset()
            for arena in self._arenas:
                arena.resize(sizes)
            tensors = {name: tensor for arena in self._arenas for name, tensor in arena.tensors.items()}
            for step, launcher in zip(self._program.steps, self._launchers, strict=True):
                launcher.bind({name: tensors[name] for name in step.inputs | step.outputs}, sizes)
            self._sizes = dict(sizes)
        if is_recurring and not self._is_specialized:
            try:
                for launcher in self._launchers:
                    launcher.specialize()
            except BaseException:
                self._sizes = None
                raise
            self._is_specialized = True

    def _queue_inputs(self, request: InferenceRequest) -> None:
        arena, stream = self._arenas[0], self._streams[0]
        for name, array in request.inputs.items():
            tensor, (start, end) = arena.tensors[name], arena.ranges[name]
            if isinstance(array, DeviceArray):
                self._device.synchronize_owner(array.address)
                copy_padded(stream, tensor, array)
            elif (buffer := self._find_pooled_buffer(array, tensor)) is not None:
                stream.upload(arena.address + start, buffer[: end - start])
            else:
                staged = arena.get_staged_view(name)
                staged[...] = pad_to_shape(array, staged.shape)
                stream.upload(arena.address + start, staged)

    def _queue_outputs(self, request: InferenceRequest) -> list[HostCopy]:
        """Queue one download for all the outputs that are not copied to their destinations by themselves."""
        arena, stream = self._arenas[1], self._streams[0]
        host_bytes, host_copies, download_start, download_end = None, [], 0, 0
        for name, tensor in arena.tensors.items():
            if (view := request.outputs.get(name)) is None:
                continue
            array, (start, end) = view.array, arena.ranges[name]
            if isinstance(array, DeviceArray):
                self._device.synchronize_owner(array.address)
                copy_strided(stream, array, tensor[view.slices])
                continue
            if host_bytes is None:
                buffer = self._find_pooled_buffer(array, tensor) if start == 0 else None
                if buffer is not None and buffer.size >= arena.size:  # The smaller outputs fit in its trailer.
                    host_bytes, download_end = buffer, end
                    continue
                if self._pool.contains(array) and has_wide_rows(array, tensor):
                    copy_strided(stream, array, tensor[view.slices])
                    continue
                host_bytes, download_start = arena.get_staging(), start
            source, download_end = arena.get_host_view(name, host_bytes), end
            host_copies.append((array, source if source.shape == array.shape else source[view.slices]))
        if host_bytes is not None:
            stream.download(host_bytes[download_start:download_end], arena.address + download_start)
        return host_copies

    def _find_pooled_buffer(self, array: np.ndarray, tensor: DeviceArray) -> np.ndarray | None:
        buffer = self._pool.find_buffer(array)
        return buffer if buffer is not None and array.shape == tensor.shape and array.dtype == tensor.dtype else None


def _release(device: Device, streams: list[Any], launchers: list[Any], arenas: list[Any]) -> None:
    """Drop the resources with the context current, from any thread, and before the interpreter exits."""
    with device.activate():
        try:
            streams[0].synchronize()  # The caller may have dropped a request that is still running.
        finally:
            for resources in (launchers, arenas, streams):
                resources.clear()
