"""Progress through a phase, measured in steps or in wall-clock time."""

import time

from trainers.utils.distributed import DistributedContext

_MIN_TIMED_STEPS = 10
"""A phase takes at least this many steps, even if preparing its data has used up its time."""


class StepSchedule:
    def __init__(self, step_count: int) -> None:
        self.step_count = step_count

    def get_progress(self, completed_steps: int) -> float:
        """Return the completed fraction, from 0 to 1."""
        return completed_steps / self.step_count


class TimeSchedule:
    """Spreads what remains after `progress` over the time until `deadline`, a `time.monotonic` value."""

    def __init__(self, deadline: float, progress: float, completed_steps: int, context: DistributedContext) -> None:
        self.start, self.deadline, self.context = time.monotonic(), deadline, context
        self.first_progress, self.first_step = progress, completed_steps

    def get_progress(self, completed_steps: int) -> float:
        """Return the completed fraction, from 0 to 1. It is the same in all processes."""
        elapsed = (time.monotonic() - self.start) / max(self.deadline - self.start, 1e-9)
        fraction = self.context.broadcast_value(min(elapsed, (completed_steps - self.first_step) / _MIN_TIMED_STEPS))
        return 1.0 if fraction >= 1 else self.first_progress + (1 - self.first_progress) * fraction


def split_deadline(deadline: float, weights: list[float]) -> float:
    """Return the deadline of the first of several consecutive jobs that share the time until `deadline` by weight."""
    now = time.monotonic()
    return now + (deadline - now) * weights[0] / sum(weights)
