"""Speed and fidelity beside the peers, as tables and a chart: `python -m benchmarks.cpu COMPACT.pth SET5`."""

import re
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import av
import numpy as np
from llvmlite.binding import get_host_cpu_name
from typer import Argument, Option

from benchmarks.chart import Point, draw_chart
from benchmarks.peers import wrap_ncnn, wrap_openvino, wrap_spandrel
from benchmarks.timing import (
    FRAME,
    CompactWeights,
    UpscaleFunction,
    convert_weights,
    format_markdown,
    measure_median_latency,
    wrap_onnxruntime,
)
from engines.backends.openvino import import_openvino
from engines.backends.winograd.instruction_sets import detect_instruction_set
from engines.cpu.host import get_thread_count
from engines.utils.files import write_atomically
from sdk import Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.benchmark import create_sample_frame
from sdk.image_io.discovery import find_images
from sdk.image_io.reader import read_rgb
from sdk.imaging.metrics import compute_psnr
from sdk.imaging.resize import make_lr_hr_pair
from sdk.models.catalog import list_pretrained_models

_SCALE = 4
_FRAME_FORMATS = {"`fast_x4`, 10-bit YUV frames": "yuv420p10le", "`fast_x4`, 8-bit YUV frames": "yuv420p"}


def create_upscalers(compact_graph: bytes) -> dict[str, Upscaler]:
    """Return Compact and every shipped ×4 model, with default settings."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "compact.onnx")
        path.write_bytes(compact_graph)
        upscalers = {"Compact, sr-sdk": Upscaler(path, device="cpu")}
    for name in list_pretrained_models():
        if name.endswith(f"_x{_SCALE}"):
            upscalers[f"`{name}`"] = Upscaler(name, device="cpu")
    upscalers["`dtsn_x4`, `detail=0`"] = Upscaler("dtsn_x4", device="cpu", detail=0)
    return upscalers


def compute_mean_psnr(functions: Mapping[str, UpscaleFunction], directory: Path) -> dict[str, float]:
    """Return each function's PSNR on the images in `directory`, after a bicubic downsampling."""
    pairs = [make_lr_hr_pair(read_rgb(path), _SCALE) for path in find_images(directory)]
    return {
        name: float(np.mean([compute_psnr(upscale(image), target, _SCALE) for image, target in pairs]))
        for name, upscale in functions.items()
    }


def describe_machine() -> str:
    """Return a sentence that names the CPU and the peers' versions."""
    versions = ", ".join(f"{name} {version(name.replace(' ', ''))}" for name in ("ncnn", "OpenVINO", "ONNX Runtime"))
    brand = import_openvino().Core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    cpu = f"{brand} ({get_host_cpu_name()}, {detect_instruction_set().name.upper()})"
    return f"One run on {cpu}, {get_thread_count()} threads, with {versions}.\n"


def replace_section(path: Path, name: str, text: str) -> None:
    """Replace the lines of a Markdown file between `<!-- NAME -->` and `<!-- /NAME -->`, if it has them."""
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    write_atomically(path, pattern.sub(lambda match: match[1] + text + match[2], path.read_text("utf-8")).encode())


def main(
    weights: CompactWeights,
    images: Annotated[Path, Argument(help="Set5, or another directory of images to score on.")],
    ncnn: Annotated[Path | None, Option(help="Compact's .param file. [default: NAME-x4.param beside NAME.pth]")] = None,
    peer: Annotated[
        list[Path] | None, Option(help="Another ×4 model: a .param file for ncnn, or weights for spandrel.")
    ] = None,
    onnx: Annotated[list[Path] | None, Option(help="An ONNX model to time on sr-sdk and on ONNX Runtime.")] = None,
    rounds: Annotated[int, Option(min=1, help="The number of times that each model is timed.")] = 3,
    chart: Annotated[Path | None, Option(help="Draw quality against speed into this file.")] = None,
    update: Annotated[
        list[Path] | None,
        Option(exists=True, help="A Markdown file in which to replace the sections cpu-peers and cpu-ratios."),
    ] = None,
) -> None:
    """Time the shipped ×4 models and the peers from 480×270 to 1080p, and score them."""
    graph, image = convert_weights(weights), create_sample_frame(*FRAME)
    peers = {
        "Compact, ncnn": wrap_ncnn(ncnn or weights.with_name(f"{weights.stem}-x4.param")),
        "Compact, OpenVINO": wrap_openvino(graph),
        "Compact, ONNX Runtime": wrap_onnxruntime(graph),
    }
    functions = dict(peers)
    for path in peer or ():
        runtime, wrap = ("ncnn", wrap_ncnn) if path.suffix == ".param" else ("spandrel", wrap_spandrel)
        functions[f"{path.stem}, {runtime}"] = wrap(path)
    upscalers = create_upscalers(graph)
    functions |= {name: upscaler.run for name, upscaler in upscalers.items()}

    calls: dict[str, Callable[[], object]] = {name: partial(function, image) for name, function in functions.items()}
    for name, pixel_format in _FRAME_FORMATS.items():
        frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(format=pixel_format)
        calls[name] = partial(Upscaler("fast_x4", device="cpu").run, frame)
    comparisons = [tuple(_FRAME_FORMATS)]
    for path in onnx or ():
        comparisons.append((f"{path.stem}, sr-sdk", f"{path.stem}, ONNX Runtime"))
        pair = Upscaler(path, device="cpu").run, wrap_onnxruntime(path.read_bytes())
        calls |= {name: partial(function, image) for name, function in zip(comparisons[-1], pair, strict=True)}
    if "`restore_x4`" in upscalers:
        comparisons += [("`restore_x4`", name) for name in functions if name not in peers and name not in upscalers]

    latencies, psnrs = measure_median_latency(calls, rounds), compute_mean_psnr(functions, images)
    peer_latency = min(latencies[name] for name in peers)
    points = [Point(name, peer_latency / latencies[name], psnrs[name], name in upscalers) for name in functions]
    precisions = {name: upscaler.info.precision for name, upscaler in upscalers.items()}
    sections = {
        "cpu-peers": format_markdown(
            ["480×270 to 1080p", "precision", "ms", "fastest peer = 1", f"{images.name}, dB"],
            (
                [name, precisions.get(name, ""), f"{latencies[name]:.0f}", f"{speed:.2f}", f"{psnr:.2f}"]
                for name, speed, psnr, _ in points
            ),
        )
        + f"\n{describe_machine()}",
        "cpu-ratios": format_markdown(
            ["from 480×270", "ms", "compared with", "ms", "speed ratio"],
            (
                [
                    name,
                    f"{latencies[name]:.0f}",
                    other,
                    f"{latencies[other]:.0f}",
                    f"{latencies[other] / latencies[name]:.2f}",
                ]
                for name, other in comparisons
            ),
        ),
    }
    for name, text in sections.items():
        print(text)
        for path in update or ():
            replace_section(path, name, text)
    if chart:
        draw_chart(points, images.name, chart)


if __name__ == "__main__":
    run_command(main)
