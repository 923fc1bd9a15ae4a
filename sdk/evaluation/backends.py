"""Comparing the backends on this machine: which can run a model, and how fast."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from engines.cuda import driver
from engines.registry import BACKENDS, parse_device
from sdk.config import UpscalerConfig
from sdk.errors import BackendError, ModelError
from sdk.evaluation.benchmark import BenchmarkResult, benchmark_in_subprocess
from sdk.upscaler import Upscaler

_PROBE_SHAPE = (16, 16, 3)


@dataclass(frozen=True)
class BackendStatus:
    """Whether one backend runs a model on one device."""

    backend: str
    device: str
    is_available: bool
    reason: str


def probe_backends(config: UpscalerConfig, backend_names: Sequence[str]) -> Iterator[BackendStatus]:
    """Upscale a small image with each backend in `backend_names`, on `config.device` or on each kind of device."""
    requested_kind = parse_device(config.device)[0]
    for spec in BACKENDS:
        if requested_kind not in (None, spec.device_kind) or not {spec.name, "auto"} & set(backend_names):
            continue
        device = str(config.device) if requested_kind else spec.device_kind
        if spec.device_kind == "cuda" and not driver.get_device_count():
            yield BackendStatus(spec.name, device, False, "No NVIDIA GPU with a working driver was found.")
            continue
        try:
            with Upscaler.from_config(replace(config, backend=spec.name, device=device)) as upscaler:
                upscaler.run(np.zeros(_PROBE_SHAPE, np.uint8))
                info = upscaler.info
        except (BackendError, ModelError) as error:
            yield BackendStatus(spec.name, device, False, str(error))
        else:
            yield BackendStatus(spec.name, info.device, True, f"Ran {info.model} in {info.precision}.")


def benchmark_configs(
    configs: Iterable[UpscalerConfig], size: tuple[int, int], seconds: float
) -> tuple[list[BenchmarkResult], dict[str, str]]:
    """Time each config on an input of `size`.

    Returns:
        The results, fastest first, and the error message for each "BACKEND PRECISION" that cannot run.

    Raises:
        BackendError: No config can run.
    """
    results, errors = [], {}
    for config in configs:
        try:
            results.append(benchmark_in_subprocess(config, size, seconds))
        except (BackendError, ModelError) as error:
            errors[f"{config.backend} {config.precision}"] = str(error)
    if not results:
        raise BackendError(" ".join(dict.fromkeys(errors.values())))
    return sorted(results, key=lambda result: -result.frames_per_second), errors
