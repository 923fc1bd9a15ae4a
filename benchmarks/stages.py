"""The scores after each of DTSN's stages: `python -m benchmarks.stages RUN SET`."""

from pathlib import Path
from typing import Annotated

from torch import Tensor
from typer import Argument

from benchmarks.losses import SCALE, Network, wrap_torch_network
from benchmarks.timing import print_markdown
from sdk.commands.console import run_command
from sdk.evaluation.dataset import Dataset
from sdk.evaluation.images import create_lpips_metrics, evaluate_dataset
from sdk.evaluation.report import format_table_rows
from trainers.storage.weights import get_weights_path, load_weights


def main(
    run_directory: Annotated[Path, Argument(metavar="RUN", help="A run of `sr-train --stage all`, at ×4.")],
    test_directory: Annotated[Path, Argument(metavar="SET", help="The test images.")],
) -> None:
    """Score the image after each training phase, in FP32."""
    deterministic, stochastic, fusion, rectified = (
        load_weights(get_weights_path(run_directory, phase)).network
        for phase in ("deterministic", "stochastic", "fusion", "rectify")
    )

    def run_branches(image: Tensor) -> tuple[Tensor, Tensor]:
        base = deterministic(image)
        return base, stochastic(image, base)

    networks: dict[str, Network] = {
        "deterministic": deterministic,
        "GAN": lambda image: Tensor.add(*run_branches(image)),
        "fused": lambda image: fusion(image, *run_branches(image)),
        "rectified": lambda image: rectified(image, *run_branches(image)),
    }
    methods = {label: wrap_torch_network(network) for label, network in networks.items()}
    headings, *rows = format_table_rows(
        evaluate_dataset(Dataset(test_directory, SCALE), methods, create_lpips_metrics())
    )
    print_markdown([test_directory.name, *headings[1:]], rows)


if __name__ == "__main__":
    run_command(main)
