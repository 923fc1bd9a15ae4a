"""One optimization step. On a GPU it is captured once as a CUDA graph, from sampling to the update, and replayed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from trainers.data.batches import BatchBuilder
from trainers.data.dataset import DatasetSplits
from trainers.data.patches import Patches, PatchSampler
from trainers.optim.optimizer import ScheduledOptimizer
from trainers.options import resolve_sample_count
from trainers.tasks.base import TrainingTask
from trainers.utils.quantization_noise import inject_quantization_noise

_EAGER_STEP_COUNT = 3
"""Steps before a capture. They create the optimizer's state, the cached constants, and cuDNN's plans."""


def create_optimizers(task: TrainingTask) -> dict[str, ScheduledOptimizer]:
    """Move `task` to its device in training mode, and create an optimizer for each trainable network."""
    task.to(task.run.context.device)
    if task.supports_cuda_graph:  # Other packages' networks may call `view` on their activations or weights.
        task.to(memory_format=torch.channels_last)
    task.trainable.train()
    options = task.phase_options
    return {
        name: ScheduledOptimizer(network, getattr(options, f"{name}_optimizer", None) or options.optimizer)
        for name, network in task.trainable.items()
    }


class StepRunner:
    def __init__(
        self, task: TrainingTask, dataset: DatasetSplits, optimizers: Mapping[str, ScheduledOptimizer]
    ) -> None:
        run, options = task.run, task.phase_options
        self.task, self.optimizers, self.device = task, optimizers, run.context.device
        data, indexes = run.options.data, dataset.select_indexes(resolve_sample_count(options.images))
        degradation, masks = run.options.resolve_degradation(options), task.load_masks(dataset, indexes)
        self.sampler = PatchSampler(dataset, data, degradation, options.patch, self.device, indexes, masks)
        self.builder = BatchBuilder(
            dataset.scale, options.patch, data.swap_channels, options.target_sharpening, self.device
        )
        is_capturable = self.device.type == "cuda" and run.context.world_size == 1 and task.supports_cuda_graph
        self.use_cuda_graph = run.options.cuda_graph and is_capturable
        self._graphs: dict[bool, tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]] = {}
        self._eager_counts = Counter[bool]()
        self._uploaded: Patches = {}

    def run_step(self, step: int, progress: float) -> dict[str, Tensor]:
        """Take `step`, counted from 1, after `progress` of the schedule. The losses are valid until the next step."""
        task, run = self.task, self.task.run
        rng = np.random.default_rng([run.options.seed, run.context.rank, *task.phase.encode(), step])
        seed, is_quantized = int(rng.integers(2**63)), bool(rng.random() < task.phase_options.rounding_share)
        for optimizer in self.optimizers.values():
            optimizer.prepare_step(step - 1, progress)
        torch.default_generator.manual_seed(seed)
        if self.sampler.device != self.device:
            self._upload_patches()
        if (
            self.use_cuda_graph
            and is_quantized not in self._graphs
            and self._eager_counts[is_quantized] >= _EAGER_STEP_COUNT
        ):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream(), capture_error_mode="thread_local"):
                self._graphs[is_quantized] = graph, self._compute_step(is_quantized)
        if self.device.type == "cuda":  # A replay reads the generator's current seed.
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        if is_quantized not in self._graphs:
            self._eager_counts[is_quantized] += 1
            return self._compute_step(is_quantized)
        graph, losses = self._graphs[is_quantized]
        graph.replay()
        return losses

    def _upload_patches(self) -> None:
        """Sample on the host, into the same device tensors each time."""
        for name, tensor in self.sampler.sample_patches(self.task.phase_options.batch).items():
            self._uploaded.setdefault(name, torch.empty_like(tensor, device=self.device)).copy_(tensor)

    def _compute_step(self, is_quantized: bool) -> dict[str, Tensor]:
        task, losses = self.task, dict[str, Tensor]()
        noise = inject_quantization_noise(task.trainable["main"]) if is_quantized else nullcontext()
        with noise, _enable_cudnn_autotuning():
            batch = self.builder.build_batch(self._uploaded or self.sampler.sample_patches(task.phase_options.batch))
            for name, terms in task.compute_losses(batch):
                optimizer = self.optimizers[name]
                # The discriminator's loss reuses the forward pass of the generator's.
                is_reused = name == "main" and len(self.optimizers) > 1
                torch.stack(list(terms.values())).sum().backward(inputs=optimizer.parameters, retain_graph=is_reused)
                task.run.context.average_gradients(optimizer.parameters)
                optimizer.step()
                losses |= {term: value.detach() for term, value in terms.items()}
        return losses


@contextmanager
def _enable_cudnn_autotuning() -> Iterator[None]:
    """For steps only: it would slow validation and masks, whose image sizes vary."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous
