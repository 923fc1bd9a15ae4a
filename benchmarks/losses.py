"""The DTSN paper's loss ablation, on the compact network: `python -m benchmarks.losses DATA SET... -o RUNS`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor
from typer import Argument, Option

from benchmarks.timing import print_markdown
from sdk.commands.console import run_command
from sdk.evaluation.dataset import Dataset
from sdk.evaluation.images import UpscaleFunction, evaluate_dataset
from trainers.data.batches import to_image, to_tensor
from trainers.job import train_stage
from trainers.storage.weights import get_weights_path, load_weights

Network = Callable[[Tensor], Tensor]

SCALE = 4
_PRESETS = {
    "color": "deterministic = { gradient_weight = 0, orientation_weight = 0 }",
    "color and gradient": "deterministic = { orientation_weight = 0 }",
    "color and orientation": "deterministic = { gradient_weight = 0 }",
    "all three": "",
    "color, another seed": "seed = 1\ndeterministic = { gradient_weight = 0, orientation_weight = 0 }",
}


def train_network(data_directory: Path, run_directory: Path, preset_text: str, step_count: int) -> Network:
    """Train or resume the deterministic stage with the TOML `preset_text`, and return it."""
    run_directory.mkdir(parents=True, exist_ok=True)
    (preset_path := run_directory / "preset.toml").write_text(preset_text)
    train_stage("deterministic", data_directory, run_directory, preset=preset_path, steps=step_count)
    return load_weights(get_weights_path(run_directory, "deterministic")).network


def wrap_torch_network(network: Network) -> UpscaleFunction:
    """Return `network` as a function of uint8 RGB images, on the CPU."""
    return lambda image: to_image(network(to_tensor([image], torch.device("cpu")))[0])


def main(
    data_directory: Annotated[Path, Argument(metavar="DATA", help="The training images.")],
    test_directories: Annotated[list[Path], Argument(metavar="SET...", help="The test sets.")],
    output_directory: Annotated[Path, Option("--output", "-o", help="For the runs. Repeat the command to resume.")],
    step_count: Annotated[int, Option("--steps", min=1)] = 1000,
) -> None:
    """Train with the color loss alone and with each added loss, from scratch. Print PSNR and SSIM on each set."""
    datasets = [Dataset(directory, SCALE) for directory in test_directories]
    methods = {
        label: wrap_torch_network(train_network(data_directory, output_directory / label, preset_text, step_count))
        for label, preset_text in _PRESETS.items()
    }
    columns = [evaluate_dataset(dataset, methods) for dataset in datasets]
    rows = ([label, *("{psnr:.2f} / {ssim:.4f}".format(**column[label]) for column in columns)] for label in methods)
    print_markdown(["losses", *(directory.name for directory in test_directories)], rows)


if __name__ == "__main__":
    run_command(main)
