"""All that an exact resume needs: networks, optimizers and the step. Random numbers are derived from the step."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sdk.errors import OptionError
from sdk.utils.schema import StrictModel
from trainers.optim.optimizer import ScheduledOptimizer
from trainers.storage.serialization import load_tensors, save_tensors


class CheckpointHeader(StrictModel):
    step: int
    settings: dict[str, Any]
    """All that determines the result."""
    progress: float | None = None
    """The completed fraction of a schedule that is measured in minutes."""
    preset: str | None = None
    """The built-in preset that `settings` derive from. Format 1 does not record it."""


def get_checkpoint_path(run_directory: Path, phase: str) -> Path:
    """Return the path of the checkpoint of `phase`."""
    return run_directory / "checkpoints" / f"{phase}.safetensors"


def select_tensors(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    settings: dict[str, Any]
    preset: str
    networks: nn.ModuleDict
    optimizers: Mapping[str, ScheduledOptimizer]

    def save(self, step: int, progress: float | None) -> None:
        """Write the state after `step` steps."""
        groups = {"networks": self.networks.state_dict()}
        groups |= {f"optimizer.{name}": optimizer.get_state() for name, optimizer in self.optimizers.items()}
        tensors = {f"{group}/{key}": tensor for group, state in groups.items() for key, tensor in state.items()}
        header = CheckpointHeader(step=step, settings=self.settings, progress=progress, preset=self.preset)
        save_tensors(self.path, tensors, header)

    def restore(self) -> CheckpointHeader:
        """Load the state. Raises `OptionError` if the checkpoint has other settings."""
        tensors, header = load_tensors(self.path, CheckpointHeader)
        if changed := _list_differences(header.settings, self.settings):
            raise OptionError(
                f"{self.path} was trained with a different {', '.join(changed)}. Repeat the first command to resume, "
                "choose another directory with -o, or discard that training with --restart."
            )
        self.networks.load_state_dict(select_tensors(tensors, "networks/"))
        for name, optimizer in self.optimizers.items():
            optimizer.load_state(select_tensors(tensors, f"optimizer.{name}/"))
        return header


def _list_differences(stored: Any, current: Any, name: str = "") -> list[str]:
    """Only stored keys count, so a checkpoint stays valid when an option is added."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return [path for key in stored for path in _list_differences(stored[key], current.get(key), f"{name}.{key}")]
    return [] if stored == current else [name.lstrip(".")]
