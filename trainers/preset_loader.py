"""Layering of options: a built-in preset, a checkpoint's own settings, the user's TOML file, then flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sdk.errors import OptionError, format_validation_error
from sdk.utils.toml import merge_tables, read_toml
from trainers.options import TrainingOptions

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
DEFAULT_PRESET = "compact"


@dataclass(frozen=True)
class Preset:
    source: str
    base: str
    """The built-in preset."""
    changes: dict[str, Any]
    """The tables of the user's file, if there is one."""

    def resolve_options(
        self, overrides: dict[str, Any] | None = None, stored: dict[str, Any] | None = None
    ) -> TrainingOptions:
        """Return the options. `stored` replaces whole tables of the built-in preset; `overrides` apply last."""
        try:
            table = _validate_builtin(self.base).model_dump() | (stored or {})
            return TrainingOptions.model_validate(merge_tables(merge_tables(table, self.changes), overrides or {}))
        except ValidationError as error:
            raise OptionError(
                f"Invalid options for {self.source}: {format_validation_error(error)}. See docs/training.md."
            ) from error


def load_preset(preset: str | Path) -> Preset:
    """Read a preset by name, or a TOML file of changes to the preset that its `extends` names."""
    if preset in PRESETS:
        return Preset(str(preset), str(preset), {})
    if not Path(preset).is_file():
        raise OptionError(f"There is no preset {str(preset)!r}. Expected a TOML file or one of: {', '.join(PRESETS)}.")
    changes = read_toml(Path(preset))
    base = changes.pop("extends", DEFAULT_PRESET)
    if not isinstance(base, str) or base not in PRESETS:
        raise OptionError(f"{preset} has extends={base!r}. Expected one of: {', '.join(PRESETS)}.")
    return Preset(str(preset), base, changes)


def load_options(preset: str | Path, overrides: dict[str, Any] | None = None) -> TrainingOptions:
    """Return the options of a preset or TOML file, with `overrides`."""
    return load_preset(preset).resolve_options(overrides)


def _validate_builtin(name: str) -> TrainingOptions:
    table = read_toml(PRESETS[name])
    if base := table.pop("extends", None):
        table = merge_tables(_validate_builtin(base).model_dump(), table)
    return TrainingOptions.model_validate(table)
