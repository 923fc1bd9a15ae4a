"""The threads that run the kernels. One pool serves the process, so concurrent callers share `SR_SDK_THREADS`."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache

_RETRY_SECONDS = 100e-6


@cache
def _get_executor(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, "sr-winograd")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_executor.cache_clear)


def run_workers(workers: Sequence[Callable[[], int]], thread_count: int, cancel: Callable[[], None]) -> None:
    """Call each of `workers` on a thread of the pool until it returns nonzero.

    If the caller is interrupted, `cancel` must make them finish. None runs any longer when this returns or raises.
    """
    futures: list[Future[None]] = []
    try:
        futures.extend(_get_executor(thread_count).submit(_run_worker, worker) for worker in workers)
        for future in futures:
            future.result()
    except BaseException:
        cancel()
        wait(futures)
        raise


def _run_worker(worker: Callable[[], int]) -> None:
    while not worker():
        time.sleep(_RETRY_SECONDS)
