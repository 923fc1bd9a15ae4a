"""Concurrent work with ordered results and bounded memory."""

import contextvars
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

_JOIN_TIMEOUT_SECONDS = 1.0
_SLOW_SOURCE_SECONDS = 0.005
"""A source that takes longer for an item, such as a camera, gains little from overlap."""

cancellation_event = contextvars.ContextVar[threading.Event | None]("cancellation_event", default=None)
"""Set when the asyncio task that awaits the current work is cancelled."""


def run_ordered[Result](tasks: Iterable[Callable[[], Result]], depth: int) -> Generator[Result, None, None]:
    """Run up to `depth` tasks in threads. Every result before a failure, of a task or of `tasks`, is delivered."""
    with ThreadPoolExecutor(depth, "sr-task") as threads:
        yield from complete_ordered(tasks, lambda task: threads.submit(task).result, depth)


def complete_ordered[Item, Result](
    items: Iterable[Item], submit: Callable[[Item], Callable[[], Result]], depth: int, *, is_live: bool = False
) -> Generator[Result, None, None]:
    """Keep up to `depth` items in flight from this thread. `submit` starts one, and returns what completes it.

    Every result before a failure, of an item or of `items` itself, is delivered. With `is_live`, all results are
    yielded before a slow source is read again.
    """
    pending: deque[Callable[[], Result]] = deque()
    source = iter(items)
    try:
        while True:
            try:
                start = time.perf_counter()
                item = next(source)
                is_slow = is_live and time.perf_counter() - start > _SLOW_SOURCE_SECONDS
                pending.append(submit(item))
            except Exception as error:
                while pending:
                    yield pending.popleft()()
                if isinstance(error, StopIteration):
                    return
                raise
            while len(pending) >= (1 if is_slow else depth):
                yield pending.popleft()()
    finally:
        for complete in pending:
            with suppress(Exception):  # The consumer has stopped, so nobody reads this result or its error.
                complete()


def complete_when_ready[Item, Result](
    items: Iterable[Item], submit: Callable[[Item], Callable[[], Result]], depth: int
) -> Generator[Result, None, None]:
    """Like `complete_ordered`, but a finished result is yielded even while `items` blocks.

    For that, `items` is read and `submit` is called in a helper thread.
    """
    with closing(prefetch_items(map(submit, items), max(depth - 2, 1))) as submitted:
        for complete in submitted:
            yield complete()


def prefetch_items[Result](items: Iterable[Result], depth: int) -> Generator[Result, None, None]:
    """Read up to `depth` + 1 items ahead in a helper thread. Closing waits only briefly for a blocked source."""
    ready: queue.SimpleQueue[tuple[Result] | BaseException | None] = queue.SimpleQueue()
    slots, closed = threading.Semaphore(depth), threading.Event()

    def read_items() -> None:
        try:
            for item in items:
                ready.put((item,))
                slots.acquire()
                if closed.is_set():
                    break
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    reader = threading.Thread(target=contextvars.copy_context().run, args=[read_items], name="sr-read", daemon=True)
    reader.start()
    try:
        while (message := ready.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            slots.release()
            yield message[0]
    finally:
        closed.set()
        slots.release()
        reader.join(_JOIN_TIMEOUT_SECONDS)
