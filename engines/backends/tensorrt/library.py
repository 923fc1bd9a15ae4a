"""The installed TensorRT package, and its error messages."""

import logging
import platform
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from engines.cuda.device import Device
from engines.errors import BackendError, OutOfMemoryError, SRError, is_out_of_memory

log = logging.getLogger(__name__)

RTX = "tensorrt_rtx"
TURING = (7, 5)


def find_installed_package(*, gpu: bool) -> str | None:
    """Return the module name of the TensorRT to use. Without a `gpu`, only TensorRT-RTX can build."""
    return next((name for name in (("tensorrt", RTX) if gpu else (RTX,)) if find_spec(name)), None)


class TensorRtLibrary:
    """The module `name` and its logger. Create one for each module: TensorRT keeps the first logger that it gets."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.trt: Any = import_module(name)
        trt, errors = self.trt, threading.local()
        self._errors = errors

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                log.debug("TensorRT: %s", message)
                if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                    vars(errors).setdefault("first", message)

        self.logger = Logger()

    def create_builder(self) -> Any:
        """Return a `Builder`."""
        return self._initialize(self.trt.Builder)

    def create_runtime(self) -> Any:
        """Return a `Runtime`."""
        return self._initialize(self.trt.Runtime)

    def get_build_info(self, gpu: Device | None) -> dict[str, str]:
        """Return all that a plan is tied to. TensorRT-RTX compiles a plan for the GPU model when it loads it."""
        target = "Turing" if gpu and gpu.capability == TURING else "Ampere or later"
        if gpu and self.name != RTX:
            target = "{} (SM {}.{})".format(gpu.model, *gpu.capability)
        system = f"{platform.system()} {platform.machine()}"
        return {"library": self.name, "version": self.trt.__version__, "system": system, "gpu": target}

    def clear_errors(self) -> None:
        """Discard the errors that this thread has logged."""
        vars(self._errors).clear()

    def create_error(self, operation: str, reason: str | None = None) -> SRError:
        """Return an error with `reason`, or with the first one logged since `clear_errors`. Later ones mislead."""
        reason = " ".join((reason or vars(self._errors).get("first", "it gave no reason")).split()).rstrip(".")
        if is_out_of_memory(reason):
            return OutOfMemoryError("The GPU ran out of memory.")
        return BackendError(f"TensorRT {operation}: {reason}.")

    def _initialize(self, constructor: Any) -> Any:
        self.clear_errors()
        try:
            return constructor(self.logger)
        except TypeError as error:  # pybind11's report of a factory that returned null.
            raise BackendError(
                f"{self.create_error('cannot initialize CUDA')} Its CUDA 13 build needs NVIDIA driver r580 or later. "
                f"Update the driver, or install {self.name.replace('_', '-')}-cu12."
            ) from error


@cache
def load_library(*, gpu: bool) -> TensorRtLibrary:
    """Return the installed TensorRT. Raises `BackendError` if there is none."""
    name = find_installed_package(gpu=gpu)
    if name is None:
        extras = "[tensorrt] or [tensorrt-rtx] extra" if gpu else "[tensorrt-rtx] extra: only that builds without a GPU"
        raise BackendError(f"TensorRT is not installed. Install sr-sdk with its {extras}.")
    return TensorRtLibrary(name)
