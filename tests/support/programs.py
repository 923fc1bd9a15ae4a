"""Upscaling programs, and inputs for them."""

import numpy as np

from sdk.inference.programs import Cascade, UpscaleProgramBuilder
from sdk.loader import resolve_model
from sdk.pixel_formats.array import RGB24
from sdk.pixel_formats.yuv import YuvFormat

NV12 = YuvFormat(8, (2, 2), (False, True), (0.2126, 0.0722), False, interleaved_chroma=(0, 1))
P010 = YuvFormat(10, (2, 2), (False, True), (0.2627, 0.0593), False, 6, interleaved_chroma=(0, 1))
YUV422P10 = YuvFormat(10, (1, 2), (False, True), (0.2126, 0.0722), True)


def build_program(model, pixel_format=RGB24, precision="fp16", detail=1.0, *options):
    cascade = Cascade(resolve_model(model).model, detail, has_detail_input=True)
    return UpscaleProgramBuilder(cascade, pixel_format, *options).build_program(precision)


def generate_inputs(step, sizes, rng):
    def generate(spec):
        values = rng.random(spec.shape(sizes))
        return (values if spec.dtype.kind == "f" else 256 * values).astype(spec.dtype)

    return {name: generate(spec) for name, spec in step.inputs.items()}


def join_byte_pairs(array):
    """Graphs pass 16-bit images as a fifth axis of two bytes."""
    return np.ascontiguousarray(array).view("<u2") if array.ndim == 5 else array
