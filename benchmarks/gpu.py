"""Speed on an NVIDIA GPU, 480×270 to 1080p, host uint8 to host uint8: `python -m benchmarks.gpu`."""

import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import torch
from spandrel.architectures.Compact import Compact
from torch import Tensor
from typer import Argument

from benchmarks.timing import FRAME, print_markdown
from engines.graph.fp16 import convert_to_fp16
from engines.registry import find_specs
from engines.utils.files import hash_bytes
from export.importers.pytorch import convert_network
from export.importers.spandrel import load_descriptor
from export.writer import write_model
from sdk import BackendError, Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.benchmark import create_sample_frame
from sdk.loader import resolve_model
from sdk.models.model import Model
from trainers.storage.weights import WEIGHTS_DIRECTORY, find_latest_weights, load_weights

FrameLoop = Callable[[Iterable[np.ndarray]], Iterable[np.ndarray]]
FrameLoops = dict[tuple[str, str], FrameLoop]
"""By model and method."""

PLAIN_LOOP, COMPILED_LOOP = "plain FP16 loop", "torch.compile loop"
TARGETS = (
    ("dtsn_x4", "stream", None, 600, 1000),
    ("dtsn_x4", "run", PLAIN_LOOP, 2, 3),
    ("fast_x4", "stream", None, 2500, 4000),
    ("Compact", "stream", COMPILED_LOOP, 1.5, 2),
)
"""On an H100: model, method, the baseline that counts as 1 (or None for frames a second), minimum and goal."""
_ROUND_COUNT, _ROUND_SECONDS = 3, 0.15


def create_torch_loop(network: Callable[[Tensor], Tensor], *, is_compiled: bool = False) -> FrameLoop:
    """Return the loop that a user would write around an FP16 network."""

    def upscale(pixels: Tensor) -> Tensor:
        result = network(pixels.permute(2, 0, 1)[None].half() / 255)
        return (result[0].clamp(0, 1) * 255).round().byte().permute(1, 2, 0).contiguous()

    function = torch.compile(upscale) if is_compiled else upscale
    return partial(map, torch.no_grad()(lambda frame: function(torch.from_numpy(frame).cuda()).cpu().numpy()))


def load_cascade(name: str) -> Callable[[Tensor], Tensor]:
    """Return the PyTorch networks of a pretrained model as one FP16 function."""
    stages = resolve_model(name).model.manifest.stages
    networks = {
        stage: load_weights(find_latest_weights(WEIGHTS_DIRECTORY / name, stage)).network.cuda().half()
        for stage in stages
    }

    def run_cascade(image: Tensor) -> Tensor:
        tensors = {"image": image}
        for stage, network in networks.items():
            tensors[stage] = image = network(*(tensors[name] for name in stages[stage].inputs)).half()
        return image

    return run_cascade


def write_compact_model(network: torch.nn.Module, directory: Path) -> Path:
    """Export Compact for timing only: its error metrics are those of `fast_x4`, as measuring them needs OpenVINO."""
    fp32 = convert_network(network, "deterministic", 4).graphs["fp32"]
    graphs = {"fp32": fp32, "fp16": convert_to_fp16(onnx.load_from_string(fp32)).SerializeToString()}
    manifest = resolve_model("fast_x4").model.manifest
    stage = manifest.stages["deterministic"]
    checksums = {precision: hash_bytes(graph) for precision, graph in graphs.items()}
    verified = {precision: stage.verified[precision] for precision in graphs}
    stage = stage.model_copy(update={"widest": 64, "halo": 18, "graphs": checksums, "verified": verified})
    manifest = manifest.model_copy(update={"stages": {"deterministic": stage}})
    write_model(Model(directory / "compact.json", manifest, {"deterministic": graphs}))
    return directory / "compact.onnx"


def create_loops(compact_weights: Path | None, directory: Path) -> FrameLoops:
    """Return the baselines, and `run` and `stream` on each backend that works here, compiled and warmed up."""
    compact = load_descriptor(compact_weights).model if compact_weights else Compact(num_conv=16).eval()
    models = {"dtsn_x4": "dtsn_x4", "fast_x4": "fast_x4", "Compact": write_compact_model(compact, directory)}
    compact = compact.cuda().half().to(memory_format=torch.channels_last)
    loops: FrameLoops = {
        ("dtsn_x4", PLAIN_LOOP): create_torch_loop(load_cascade("dtsn_x4")),
        ("Compact", COMPILED_LOOP): create_torch_loop(compact, is_compiled=True),
    }
    for spec in find_specs("auto", "cuda"):
        try:
            for name, model in models.items():
                upscaler = Upscaler(model, backend=spec.name, device="cuda")
                upscaler.warmup(*FRAME)
                loops[name, f"{spec.name}, run"] = partial(map, upscaler.run)
                loops[name, f"{spec.name}, stream"] = upscaler.stream
        except BackendError as error:
            print(f"{spec.name} is skipped: {error}")
    for loop in loops.values():
        deque(loop([create_sample_frame(*FRAME)] * 4), maxlen=0)
    return loops


def measure_frame_rates(loops: FrameLoops) -> dict[tuple[str, str], float]:
    """Return each loop's median frames a second. The loops alternate, so that other load affects them alike."""
    frames = [np.roll(create_sample_frame(*FRAME), shift, axis=1) for shift in range(8)]

    def measure_frame_rate(loop: FrameLoop, frame_count: int) -> float:
        sequence, start = [frames[index % len(frames)] for index in range(frame_count)], time.perf_counter()
        deque(loop(sequence), maxlen=0)
        return frame_count / (time.perf_counter() - start)

    counts = {key: max(16, int(_ROUND_SECONDS * measure_frame_rate(loop, 16))) for key, loop in loops.items()}
    rounds = [{key: measure_frame_rate(loop, counts[key]) for key, loop in loops.items()} for _ in range(_ROUND_COUNT)]
    return {key: statistics.median(rates[key] for rates in rounds) for key in sorted(loops)}


def print_report(rates: Mapping[tuple[str, str], float]) -> None:
    """Print every frame rate, and the targets on the backend that `auto` selects."""
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_markdown(
        ["model", "method", "ms", "frames/s"],
        ([*key, f"{1000 / rate:.2f}", f"{rate:.0f}"] for key, rate in rates.items()),
    )
    backend = next(spec.name for spec in find_specs("auto", "cuda") if ("Compact", f"{spec.name}, run") in rates)
    rows = []
    for model, method, baseline, minimum, goal in TARGETS:
        rate = rates[model, f"{backend}, {method}"]
        value = f"{rate / rates[model, baseline]:.1f}" if baseline else f"{rate:.0f}"
        rows.append([f"{model}, {method}, {f'{baseline} = 1' if baseline else 'frames/s'}", value, minimum, goal])
    print_markdown([f"target, on {backend}", "measured", "minimum on an H100", "goal"], rows)


def main(
    compact_weights: Annotated[
        Path | None, Argument(help="realesr-animevideov3.pth.  [default: random weights]")
    ] = None,
) -> None:
    """Time each GPU backend and its PyTorch baselines."""
    if not torch.cuda.is_available():
        raise BackendError("This benchmark needs an NVIDIA GPU that torch can use.")
    with tempfile.TemporaryDirectory() as directory:
        print_report(measure_frame_rates(create_loops(compact_weights, Path(directory))))


if __name__ == "__main__":
    run_command(main)
