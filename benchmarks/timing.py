"""What the benchmarks share: the baseline, interleaved timing, and Markdown tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from engines.backends.onnxruntime.session import import_onnxruntime

FRAME = (270, 480)

UpscaleFunction = Callable[[np.ndarray], np.ndarray]
CompactWeights = Annotated[Path, Argument(help="Real-ESRGAN's realesr-animevideov3.pth.")]

_MAX_WARMUP_CALLS, _MAX_WARMUP_SECONDS = 4, 1.0


def wrap_network(infer: UpscaleFunction) -> UpscaleFunction:
    """Return a uint8-to-uint8 function around an NCHW float network, as its users write it."""

    def upscale(image: np.ndarray) -> np.ndarray:
        result = infer(image.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255)
        return (result[0].transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8, order="C")

    return upscale


def wrap_onnxruntime(graph: bytes) -> UpscaleFunction:
    """Return `graph` on ONNX Runtime's CPU provider with default settings."""
    session = import_onnxruntime().InferenceSession(graph, providers=["CPUExecutionProvider"])
    return wrap_network(lambda image: session.run(None, {session.get_inputs()[0].name: image})[0])


def convert_weights(weights: Path) -> bytes:
    """Return the FP32 ONNX graph of PyTorch weights that spandrel reads."""
    from export.importers.spandrel import convert_spandrel_model

    return convert_spandrel_model(weights, "deterministic").graphs["fp32"]


def create_baseline(weights: Path) -> UpscaleFunction:
    """Return Real-ESRGAN Compact in FP32 on ONNX Runtime."""
    return wrap_onnxruntime(convert_weights(weights))


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the duration of one call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_latency(
    functions: Mapping[str, Callable[[], object]], round_count: int = 5, min_seconds: float = 0.3
) -> dict[str, float]:
    """Return milliseconds a call. The functions alternate, so that load on the machine slows them all alike."""
    durations: dict[str, list[float]] = {name: [] for name in functions}
    for function in functions.values():
        elapsed = 0.0
        for _ in range(_MAX_WARMUP_CALLS):
            elapsed += measure_seconds(function) if elapsed < _MAX_WARMUP_SECONDS else 0
    for _ in range(round_count):
        for name, function in functions.items():
            time.sleep(0.1)  # ONNX Runtime's threads spin for a while after a call.
            deadline = time.perf_counter() + min_seconds
            while time.perf_counter() < deadline:
                durations[name].append(1000 * measure_seconds(function))
    return {name: statistics.median(samples) for name, samples in durations.items()}


def format_markdown(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """Return a table, with a newline after each row."""
    names = list(headings)
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (names, ["---"] * len(names), *rows))


def print_markdown(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table and a blank line."""
    print(format_markdown(headings, rows), flush=True)
