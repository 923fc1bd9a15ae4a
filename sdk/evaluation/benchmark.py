"""Benchmarks one configuration in a new process, which isolates its start-up time and its memory."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat, takewhile
from multiprocessing import get_context

import numpy as np
import psutil

from sdk.config import UpscalerConfig
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from sdk.upscaler import Upscaler

_MIN_CALL_COUNT = 5
_SAMPLING_INTERVAL_SECONDS = 0.01


@dataclass(frozen=True)
class BenchmarkResult:
    """The speed and memory of one backend and precision."""

    backend: str
    device: str
    precision: str
    frames_per_second: float
    """The throughput of `stream`."""
    p50_ms: float
    p90_ms: float
    p99_ms: float
    """Percentiles of the latency of `run`."""
    first_call_ms: float
    """From the construction of the `Upscaler` to its first result."""
    peak_memory_mb: float
    """The peak resident set size of the process."""


def create_sample_frame(height: int, width: int) -> np.ndarray:
    """Return a uint8 RGB mosaic of the sample images."""
    row = np.hstack([read_rgb(path) for path in sorted(SAMPLE_IMAGE_DIRECTORY.glob("*.png"))])
    return np.tile(row, (-(-height // len(row)), -(-width // row.shape[1]), 1))[:height, :width].copy()


@contextmanager
def monitor_memory() -> Iterator[list[int]]:
    """Yield a list that collects this process's resident set size, in bytes, while the block runs."""
    process, finished = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample_memory() -> None:
        while not finished.wait(_SAMPLING_INTERVAL_SECONDS):
            samples.append(process.memory_info().rss)

    thread = threading.Thread(target=sample_memory)
    thread.start()
    try:
        yield samples
    finally:
        finished.set()
        thread.join()


def benchmark_in_subprocess(config: UpscalerConfig, size: tuple[int, int], seconds: float) -> BenchmarkResult:
    """Benchmark `config` for about `seconds` on frames whose height and width are `size`."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run_benchmark, config, size, seconds).result()


def _run_benchmark(config: UpscalerConfig, size: tuple[int, int], seconds: float) -> BenchmarkResult:
    frame, clock = create_sample_frame(*size), time.perf_counter
    with monitor_memory() as memory:
        start = clock()
        upscaler = Upscaler.from_config(config)
        upscaler.run(frame)
        first_call_seconds = clock() - start
        upscaler.warmup(*size)

        timestamps = [clock()]
        while len(timestamps) <= _MIN_CALL_COUNT or timestamps[-1] - timestamps[0] < seconds / 2:
            upscaler.run(frame)
            timestamps.append(clock())
        start = clock()
        frame_count = sum(1 for _ in upscaler.stream(takewhile(lambda _: clock() - start < seconds / 2, repeat(frame))))
        frame_rate = frame_count / (clock() - start)
    info, (p50, p90, p99) = upscaler.info, np.percentile(1000 * np.diff(timestamps), (50, 90, 99)).tolist()
    return BenchmarkResult(
        info.backend,
        info.device,
        info.precision,
        frame_rate,
        p50,
        p90,
        p99,
        1000 * first_call_seconds,
        max(memory) / 1e6,
    )
