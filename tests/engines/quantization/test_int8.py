import numpy as np
import onnx
import pytest

from engines.graph.builder import GraphBuilder
from engines.quantization.calibration import ActivationStatistics, quantize_weights
from engines.quantization.int8 import quantize_graph
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY, to_float
from sdk.conversion.stage_runner import compile_stage
from sdk.conversion.verification import compute_error_metrics
from sdk.image_io.reader import read_rgb
from sdk.imaging.codecs import apply_jpeg
from sdk.loader import resolve_model
from sdk.pixel_formats.base import make_image_spec


def test_equalization_reduces_error_of_weak_channels(rng, sample_image, monkeypatch):
    gains, graph = np.geomspace(1, 16, 8), GraphBuilder("uneven")
    first = graph.add_node(
        "Conv", graph.add_input(make_image_spec("image")), (rng.normal(0, 0.2, (3, 3, 3, 8)) * gains).T, gains / 9
    )
    last = graph.add_node(
        "Conv",
        graph.add_node("LeakyRelu", first),
        rng.normal(0, 0.1, (12, 8, 3, 3)) / gains[:, None, None],
        pads=[2] * 4,
    )
    graph.add_output(graph.add_node("DepthToSpace", last, blocksize=2), make_image_spec("large", 2))
    model, image = graph.build(), to_float(sample_image)

    def measure_psnr():
        return compute_error_metrics(
            [(compile_stage(quantize_graph(model, [{"image": image}]), "int8")(image), compile_stage(model)(image))]
        ).psnr

    equalized_psnr = measure_psnr()
    monkeypatch.setattr("engines.quantization.int8._equalize_layers", lambda *_: None)
    assert equalized_psnr > measure_psnr() + 4


def test_quantize_weights_beats_rounding_to_nearest(rng):
    values = rng.normal(size=(500, 6)) @ rng.normal(size=(6, 36)) + 0.1 * rng.normal(size=(500, 36))
    filters = rng.normal(size=(8, 4, 3, 3))

    def measure_error(gram_matrix):
        integers, scales = quantize_weights(filters, ActivationStatistics(np.zeros(4), np.ones(4), gram_matrix))
        return np.square(values @ (integers * scales[:, None, None, None] - filters).reshape(8, -1).T).mean()

    assert measure_error(values.T @ values) < measure_error(None) / 3


@pytest.mark.slow
def test_shipped_int8_graph_is_accurate_on_compressed_input():
    image = to_float(apply_jpeg(read_rgb(SAMPLE_IMAGE_DIRECTORY / "waves.png")[:64, :64], 40))
    graphs = resolve_model("dtsn_x4").model.graphs["deterministic"]
    actual, expected = (compile_stage(onnx.load_from_string(graphs[name]), name)(image) for name in ("int8", "fp32"))
    assert compute_error_metrics([(actual, expected)]).psnr > 45
