"""The host's time for a 480×270 frame on a GPU backend, with every CUDA call stubbed out.

`python -m benchmarks.gpu_host` needs no GPU. The time limits the frame rate of any GPU; its target is 0.15 ms.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.timing import FRAME, print_markdown
from engines import registry
from engines.cuda.base import GpuBackend
from engines.device_array import DeviceArray
from sdk import Upscaler
from sdk.evaluation.benchmark import create_sample_frame

_FRAME_COUNT, _ROUND_COUNT = 200, 15


def do_nothing(*_: object) -> None:
    """Stand in for a CUDA call."""


class StubBackend(GpuBackend):
    """The real scheduler and pinned pool, on a device that does nothing."""

    name = "torch"

    def __init__(self, index: int, context_count: int | None) -> None:
        stream = SimpleNamespace(upload=do_nothing, download=do_nothing, copy_2d=do_nothing, synchronize=do_nothing)
        device: Any = SimpleNamespace(
            index=index,
            activate=nullcontext,
            get_free_memory=lambda: 2**36,
            allocate=lambda size: DeviceArray.from_pointer(2**50, (size,), np.uint8, None),
            allocate_pinned=partial(np.zeros, dtype=np.uint8),
            create_stream=lambda: stream,
        )
        super().__init__(device, context_count)

    def build_engine(self, program: Any, precision: object) -> Any:
        return super().build_engine(program, "fp32")  # The FP16 check for overflow would run the network.

    def compile_step(self, step: object) -> Any:
        executor = SimpleNamespace(bind=do_nothing, launch=do_nothing, capture=do_nothing, specialize=do_nothing)
        return lambda stream: executor

    def run_reference(self, graph: object, inputs: object) -> Any:
        raise NotImplementedError


def create_stub_upscaler(model: str) -> Upscaler:
    """Return a warm `Upscaler` on `StubBackend`."""
    spec = registry.BackendSpec("torch", "cuda", "benchmarks.gpu_host:StubBackend", "")
    with (
        mock.patch.object(registry, "BACKENDS", (spec,)),
        mock.patch("engines.cuda.driver.get_device_count", lambda: 1),
    ):
        upscaler = Upscaler(model)
    upscaler.warmup(*FRAME)
    return upscaler


def measure_frame_ms(loop: Callable[[Iterable[np.ndarray]], Iterable[np.ndarray]]) -> float:
    """Return the median CPU time of a frame, over all threads."""
    frames, times = [create_sample_frame(*FRAME)] * _FRAME_COUNT, []
    for _ in range(_ROUND_COUNT):
        start = time.process_time()
        deque(loop(frames), maxlen=0)
        times.append(1000 * (time.process_time() - start) / _FRAME_COUNT)
    return statistics.median(times)


def main() -> None:
    """Print the time of `run` and `stream`."""
    rows = []
    for model in ("fast_x4", "dtsn_x4"):
        upscaler = create_stub_upscaler(model)
        rows.append(
            [model, *(f"{measure_frame_ms(loop):.3f}" for loop in (partial(map, upscaler.run), upscaler.stream))]
        )
    print_markdown(["host ms a frame", "run", "stream"], rows)


if __name__ == "__main__":
    main()
