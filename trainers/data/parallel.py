"""Image processing in worker processes."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cv2
from torch.utils.data import DataLoader, Dataset

from sdk.errors import SRError

_START_METHOD = "fork" if sys.platform == "linux" else None
"""Other methods pickle the function, which gives each worker its own copy of the images."""


class _FunctionDataset(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.function(item)
        except (SRError, OSError) as error:  # DataLoader would put the worker's traceback into the message.
            return error


def _return_unchanged(result: Any) -> Any:
    return result


def map_in_workers[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int | None
) -> Iterator[Result]:
    """`map` in `worker_count` processes: by default one for each core, and with 0 in this process."""
    if worker_count is None:
        worker_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0 if worker_count else thread_count)  # Its threads do not survive a fork.
    try:
        for result in DataLoader(
            _FunctionDataset(function),
            None,
            sampler=items,
            num_workers=worker_count,
            collate_fn=_return_unchanged,
            multiprocessing_context=_START_METHOD if worker_count else None,
        ):
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        cv2.setNumThreads(thread_count)
