"""The backend through `Upscaler`."""

import av
import numpy as np
import onnx
import pytest

from engines.backends.onnx_reference import OnnxReferenceBackend
from engines.backends.winograd.backend import WinogradBackend
from sdk import Upscaler
from sdk.imaging.metrics import compute_psnr
from sdk.loader import resolve_model
from tests.support.models import compute_max_abs_error

CONVERSIONS = {
    "gray": lambda image: image[..., 0],
    "rgba": lambda image: np.dstack([image, np.where(image[..., 0] > 99, image[..., 1], 0)]),
    "uint16": lambda image: image * np.uint16(257),
    "float16": lambda image: (image / 255).astype(np.float16),
    "yuv420p": lambda image: av.VideoFrame.from_ndarray(image, "rgb24").reformat(format="yuv420p"),
    "yuv420p10le": lambda image: av.VideoFrame.from_ndarray(image, "rgb24").reformat(format="yuv420p10le"),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("rgba", "yuv420p10le"))) for name in CONVERSIONS],
)
def test_pixel_formats_match_openvino(tiny_model_path, sample_image, name):
    image = CONVERSIONS[name](sample_image)
    results = [Upscaler(tiny_model_path, backend=backend, tile=20).run(image) for backend in ("winograd", "openvino")]
    actual, expected = (result.to_ndarray() if name.startswith("yuv") else result for result in results)
    assert compute_max_abs_error(actual, expected) <= (1e-3 if name == "float16" else 1)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_tiled_output_is_within_one_code_value(sample_image, precision):
    whole, tiled = (Upscaler("fast_x4", backend="winograd", precision=precision, tile=tile) for tile in (0, 13))
    assert compute_max_abs_error(tiled.run(sample_image), whole.run(sample_image)) <= 1


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_flat_image_gives_equal_blocks(precision):
    result = Upscaler("fast_x4", backend="winograd", precision=precision).run(np.full((41, 130, 3), 77, np.uint8))
    blocks = result.reshape(41, 4, 130, 4, 3)[12:-12, :, 12:-12]
    assert not np.ptp(blocks, axis=(0, 2)).any()


def test_int8_matches_reference_evaluator(sample_image):
    graph = onnx.load_from_string(resolve_model("fast_x4").model.graphs["deterministic"]["int8"])
    feed = {"image": sample_image[:16, :20].transpose(2, 0, 1)[None] / np.float32(255)}
    actual, expected = (
        backend.compile_function(graph, "int8")(feed)["deterministic"]
        for backend in (WinogradBackend(), OnnxReferenceBackend())
    )
    # A rounding that flips in the FP32 first layer changes a few activations by one quantized value.
    assert np.abs(actual - expected).mean() < 0.05 / 255


def test_int8_is_close_to_fp32(sample_image):
    results = (Upscaler("fast_x4", backend="winograd", precision=name).run(sample_image) for name in ("int8", "fp32"))
    assert compute_psnr(*results, 0) > 45


def test_resized_output_stays_on_winograd_and_matches_openvino(sample_image):
    upscalers = [Upscaler("fast_x4", device="cpu", backend=name, precision="fp32") for name in ("auto", "openvino")]
    actual, expected = (upscaler.run(sample_image, size=(99, 150)) for upscaler in upscalers)
    assert upscalers[0].info.backend == "winograd"
    assert compute_max_abs_error(actual, expected) <= 1
