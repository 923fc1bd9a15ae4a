"""Training throughput: `python -m benchmarks.training`. It runs on a GPU if there is one."""

import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

from sdk.commands.console import run_command
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from sdk.imaging.resize import resize_bicubic
from trainers.data.dataset import load_dataset
from trainers.preset_loader import load_options
from trainers.step import StepRunner, create_optimizers
from trainers.tasks.base import TrainingRun
from trainers.tasks.deterministic import DeterministicTask
from trainers.utils.distributed import init_distributed


def run_benchmark(steps: int = 400, warmup_steps: int = 140) -> None:
    """Time the deterministic phase of each GPU recipe, from sampling to SOAP's basis refresh."""
    print("| preset | step | ms | million input pixels a second |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, init_distributed() as context:
        directory, synchronize = Path(name), torch.get_device_module(context.device).synchronize
        for path in SAMPLE_IMAGE_DIRECTORY.glob("*.png"):
            Image.fromarray(resize_bicubic(read_rgb(path), 4)).save(directory / path.name)
        for preset, cuda_graph in (("dtsn", True), ("restore", True), ("shipped_fast", True), ("dtsn", False)):
            options = load_options(preset, {"cuda_graph": cuda_graph})
            task = DeterministicTask(TrainingRun(directory, options, context))
            dataset = load_dataset(directory, options.data, options.scale, directory / ".cache")
            runner, start = StepRunner(task, dataset, create_optimizers(task)), 0.0
            for step in range(1, warmup_steps + steps + 1):
                runner.run_step(step, 0)
                if step == warmup_steps:
                    synchronize()
                    start = time.perf_counter()
            synchronize()
            seconds, phase = (time.perf_counter() - start) / steps, task.phase_options
            mode = "CUDA graph" if runner.use_cuda_graph else "eager"
            print(
                f"| `{preset}` | {mode} | {1000 * seconds:.2f} | {phase.batch * phase.patch**2 / seconds / 1e6:.1f} |"
            )


if __name__ == "__main__":
    run_command(run_benchmark)
