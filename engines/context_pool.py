"""An engine made of execution contexts, each of which runs one request at a time in buffers of its own."""

import queue
import threading
from collections.abc import Callable

from engines.interfaces import Engine, InferenceRequest


class ExecutionContextPool:
    """Creates its first context at once, and up to `context_count` when requests overlap."""

    def __init__(self, create_context: Callable[[], Engine], context_count: int) -> None:
        self._create_context, self._context_count = create_context, context_count
        self._semaphore = threading.Semaphore(context_count)
        self._closing_lock = threading.Lock()
        self._idle_contexts: queue.LifoQueue[Engine] = queue.LifoQueue()
        self._idle_contexts.put(create_context())

    def run(self, request: InferenceRequest) -> None:
        """Run `request` on an idle context, and block while there is none."""
        with self._semaphore:
            try:
                context = self._idle_contexts.get_nowait()
            except queue.Empty:
                context = self._create_context()
            try:
                context.run(request)
            finally:
                self._idle_contexts.put(context)

    def close(self) -> None:
        """Wait for the running requests, then free every context. A later request creates a new one."""
        with self._closing_lock:  # Two callers that each held part of the semaphore would deadlock.
            for _ in range(self._context_count):
                self._semaphore.acquire()
            try:
                while not self._idle_contexts.empty():
                    self._idle_contexts.get().close()
            finally:
                self._semaphore.release(self._context_count)
