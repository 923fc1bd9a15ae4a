"""One call of `sr-train`: its options, its data, and each phase of its stage."""

import errno
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from sdk.errors import NotFoundError, OptionError
from sdk.models.catalog import list_pretrained_models
from trainers.data.dataset import load_dataset
from trainers.data.preview import write_preview
from trainers.loop import train_task
from trainers.options import TrainingOptions
from trainers.preset_loader import DEFAULT_PRESET, Preset, load_preset
from trainers.schedule import split_deadline
from trainers.storage.checkpoint import CheckpointHeader, get_checkpoint_path
from trainers.storage.serialization import load_tensors
from trainers.storage.weights import WEIGHTS_DIRECTORY, get_weights_path
from trainers.tasks import STAGES
from trainers.tasks.base import TrainingRun, TrainingTask
from trainers.tasks.deterministic import load_third_party_network
from trainers.utils.distributed import init_distributed

log = logging.getLogger(__name__)


def train_stage(
    stage: str,
    data_directory: Path,
    run_directory: Path,
    *,
    low_resolution_directory: Path | None = None,
    preset: str | Path | None = None,
    scale: int | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    init: str | None = None,
    restart: bool = False,
    preview: bool = False,
    cache_directory: Path | None = None,
) -> None:
    """Train, or resume, each phase of `stage`. The arguments are the flags of `sr-train`."""
    if minutes is not None and (steps is not None or not 0 < minutes < math.inf):
        raise OptionError(f"minutes={minutes} and steps={steps}. Expected a positive --minutes, without --steps.")
    deadline = None if minutes is None else time.monotonic() + 60 * minutes
    init_path = _resolve_init(init)
    overrides: dict[str, Any] = _read_third_party_options(init_path, scale) if init_path else {}
    recipe = load_preset(preset or ("finetune" if overrides else DEFAULT_PRESET))
    overrides |= {} if scale is None else {"scale": scale}
    task_types = _select_tasks(stage, recipe, recipe.resolve_options(overrides))
    for task_type in task_types if steps is not None else ():
        overrides[task_type.phase] = overrides.get(task_type.phase, {}) | {"steps": steps}
    phase_options = [
        recipe.resolve_options(overrides, None if restart else _read_stored_options(run_directory, t.phase, recipe))
        for t in task_types
    ]
    time_weights = [getattr(o, t.phase).time_weight for t, o in zip(task_types, phase_options, strict=True)]

    with init_distributed() as context, _lock_run(run_directory) if context.is_main_process else nullcontext():
        if not context.is_main_process:
            logging.getLogger("trainers").setLevel(logging.ERROR)
        dataset, data_options = None, None
        for index, (task_type, options) in enumerate(zip(task_types, phase_options, strict=True)):
            torch.manual_seed(options.seed)
            # Built before the images are read, so that a missing earlier stage is reported at once.
            task = None if preview else task_type(TrainingRun(run_directory, options, context, init_path))
            if task is not None and init_path:
                task.warm_start(init_path)
            if dataset is None or options.data != data_options:
                cache, data_options = cache_directory or run_directory / "cache", options.data
                dataset = load_dataset(
                    data_directory, options.data, options.scale, cache, options.workers, low_resolution_directory
                )
            if task is None:
                write_preview(dataset, options, getattr(options, task_type.phase), run_directory / "preview.png")
                log.info("Preview: %s", run_directory / "preview.png")
                return
            phase_deadline = None if deadline is None else split_deadline(deadline, time_weights[index:])
            train_task(task, dataset, recipe.base, restart=restart, deadline=phase_deadline)
            log.info("Weights: %s", get_weights_path(run_directory, task.phase))


def _resolve_init(init: str | None) -> Path | None:
    if init is None:
        return None
    path = WEIGHTS_DIRECTORY / init if init in list_pretrained_models() else Path(init).expanduser()
    if not path.exists():
        raise NotFoundError(
            f"--init {init!r} does not exist. Expected a run directory, a weights file, or one of: "
            f"{', '.join(list_pretrained_models())}."
        )
    return path


def _read_third_party_options(init: Path, scale: int | None) -> dict[str, Any]:
    """Return the options that a third-party network in `init` fixes."""
    if (loaded := load_third_party_network(init)) is None:
        return {}
    descriptor = loaded[0].descriptor
    if scale not in (None, descriptor.scale):
        raise OptionError(f"--scale is {scale}, but {init} has scale {descriptor.scale}. Omit --scale.")
    network = {"kind": "spandrel", "architecture": descriptor.architecture.id}
    return {"scale": descriptor.scale, "deterministic": {"network": network}}


def _select_tasks(stage: str, preset: Preset, options: TrainingOptions) -> list[type[TrainingTask]]:
    if stage not in STAGES:
        raise OptionError(f"There is no stage {stage!r}. Expected one of: {', '.join(STAGES)}.")

    if stage == "all" and options.reference_based:
        return [*STAGES["ihn"], *STAGES["ehn"]]

    def is_enabled(task_type: type[TrainingTask]) -> bool:
        is_in_model = task_type.phase == "deterministic" or options.cascade != (task_type.phase == "refine")
        return is_in_model and getattr(options, task_type.phase) is not None

    if not (task_types := list(filter(is_enabled, STAGES[stage]))):
        available = [name for name, types in STAGES.items() if any(map(is_enabled, types))]
        raise OptionError(f"The preset {preset.source} has no {stage} stage. Expected one of: {', '.join(available)}.")
    return task_types


def _read_stored_options(run_directory: Path, phase: str, preset: Preset) -> dict[str, Any] | None:
    """Return the tables that a checkpoint of this built-in preset has, so that it resumes after the preset changes."""
    path = get_checkpoint_path(run_directory, phase)
    if not path.exists():
        return None
    header = load_tensors(path, CheckpointHeader)[1]
    if header.preset not in (None, preset.base):
        return None
    intervals = getattr(preset.resolve_options(), phase).model_dump(
        include={"validate_every", "save_every", "time_weight"}
    )
    return {"data": header.settings["data"], phase: header.settings[phase] | intervals}


@contextmanager
def _lock_run(run_directory: Path) -> Iterator[None]:
    """Hold the directory exclusively, and name it in the error of a full disk."""
    try:
        lock = FileLock(run_directory / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise OptionError(
            f"Another sr-train is writing to {run_directory}. Wait for it, or choose another -o."
        ) from error
    try:
        with lock:
            yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            f"{error.strerror} while writing to {run_directory} or its cache. The last checkpoint is kept: free some "
            "space and repeat the command."
        ) from error
