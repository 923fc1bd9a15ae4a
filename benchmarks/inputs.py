"""Other sizes and input types, memory, and start-up: `python -m benchmarks.inputs COMPACT.pth`."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import av
import numpy as np
from PIL import Image
from typer import Option

from benchmarks.timing import (
    FRAME,
    CompactWeights,
    create_baseline,
    measure_median_latency,
    measure_seconds,
    print_markdown,
)
from engines.utils.files import CACHE_VARIABLE
from sdk import Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.benchmark import create_sample_frame, monitor_memory

_MODELS = ("dtsn_x4", "dhn_x4", "fast_x4")
_FRAME_PIXELS = FRAME[0] * FRAME[1]
_FIRST_RESULT = (
    "import numpy, sdk; sdk.Upscaler({!r}, device='cpu', backend={!r}).run(numpy.zeros((64, 64, 3), 'uint8'))"
)


def benchmark_input_types(models: Sequence[str]) -> None:
    """Print the time for each 480×270 pixels, by size and pixel format."""
    image = create_sample_frame(*FRAME)
    frame = av.VideoFrame.from_ndarray(image, "rgb24")
    sizes = [(64, 64), FRAME, (720, 1280), (2160, 3840)]
    cases: dict[str, tuple[list[Any], int]] = {
        f"{width}×{height}": ([create_sample_frame(height, width)], height * width) for height, width in sizes
    }
    varied = [create_sample_frame(200 + 17 * index, 560 - 23 * index) for index in range(8)]
    cases["each image another size"] = varied, sum(array[..., 0].size for array in varied)
    formats = {
        "gray": image[..., 1],
        "RGBA": np.dstack([image, image[..., 0]]),
        "uint16": image * np.uint16(257),
        "float32": image / np.float32(255),
        "YUV 4:2:0 frame": frame.reformat(format="yuv420p"),
        "YUV 4:2:0 frame, 10-bit": frame.reformat(format="yuv420p10le"),
    }
    cases |= {name: ([value], _FRAME_PIXELS) for name, value in formats.items()}
    upscalers = {name: Upscaler(name, device="cpu") for name in models}

    def measure_row(name: str, images: list[Any], pixel_count: int, is_streamed: bool = False) -> list[str]:
        def run(upscaler: Upscaler) -> None:
            deque(upscaler.stream(images) if is_streamed else map(upscaler.run, images), maxlen=0)

        functions = {model: partial(run, upscaler) for model, upscaler in upscalers.items()}
        latencies = measure_median_latency(functions, 1 if pixel_count > 20 * _FRAME_PIXELS else 3)
        return [name, *(f"{latency * _FRAME_PIXELS / pixel_count:.0f}" for latency in latencies.values())]

    rows = [measure_row(name, *case) for name, case in cases.items()]
    rows.append(measure_row("`stream`", [image] * 10, 10 * _FRAME_PIXELS, is_streamed=True))
    print_markdown(["ms for each 480×270 pixels", *models], rows)


def benchmark_large_photos(model: str) -> None:
    """Print the time and the memory of a 2-megapixel and a 24-megapixel photo, in one process."""
    upscaler, rows = Upscaler(model, device="cpu"), []
    for height, width in ((1155, 1732), (4000, 6000)):
        image, megapixels = create_sample_frame(height, width), height * width / 1e6
        with monitor_memory() as samples:
            seconds = measure_seconds(partial(upscaler.run, image))
        extra_bytes = max(samples) - samples[0] - upscaler.scale**2 * image.nbytes
        rows.append([f"{megapixels:.0f}", f"{seconds:.1f}", f"{seconds / megapixels:.2f}", f"{extra_bytes / 1e6:.0f}"])
    print_markdown([f"{model}, megapixels", "s", "µs a pixel", "MB beyond the input and the result"], rows)


def benchmark_new_processes(weights: Path, models: Sequence[str]) -> None:
    """Print the time to the first result in a new process, with and without cached kernels."""
    with tempfile.TemporaryDirectory() as directory:
        photos, paths = Path(directory, "photos"), (Path(directory, str(index)) for index in itertools.count())
        photos.mkdir()
        for index in range(4):
            Image.fromarray(create_sample_frame(200 + 9 * index, 560 - 11 * index)).save(photos / f"{index}.jpg")

        def run_python(*arguments: str | Path, has_cache: bool = True) -> None:
            environment = os.environ | ({} if has_cache else {CACHE_VARIABLE: str(next(paths))})
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)

        functions = {
            "the baseline, warm": partial(create_baseline(weights), create_sample_frame(*FRAME)),
            "`import sdk`": partial(run_python, "-c", "import sdk"),
        }
        for model in models:
            default, openvino = (
                partial(run_python, "-c", _FIRST_RESULT.format(model, name)) for name in ("auto", "openvino")
            )
            functions[f"{model}, one 64×64 image"] = default
            functions[f"{model}, the same with an empty cache"] = partial(default, has_cache=False)
            functions[f"{model}, the same on OpenVINO"] = openvino
        command = "-m", "sdk.commands.upscale", photos, "--device", "cpu", "-o"
        functions["`sr-upscale`, 4 JPEGs of different sizes"] = lambda: run_python(*command, next(paths))
        latencies = measure_median_latency(functions, 3)
    baseline = next(iter(latencies.values()))
    rows = ([name, f"{latency:.0f}", f"{latency / baseline:.2f}"] for name, latency in latencies.items())
    print_markdown(["in a new process", "ms", "baseline runs"], rows)


def main(
    weights: CompactWeights,
    model: Annotated[list[str] | None, Option(help=f"A model to time. [default: {', '.join(_MODELS)}]")] = None,
) -> None:
    """Print three tables. The large photos run on the first model."""
    models = model or _MODELS
    benchmark_large_photos(models[0])
    benchmark_input_types(models)
    benchmark_new_processes(weights, models)


if __name__ == "__main__":
    run_command(main)
