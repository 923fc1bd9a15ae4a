"""The `paper` preset against this CPU's BF16 arithmetic limit: `python -m benchmarks.paper`."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import FRAME, measure_seconds, print_markdown
from engines.graph.fp16 import convert_to_fp16
from engines.utils.files import hash_bytes
from export.importers.pytorch import convert_network
from export.writer import write_model
from sdk import Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.benchmark import create_sample_frame
from sdk.loader import resolve_model
from sdk.models.architectures import STAGES, StageName
from sdk.models.model import Model
from trainers.networks.gan_residual import GanResidual
from trainers.preset_loader import load_options

Networks = Mapping[StageName, nn.Module]

_MAX_ELEMENTS_PER_PIXEL = 3 * 64 * 16


def write_untrained_model(directory: Path) -> tuple[Path, Networks]:
    """Write the paper's networks with random weights, for timing only: the manifest is copied from `dtsn_x4`."""
    options = load_options("paper")
    networks: Networks = {
        "deterministic": options.deterministic.network.build(4),
        "stochastic": GanResidual(options.twin.network.build(4), options.twin.network.build(4)),
        "fusion": options.fusion.network.build(4),
    }
    manifest, graphs, stages = resolve_model("dtsn_x4").model.manifest, {}, {}
    for name, network in networks.items():
        graph = convert_network(network.eval(), name, 4).graphs["fp32"]
        graphs[name] = {"fp32": graph, "fp16": convert_to_fp16(onnx.load_model_from_string(graph)).SerializeToString()}
        changes = {
            "widest": _MAX_ELEMENTS_PER_PIXEL,
            "graphs": {precision: hash_bytes(data) for precision, data in graphs[name].items()},
            "verified": {key: value for key, value in manifest.stages[name].verified.items() if key != "int8"},
        }
        stages[name] = manifest.stages[name].model_copy(update=changes)
    write_model(Model(directory / "paper.json", manifest.model_copy(update={"stages": stages}), graphs))
    return directory / "paper.onnx", networks


def count_operations(networks: Networks) -> int:
    """Return the floating-point operations for one frame."""
    tensors = {"image": torch.empty(1, 3, *FRAME, device="meta")}
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for stage, network in networks.items():
            weights = {name: tensor.to("meta") for name, tensor in network.state_dict().items()}
            tensors[stage] = functional_call(
                network, weights, tuple(tensors[name] for name in STAGES[stage].default_inputs)
            )
    return counter.get_total_flops()


def measure_bf16_throughput() -> float:
    """Return the operations a second in the best of many runs of a convolution that fits the cache."""
    features = torch.randn(1, 128, 96, 96).bfloat16().contiguous(memory_format=torch.channels_last)
    layer = nn.Conv2d(128, 128, 3, bias=False).bfloat16().to(memory_format=torch.channels_last)
    with torch.no_grad():
        return 2 * layer.weight.numel() * 94**2 / min(measure_seconds(partial(layer, features)) for _ in range(300))


def main() -> None:
    """Print the throughput of the paper's networks in BF16, and of one convolution."""
    with tempfile.TemporaryDirectory() as directory:
        path, networks = write_untrained_model(Path(directory))
        upscaler = Upscaler(path, device="cpu", precision="bf16")
    image, operation_count, limit = create_sample_frame(*FRAME), count_operations(networks), measure_bf16_throughput()
    seconds = min(measure_seconds(partial(upscaler.run, image)) for _ in range(2))
    throughput = operation_count / seconds
    row = f"{operation_count / 1e12:.1f}", f"{seconds:.1f}", f"{throughput / 1e9:.0f}", f"{limit / 1e9:.0f}"
    headings = "TFLOP a frame", "s", "GFLOP/s", "limit, GFLOP/s", "fraction"
    print_markdown(headings, [[*row, f"{throughput / limit:.0%}"]])


if __name__ == "__main__":
    run_command(main)
