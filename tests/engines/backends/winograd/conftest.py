from dataclasses import replace

import numpy as np
import pytest

from engines.backends.winograd.backend import WinogradBackend
from engines.backends.winograd.instruction_sets import detect_instruction_set
from engines.graph.program import Program, ProgramStep, ShapeProfile
from engines.interfaces import InferenceRequest, OutputView

PORTABLE_TARGETS = {"avx2": (8, 16, 6), "avx512": (16, 32, 4), "neon": (4, 32, 4)}


@pytest.fixture(params=["native", *PORTABLE_TARGETS])
def target(request):
    """This CPU's instruction set, then each vector width and blocking as portable IR, which LLVM lowers to this CPU."""
    native = detect_instruction_set()
    if request.param == "native":
        return native
    fields = dict(zip(("lane_count", "register_count", "tile_size"), PORTABLE_TARGETS[request.param], strict=True))
    return replace(native, pair_product=None, has_vnni=False, **fields)


@pytest.fixture
def create_program():
    def create(builder, multiple=1):
        profile = ShapeProfile(*({"height": size, "width": size} for size in (multiple, 64, 2048)))
        return Program((ProgramStep(builder.build(), profile),))

    return create


@pytest.fixture
def compile_program():
    """Returns a function from an N×C×H×W array for the input `x` to the outputs by name."""

    def compile_program(program, backend=None):
        engine = (backend or WinogradBackend()).build_engine(program, "fp32")

        def run(array):
            sizes = dict(zip(("height", "width"), array.shape[2:], strict=True))
            outputs = {name: np.full(spec.shape(sizes), 99, spec.dtype) for name, spec in program.outputs.items()}
            views = {name: OutputView(output, (0,) * output.ndim) for name, output in outputs.items()}
            engine.run(InferenceRequest(sizes, {"x": array}, views))
            return outputs

        return run

    return compile_program
