"""Chooses among the plans of one step, whose profiles stay near the sizes in use."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from engines.errors import BackendError, OutOfMemoryError
from engines.graph.program import ProgramStep, ShapeProfile
from engines.graph.tensor_spec import DimValues

log = logging.getLogger(__name__)

_COMMON_MAX_SIZE = 1280
"""The first plan covers 720p and square default tiles. Building for larger sizes takes more GPU memory."""


class ProfileSelector:
    """A `PlanSelector` over a dynamic plan for common sizes, one for the whole profile, and a static plan.

    `load_plan` finds or builds the plan of a step. It is called for the first at once, and for the others on demand.
    """

    def __init__(self, step: ProgramStep, load_plan: Callable[[ProgramStep], bytes]) -> None:
        self._step, self._load_plan = step, load_plan
        self._lock = threading.Lock()
        profile = step.sizes
        self._common_max = {
            name: min(size, max(profile.opt[name], _COMMON_MAX_SIZE - _COMMON_MAX_SIZE % profile.min[name]))
            if name in ("height", "width")
            else size
            for name, size in profile.max.items()
        }
        self._common_plan = load_plan(replace(step, sizes=replace(profile, max=self._common_max)))
        self._full_plan: bytes | None = None
        self._static_sizes: DimValues | None = None
        self._static_plan: bytes | None = None

    def __call__(self, sizes: DimValues, is_recurring: bool) -> bytes:
        sizes = {name: sizes[name] for name in self._common_max}
        with self._lock:
            if is_recurring and sizes != self._static_sizes and self._step.sizes.min != self._step.sizes.max:
                self._static_sizes, self._static_plan = sizes, self._load_static_plan(sizes)
            if self._static_plan and sizes == self._static_sizes:
                return self._static_plan
            if all(size <= self._common_max[name] for name, size in sizes.items()):
                return self._common_plan
            self._full_plan = self._full_plan or self._load_plan(self._step)
            return self._full_plan

    def _load_static_plan(self, sizes: DimValues) -> bytes | None:
        try:
            return self._load_plan(replace(self._step, sizes=ShapeProfile(sizes, sizes, sizes)))
        except (BackendError, OutOfMemoryError) as error:
            log.warning("No static engine was built for %s, so the dynamic one stays in use. %s", sizes, error)
            return None
