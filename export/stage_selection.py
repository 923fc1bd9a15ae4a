"""Decides which stages an export writes, from `--stage` and `--use`. Reads no file."""

import logging
from collections.abc import Callable, Mapping

from export.sources import ModelSource
from export.stage import ExportStage
from sdk.errors import ModelError, OptionError
from sdk.models.architectures import STANDALONE_STAGES, StageName, get_full_architecture

log = logging.getLogger(__name__)

StageLoader = Callable[[], ExportStage]
StageLoaders = dict[StageName, StageLoader]


def select_stages(
    source: ModelSource,
    overrides: Mapping[StageName, ModelSource],
    existing_stages: StageLoaders,
    requested_stage: StageName | None,
) -> tuple[StageLoaders, set[StageName]]:
    """Return the stages of a runnable model, and the names of those that this export updates.

    `overrides` replace stages of `source`. With `requested_stage`, all others are kept from `existing_stages`.
    """
    available = dict(source.stages)
    for stage, override in overrides.items():
        if not set(get_full_architecture(stage).stages) & set(source.stages):
            raise OptionError(
                f"{source.name} has no {stage} stage to replace. Its stages are: {', '.join(source.stages)}."
            )
        substitutes = [stage, *STANDALONE_STAGES] if stage in STANDALONE_STAGES else [stage]
        substitute = next((name for name in substitutes if name in override.stages), stage)
        available[stage] = _get_stage(override.stages, substitute, override.name)
    updated_names = [requested_stage, *overrides] if requested_stage else list(available)
    updated = {stage: _get_stage(available, stage, source.name) for stage in updated_names}
    stages = available | existing_stages | updated
    member = requested_stage or next(iter(overrides or stages))
    return _select_runnable_stages(stages, member, requested_stage), set(updated)


def _get_stage(stages: StageLoaders, stage: StageName, source_name: str) -> StageLoader:
    if stage not in stages:
        raise ModelError(f"{source_name} has no {stage} stage, only: {', '.join(stages)}. Train it, or choose another.")
    return stages[stage]


def _select_runnable_stages(stages: StageLoaders, member: StageName, requested_stage: StageName | None) -> StageLoaders:
    """Return the full architecture that contains `member` if all its stages are available, else its first stage."""
    names = get_full_architecture(member).stages
    missing = [stage for stage in names if stage not in stages]
    if names[0] in missing or (missing and requested_stage not in (None, names[0])):
        raise ModelError(
            f"The model would not run, as it has no {' or '.join(missing)} stage. Train that, name it with --use, "
            "or export into the directory of a complete model, with its --name."
        )
    if missing and len(stages) > 1:
        log.info("There is no %s stage, so the model is the %s stage alone.", missing[0], names[0])
    return {stage: stages[stage] for stage in (names[:1] if missing else names)}
