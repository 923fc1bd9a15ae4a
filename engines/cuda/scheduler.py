"""The engine of every GPU backend. One host thread can keep a request in flight on each execution context."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from engines.cuda.context import CudaExecutionContext, HostCopy
from engines.errors import BackendError
from engines.graph.tensor_spec import DimValues
from engines.interfaces import InferenceRequest

RECURRING_REQUEST_COUNT = 100
"""Consecutive requests of one size after which a runtime may compile for that size, which can take a minute."""


@dataclass(eq=False)
class _Task:
    request: InferenceRequest
    """Keeps the arrays alive while the GPU accesses them."""
    host_copies: list[HostCopy]
    error: BaseException | None = None


@dataclass(eq=False)
class _Slot:
    """An execution context and the task in flight on it. `lock` guards both."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    context: CudaExecutionContext | None = None
    task: _Task | None = None
    ticket: int = 0
    """The sequence number of its latest request, or 0 if it is idle."""

    def finish_task(self) -> None:
        """Complete the task in flight. Its error is kept for whoever submitted it."""
        task, self.task = self.task, None
        if task and self.context:
            try:
                self.context.finish(task.host_copies)
            except Exception as error:
                task.error = error
            except BaseException:
                task.error = BackendError("The request was interrupted before its outputs were written.")
                raise

    def wait(self, task: _Task) -> None:
        with self.lock:
            if self.task is task:
                self.finish_task()
                self.ticket = 0
        if task.error:
            raise task.error


class CudaEngine:
    """An `AsyncEngine`. It creates one context at once, and the others when requests overlap.

    No context is reserved between `submit` and the wait. When all are busy, `submit` completes the oldest request
    itself, so that a suspended generator cannot block another caller.
    """

    def __init__(
        self, create_context: Callable[[], CudaExecutionContext], context_count: int, on_close: Callable[[], None]
    ) -> None:
        self._create_context, self._on_close = create_context, on_close
        self._slots = [_Slot() for _ in range(context_count)]
        self._slots[0].context = create_context()
        self._lock = threading.Lock()
        self._request_count = self._repeat_count = 0
        self._last_sizes: DimValues | None = None

    def submit(self, request: InferenceRequest) -> Callable[[], None]:
        """Queue `request`, and return a function that waits until its outputs are written."""
        with self._lock:
            slot = min(self._slots, key=attrgetter("ticket"))
            self._request_count += 1
            slot.ticket = self._request_count
            self._repeat_count = self._repeat_count + 1 if request.sizes == self._last_sizes else 1
            if request.is_warmup:
                self._repeat_count = RECURRING_REQUEST_COUNT
            self._last_sizes, is_recurring = request.sizes, self._repeat_count >= RECURRING_REQUEST_COUNT
        with slot.lock:
            try:
                slot.finish_task()
                slot.context = slot.context or self._create_context()
                task = slot.task = _Task(request, slot.context.start(request, is_recurring=is_recurring))
            except BaseException:
                slot.ticket = 0
                raise
        return partial(slot.wait, task)

    def run(self, request: InferenceRequest) -> None:
        """Return when the outputs of `request` are written."""
        self.submit(request)()

    def close(self) -> None:
        """Complete the requests in flight, and free every context. A later request creates a new one."""
        for slot in self._slots:
            with slot.lock:
                slot.finish_task()
                context, slot.context, slot.ticket = slot.context, None, 0
                if context:
                    context.close()
        self._on_close()
