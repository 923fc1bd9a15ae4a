"""FP16 conversion."""

import numpy as np
import onnx

from engines.backends.onnx_reference import OnnxReferenceBackend
from engines.backends.openvino import OpenVinoBackend
from engines.graph.fp16 import convert_to_fp16
from tests.support.models import build_stage_graph


def test_an_fp16_graph_computes_in_fp16_between_fp32_ends(rng):
    graph = build_stage_graph("deterministic")
    half = convert_to_fp16(graph)
    onnx.checker.check_model(half, full_check=True)
    feed = {"image": rng.random((1, 3, 9, 11), np.float32)}
    exact, rounded = (
        OpenVinoBackend().compile_function(graph, "fp32")(feed),
        OnnxReferenceBackend().compile_function(half, "fp16")(feed),
    )
    assert rounded["deterministic"].dtype == np.float32
    assert 1e-5 < np.abs(rounded["deterministic"] - exact["deterministic"]).max() < 3e-3
