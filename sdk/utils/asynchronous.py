"""Blocking work under asyncio, with cancellation."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

from sdk.utils.concurrency import cancellation_event

_END: Any = object()


async def run_in_thread[Result](function: Callable[[], Result], executor: Executor | None = None) -> Result:
    """Await `function`. Cancellation sets its cancellation event, and propagates only once it has returned."""
    event, context = threading.Event(), contextvars.copy_context()
    context.run(cancellation_event.set, event)
    future = asyncio.get_running_loop().run_in_executor(executor, context.run, function)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        event.set()
        await asyncio.gather(future, return_exceptions=True)
        raise
    return future.result()


async def complete_ordered_async[Item, Result](
    items: AsyncIterable[Item] | Iterable[Item], submit: Callable[[Item], Callable[[], Result]], depth: int
) -> AsyncGenerator[Result, None]:
    """Yield the result of each item in order, as soon as it is ready, with up to `depth` items in flight.

    `submit` returns what completes an item; both run in threads. Every result before a failure is delivered.
    """
    tasks: asyncio.Queue[asyncio.Task[Result] | None] = asyncio.Queue()
    slots, threads = asyncio.Semaphore(depth - 1), ThreadPoolExecutor(depth, "sr-frame")

    async def submit_items() -> None:
        try:
            async for item in items if isinstance(items, AsyncIterable) else _iterate_in_thread(items):
                complete = await run_in_thread(partial(submit, item))
                tasks.put_nowait(asyncio.create_task(run_in_thread(complete, threads)))
                await slots.acquire()
        finally:
            tasks.put_nowait(None)

    producer = asyncio.create_task(submit_items())
    try:
        while task := await tasks.get():
            result = await task
            slots.release()
            yield result
        await producer
    finally:
        pending = [producer, *filter(None, (tasks.get_nowait() for _ in range(tasks.qsize())))]
        for unfinished in pending:
            unfinished.cancel()
        await asyncio.gather(*pending, return_exceptions=True)
        threads.shutdown(wait=False)


async def _iterate_in_thread[Item](items: Iterable[Item]) -> AsyncGenerator[Item, None]:
    """Read `items` in one thread, so that a source that blocks does not stall the event loop."""
    iterator, thread = iter(items), ThreadPoolExecutor(1, "sr-read")
    try:
        while (item := await asyncio.wrap_future(thread.submit(next, iterator, _END))) is not _END:
            yield item
    finally:
        thread.shutdown(wait=False)
