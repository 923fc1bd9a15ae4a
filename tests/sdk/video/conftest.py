import logging

import pytest

from engines.graph.builder import GraphBuilder
from sdk import Upscaler, upscale_video
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.base import make_image_spec
from tests.support.video import read_clip


@pytest.fixture(scope="session")
def upscaler(tmp_path_factory):
    """Repeats each pixel twice on both axes, which costs no time and depends on no trained weights."""
    graph = GraphBuilder("nearest")
    image = graph.add_input(make_image_spec("image"))
    graph.add_output(upsample_nearest(graph, image, 2), make_image_spec("output", 2))
    path = tmp_path_factory.mktemp("model") / "nearest_x2.onnx"
    path.write_bytes(graph.build().SerializeToString())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SR_SDK_CACHE", str(path.parent / "cache"))
        instance = Upscaler(path, backend="openvino", precision="fp32")
    with instance:
        yield instance


@pytest.fixture
def upscale_file(upscaler, tmp_path, caplog):
    """Upscales a clip by 2 into `name`, and decodes the output. `caplog` records the job's log."""
    caplog.set_level(logging.INFO, "sdk")

    def run(source, name="out.mp4", upscaler=upscaler, **options):
        upscale_video(source, tmp_path / name, upscaler=upscaler, **options)
        return read_clip(tmp_path / name)

    return run
