"""The table of backends, and selection with fallback. A backend or device that is named is never replaced."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from pkgutil import resolve_name
from typing import Literal

from engines.cpu import host
from engines.cuda import driver
from engines.errors import BackendError, OptionError
from engines.graph.program import Program
from engines.interfaces import Backend, Precision

log = logging.getLogger(__name__)

DeviceKind = Literal["cpu", "cuda"]

_PRECISIONS_FASTEST_FIRST: tuple[Precision, ...] = ("int8", "fp16", "bf16", "fp32")


@dataclass(frozen=True)
class BackendSpec:
    """One backend on one kind of device."""

    name: str
    device_kind: DeviceKind
    factory: str
    """`module:attribute`, imported on first use. It takes the context count; on CUDA, the device index comes first."""
    install_hint: str

    def create_backend(self, device_index: int = 0, context_count: int | None = None) -> Backend:
        """Import and construct the backend. Raises `BackendError` if it cannot run on this machine."""
        arguments = (device_index, context_count) if self.device_kind == "cuda" else (context_count,)
        try:
            return resolve_name(self.factory)(*arguments)
        except ImportError as error:
            raise BackendError(f"{self.name} cannot be imported ({error}). {self.install_hint}") from error


BACKENDS = (
    BackendSpec(
        "tensorrt",
        "cuda",
        "engines.backends.tensorrt.backend:TensorRtBackend",
        "Install sr-sdk with its [tensorrt] or [tensorrt-rtx] extra.",
    ),
    BackendSpec("torch", "cuda", "engines.backends.torch.cuda:TorchCudaBackend", "Install torch."),
    BackendSpec(
        "onnxruntime",
        "cuda",
        "engines.backends.onnxruntime.cuda:OnnxRuntimeCudaBackend",
        "Install sr-sdk with its [gpu] extra.",
    ),
    BackendSpec("winograd", "cpu", "engines.backends.winograd.backend:WinogradBackend", "Reinstall sr-sdk."),
    BackendSpec("openvino", "cpu", "engines.backends.openvino:OpenVinoBackend", "Reinstall sr-sdk."),
    BackendSpec(
        "onnxruntime",
        "cpu",
        "engines.backends.onnxruntime.cpu:OnnxRuntimeCpuBackend",
        "Install sr-sdk with its [onnxruntime] extra.",
    ),
    BackendSpec("torch", "cpu", "engines.backends.torch.cpu:TorchCpuBackend", "Install torch."),
)
"""In order of priority for each device kind: the fastest comes first."""
BACKEND_NAMES = tuple(dict.fromkeys(spec.name for spec in BACKENDS))


def find_specs(name: str, device_kind: DeviceKind) -> list[BackendSpec]:
    """Return the entries of `BACKENDS` for `device_kind` that `name` selects. `auto` selects all of them."""
    return [spec for spec in BACKENDS if spec.device_kind == device_kind and name in ("auto", spec.name)]


def is_cpu_only(name: str, device: object = None) -> bool:
    """Return whether the backend `name` or `device` rules out a GPU."""
    return parse_device(device)[0] == "cpu" or not find_specs(name, "cuda")


def select_backend[Result](
    use: Callable[[Backend], Result],
    name: str,
    device: object = None,
    context_count: int | None = None,
    *,
    plan: bool = False,
) -> Result:
    """Return `use(backend)` for the first candidate backend on which it raises no `BackendError`.

    With `plan`, a machine that has a GPU must use it, and a backend other than TensorRT logs a warning.
    """
    device_kind, device_index = parse_device(device)
    device_kind = _resolve_device_kind(name, device, device_kind)
    if device_kind != "cpu" and _has_gpu(name, device, device_index, required=device_kind == "cuda"):
        try:
            result, spec, errors = _use_first(use, find_specs(name, "cuda"), device_index, context_count)
        except BackendError as error:
            if name != "auto" or plan or device_kind == "cuda":
                raise BackendError(f"The GPU cannot be used. {error} To run without it, pass device='cpu'.") from error
            _log_once(f"Running on the CPU, as no backend can use the GPU. {error}")
        else:
            if plan and errors:
                _log_once(f"TensorRT cannot be used, so the model's ONNX graphs run on {spec.name}. {errors[0]}")
            return result
    elif device_kind is None and plan:
        _log_once("No NVIDIA GPU was found, so the model's ONNX graphs run on the CPU instead of its plans.")
    return _use_first(use, find_specs(name, "cpu"), 0, context_count)[0]


class CandidateList:
    """The pairs of a backend and a precision that may run a program. A backend is imported only when it is reached.

    Args:
        first_backend: The backend of highest priority to consider.
        name: `auto` adds the backends of lower priority on the same device.
        context_count: For those backends.
    """

    def __init__(self, first_backend: Backend, name: str, context_count: int | None = None) -> None:
        device_kind, self._device_index = parse_device(first_backend.device)
        specs = find_specs(name, device_kind or "cpu")
        self._specs = specs[[spec.name for spec in specs].index(first_backend.name) :]
        self._backends: dict[BackendSpec, Backend | None] = {self._specs[0]: first_backend}
        self._context_count = context_count

    def iterate(
        self, precisions: Collection[Precision], build_program: Callable[[Precision], Program]
    ) -> Iterator[tuple[Backend, Precision, Program]]:
        """Yield each backend with each of `precisions` that it supports, and that program, fastest first.

        If the first backend does not suit the program, it comes after the second one.
        """
        build_program = cache(build_program)
        deferred: list[tuple[Backend, Precision, Program]] = []
        for spec, precision in sorted(product(self._specs, _PRECISIONS_FASTEST_FIRST), key=self._get_rank):
            if self._specs.index(spec) > 1:
                yield from deferred
                deferred = []
            backend = self._get_backend(spec) if precision in precisions else None
            if backend and backend.supports_precision(precision):
                program = build_program(precision)
                if len(self._specs) == 1 or backend.supports_program(program, precision):
                    yield backend, precision, program
                else:
                    deferred.append((backend, precision, program))
        yield from deferred

    def _get_rank(self, candidate: tuple[BackendSpec, Precision]) -> tuple[bool, int, bool]:
        spec, precision = candidate
        uses_matrix_unit = spec.name == "openvino" and precision != "fp32" and host.has_matrix_unit()
        is_slow_integer = spec.name == "winograd" and precision == "int8" and not host.has_fast_integer_product()
        return not uses_matrix_unit, self._specs.index(spec), is_slow_integer

    def _get_backend(self, spec: BackendSpec) -> Backend | None:
        if spec not in self._backends:
            try:
                self._backends[spec] = spec.create_backend(self._device_index, self._context_count)
            except BackendError as error:
                log.debug("Skipping %s: %s", spec.name, error)
                self._backends[spec] = None
        return self._backends[spec]


def parse_device(device: object) -> tuple[DeviceKind | None, int]:
    """Return the kind and the index of `device`. The kind is `None` if `device` is."""
    if device is None:
        return None, 0
    match = re.fullmatch(r"(cpu)|cuda|(?:cuda:)?([0-9]+)", str(device))
    if not match:
        raise OptionError(f"device cannot be {device!r}. Expected cpu, cuda, cuda:N or a GPU index.")
    return "cpu" if match[1] else "cuda", int(match[2] or 0)


def _resolve_device_kind(name: str, device: object, requested: DeviceKind | None) -> DeviceKind | None:
    """Return the device kind that the options require, or `None` if both are allowed."""
    kinds = {spec.device_kind for spec in BACKENDS if name in ("auto", spec.name)}
    if requested and requested not in kinds:
        supported = "the CPU" if requested == "cuda" else "NVIDIA GPUs"
        alternatives = ", ".join(spec.name for spec in find_specs("auto", requested))
        raise BackendError(f"{name} runs on {supported} only. For device={device!r}, choose one of: {alternatives}.")
    return kinds.pop() if len(kinds) == 1 else requested


def _has_gpu(name: str, device: object, device_index: int, *, required: bool) -> bool:
    device_count = driver.get_device_count()
    if required and device_index >= device_count:
        option = f"backend={name!r}" if device is None else f"device={device!r}"
        available = f"the last one here is cuda:{device_count - 1}" if device_count else "none was found"
        raise BackendError(f"{option} needs an NVIDIA GPU, and {available}. Omit it to use the available hardware.")
    return device_count > 0


def _use_first[Result](
    use: Callable[[Backend], Result], specs: list[BackendSpec], device_index: int, context_count: int | None
) -> tuple[Result, BackendSpec, list[BackendError]]:
    """Return the first result of `use`, the spec that gave it, and the errors of the specs before it."""
    errors: list[BackendError] = []
    for spec in specs:
        try:
            return use(spec.create_backend(device_index, context_count)), spec, errors
        except BackendError as error:
            log.debug("Skipping %s: %s", spec.name, error)
            errors.append(error)
    raise BackendError(" ".join(dict.fromkeys(map(str, errors)))) from errors[0]


@cache
def _log_once(message: str) -> None:
    log.warning(message)
