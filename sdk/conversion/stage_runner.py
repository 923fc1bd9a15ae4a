"""Runs a model's stages in sequence on float images, for calibration and verification."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
import onnx

from engines.backends.onnx_reference import OnnxReferenceBackend
from engines.backends.openvino import OpenVinoBackend
from engines.backends.winograd.backend import WinogradBackend
from engines.cpu.base import CpuBackend
from engines.interfaces import Precision
from sdk.errors import BackendError
from sdk.models.architectures import STAGES, StageName


@dataclass(frozen=True)
class StageFunction:
    """Maps a stage's inputs, in the order of `input_names`, to its output."""

    input_names: tuple[str, ...]
    function: Callable[..., np.ndarray]

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        return self.function(*inputs)


StageFunctions = Mapping[StageName, StageFunction]


@cache
def get_verification_backend(precision: Precision) -> WinogradBackend | CpuBackend | None:
    """Return the fastest backend that computes `precision` as the graph specifies it on this CPU, if any does."""
    if OpenVinoBackend().supports_precision(precision):
        return OpenVinoBackend()
    if precision == "int8":
        with suppress(BackendError):  # It needs AVX2 or NEON.
            return WinogradBackend()
    return OnnxReferenceBackend() if OnnxReferenceBackend().supports_precision(precision) else None


def compile_stage(graph: onnx.ModelProto, precision: Precision = "fp32") -> StageFunction:
    """Return `graph` as a function that runs on the CPU in `precision`."""
    backend = get_verification_backend(precision)
    assert backend
    infer = backend.compile_function(graph, precision)
    names, output = tuple(value.name for value in graph.graph.input), graph.graph.output[0].name

    def run_stage(*inputs: np.ndarray) -> np.ndarray:
        return infer(dict(zip(names, map(np.ascontiguousarray, inputs), strict=True)))[output].copy()

    return StageFunction(names, run_stage)


def run_stages(stages: StageFunctions, image: np.ndarray) -> dict[str, np.ndarray]:
    """Return `image` and the output of each of `stages`, by name."""
    tensors = {"image": image}
    for stage, function in stages.items():
        inputs = tensors
        if STAGES[stage].role == "reference":
            inputs = _synthesize_ehn_inputs(image, tensors["ihn"].shape[2] // image.shape[2])
        tensors[stage] = function(*(inputs[name] for name in function.input_names))
    return tensors


def _synthesize_ehn_inputs(image: np.ndarray, scale: int) -> dict[str, np.ndarray]:
    """Return EHN inputs that depend only on nearby pixels, as real ones do. Pixel edges stand for detail."""
    blocks = image.repeat(scale, 2).repeat(scale, 3)
    ihn, reference = (cv2.GaussianBlur(blocks[0, 0], (5, 5), sigma)[None, None] for sigma in (1.5, 1.0))
    return {"difference": blocks - reference, "reference": reference, "ihn": ihn}
