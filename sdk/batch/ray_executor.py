"""Running functions on a Ray cluster. Ray retries a task whose worker dies."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from engines.cpu.host import THREADS_VARIABLE
from sdk.errors import BackendError, OptionError, SRError

_MAX_DEFAULT_CORES = 4
_MAX_RETRIES = 5


@dataclass(frozen=True)
class RayExecutor:
    """A connection to Ray. An `SRError` or `OSError` in a worker is raised unchanged in the caller."""

    ray: Any
    remote_call: Any
    worker_count: int

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` in a worker. Paths among `arguments` must be absolute."""
        return self._get_result(self.remote_call.remote(function, *arguments))

    def map_unordered[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Submit `items` in order, at most one for each worker at a time, and yield the results as they arrive."""
        waiting, running = deque(items), list[Any]()
        try:
            while waiting or running:
                while waiting and len(running) < self.worker_count:
                    running.append(self.remote_call.remote(function, waiting.popleft()))
                (ready,), running = self.ray.wait(running)
                yield self._get_result(ready)
        finally:
            for task in running:
                self.ray.cancel(task, force=True)

    def _get_result(self, task: Any) -> Any:
        try:
            result = self.ray.get(task)
        except self.ray.exceptions.RayError as error:
            raise BackendError(f"The Ray task failed: {str(error).strip().splitlines()[-1]}") from error
        if isinstance(result, Exception):
            raise result
        return result


def _call_in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return an expected error as a value, because Ray would wrap a raised one in its traceback."""
    os.environ.setdefault(THREADS_VARIABLE, os.environ.get("OMP_NUM_THREADS", ""))  # Ray sets it to the task's cores.
    try:
        return function(*arguments)
    except (SRError, OSError) as error:
        return error


@contextmanager
def connect_to_ray(address: str | None, cores: int | None, *, gpus: bool) -> Iterator[RayExecutor]:
    """Connect to the cluster at `address`, or start Ray on this machine.

    Each worker takes `cores` CPU cores and, with `gpus`, one GPU if the cluster has any.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not address:
        # By default Ray listens on all interfaces, and runs code for any client.
        private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token_hex()}
        os.environ.update(private)
    try:
        import ray
    except ImportError as error:
        raise BackendError("--ray requires Ray. Install sr-sdk with its [ray] extra.") from error
    local_options: dict[str, Any] = {} if address else {"include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local_options)
    except (ConnectionError, ValueError) as error:
        raise BackendError(f"Connecting to Ray at {address or 'this machine'} failed: {error}") from error
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        gpus = gpus and any(node.get("GPU") for node in nodes)
        nodes = [node for node in nodes if node.get("GPU") or not gpus]
        cores = cores or max(1, int(min([_MAX_DEFAULT_CORES, *(node["CPU"] / node.get("GPU", 1) for node in nodes)])))
        worker_count = sum(int(min(node["CPU"] // cores, node["GPU"] if gpus else node["CPU"])) for node in nodes)
        if not worker_count:
            raise OptionError(f"--ray-cores is {cores}, but no machine of the cluster has that many. Lower it.")
        # Without `max_calls=0`, Ray starts a new process for each task that has a GPU.
        decorate = ray.remote(num_cpus=cores, num_gpus=int(gpus), max_retries=_MAX_RETRIES, max_calls=0)
        yield RayExecutor(ray, decorate(_call_in_worker), worker_count)
    finally:
        ray.shutdown()
