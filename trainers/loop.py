"""The training loop."""

import logging
import math
from contextlib import closing, nullcontext
from typing import Any

from sdk.errors import OptionError
from sdk.utils.progress import create_progress_bar
from trainers.data.dataset import DatasetSplits
from trainers.logger import TrainingLogger
from trainers.schedule import StepSchedule, TimeSchedule
from trainers.step import StepRunner, create_optimizers
from trainers.storage.checkpoint import Checkpoint, get_checkpoint_path
from trainers.storage.weights import WeightsHeader, get_weights_path, save_weights
from trainers.tasks.base import TrainingTask

log = logging.getLogger(__name__)

_SYNCHRONIZE_EVERY = 20
"""Bounds the steps that are queued on a GPU, so that a time schedule sees their real duration."""
_LOG_EVERY = 100


def train_task(
    task: TrainingTask, dataset: DatasetSplits, preset: str, *, restart: bool = False, deadline: float | None = None
) -> None:
    """Train `task`, from its checkpoint if it has one, to its last step or until `deadline` (`time.monotonic`)."""
    run, is_timed = task.run, deadline is not None
    path, output_path = get_checkpoint_path(run.directory, task.phase), get_weights_path(run.directory, task.phase)
    checkpoint = Checkpoint(path, _collect_settings(task, dataset), preset, task.trainable, create_optimizers(task))
    step, progress = 0, 0.0
    if path.exists() and not restart:
        header = checkpoint.restore()
        step, progress = header.step, header.progress or header.step / task.phase_options.steps
        if header.progress is not None and progress < 1 and not is_timed:
            raise OptionError(f"{path} was trained with --minutes. Pass --minutes to resume, or --restart.")
        log.info("%s: resuming after %d steps, %.0f%% of the schedule", task.phase, step, 100 * progress)
    elif output_path.exists() and not restart:
        raise OptionError(f"{output_path} exists, with no checkpoint. Choose another -o, or replace it with --restart.")
    run.context.barrier()

    if progress < 1:
        _run_steps(task, dataset, checkpoint, step, progress, deadline)
    elif run.context.is_main_process:
        _save_network(task, step)  # The process may have been killed between the checkpoint and the weights.
    run.context.barrier()


def _run_steps(
    task: TrainingTask,
    dataset: DatasetSplits,
    checkpoint: Checkpoint,
    step: int,
    progress: float,
    deadline: float | None,
) -> None:
    options, context = task.phase_options, task.run.context
    runner = StepRunner(task, dataset, checkpoint.optimizers)
    logging_context = closing(TrainingLogger(task, dataset, step)) if context.is_main_process else nullcontext()
    with logging_context as logger, create_progress_bar(visible=context.is_main_process) as display:
        schedule = StepSchedule(options.steps) if deadline is None else TimeSchedule(deadline, progress, step, context)
        total = options.steps if deadline is None else 100
        bar = display.add_task(task.phase, total=total, completed=int(progress * total))
        while progress < 1:
            step += 1
            losses = runner.run_step(step, progress)
            progress = schedule.get_progress(step)
            display.update(bar, completed=round(progress * total))
            is_saving = progress >= 1 or step % options.save_every == 0
            if is_saving or step % _SYNCHRONIZE_EVERY == 0:
                values = {name: float(loss) for name, loss in losses.items()}
                _validate_losses(values, step)
                if logger and (is_saving or step % _LOG_EVERY == 0):
                    logger.log_losses(step, values)
            if logger and is_saving:
                checkpoint.save(step, None if deadline is None else progress)
                _save_network(task, step)
            if logger and (progress >= 1 or step % options.validate_every == 0):
                logger.validate(step, progress)


def _validate_losses(losses: dict[str, float], step: int) -> None:
    if invalid := [f"{name}={value}" for name, value in losses.items() if not math.isfinite(value)]:
        raise OptionError(
            f"Training diverged by step {step} ({', '.join(invalid)}); the last checkpoint is kept. "
            "Lower optimizer.rate."
        )


def _save_network(task: TrainingTask, step: int) -> None:
    scale = task.run.options.scale
    header = WeightsHeader(phase=task.phase, scale=scale, network=task.spec, steps=step, sources=task.sources)
    save_weights(get_weights_path(task.run.directory, task.phase), task.get_export_network(), header)


def _collect_settings(task: TrainingTask, dataset: DatasetSplits) -> dict[str, Any]:
    return {
        **task.run.options.model_dump(mode="json", include={"scale", "seed", "data"}),
        task.phase: task.phase_options.model_dump(mode="json", exclude={"validate_every", "save_every", "time_weight"}),
        "set of pictures": dataset.key,
        "weights": task.sources,
    }
