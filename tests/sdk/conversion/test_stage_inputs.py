"""A stochastic stage that also reads the deterministic stage's output."""

import numpy as np
import onnx

from export.job import export_model
from sdk import Upscaler
from sdk.conversion.samples import to_float
from sdk.conversion.stage_runner import compile_stage
from tests.support.models import compute_max_abs_error, write_tiny_model


def test_export_and_run_follow_declared_stage_inputs(tmp_path, sample_image):
    model = export_model(str(write_tiny_model(tmp_path, conditioned=True)), tmp_path / "out", precisions=["int8"])
    stage = model.manifest.stages["stochastic"]
    assert list(stage.inputs) == ["image", "deterministic"] and "int8" in stage.verified

    deterministic, stochastic, fusion = (compile_stage(onnx.load_from_string(g["fp32"])) for g in model.graphs.values())
    image = to_float(sample_image)
    base = deterministic(image)
    expected = np.clip(fusion(image, base, stochastic(image, base))[0].transpose(1, 2, 0), 0, 1) * 255
    result = Upscaler(model.path, device="cpu", precision="fp32", tile=16).run(sample_image)
    assert compute_max_abs_error(result, expected) <= 1
