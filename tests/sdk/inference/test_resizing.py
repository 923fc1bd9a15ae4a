"""`size=` and `scale=`, against Pillow's antialiased bicubic resize of the full result."""

import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sdk import OptionError, Upscaler
from sdk.inference.output_size import resolve_output_size
from sdk.models.manifest import SizeConstraints
from tests.support.images import make_scene
from tests.support.models import compute_max_abs_error, write_tiny_model


@pytest.fixture(scope="module")
def image():
    """Mid-range, so that the full result is not clipped before the reference resizes it."""
    return make_scene(side=64)[:45, :61] // 3 + 80


@pytest.fixture(scope="module")
def upscalers(tiny_model_path):
    return {tile: Upscaler(tiny_model_path, backend="openvino", precision="fp32", tile=tile) for tile in (0, 16)}


def resize_reference_impl(array, size):
    planes = np.atleast_3d(array).astype(np.float32).transpose(2, 0, 1)
    resized = [Image.fromarray(plane).resize(size[::-1], Image.Resampling.BICUBIC) for plane in planes]
    return np.dstack(resized).reshape(*size, *array.shape[2:])


@settings(max_examples=15)
@given(size=st.tuples(st.integers(2, 200), st.integers(2, 200)), tile=st.sampled_from([0, 16]))
def test_run_with_size_matches_reference_resize(upscalers, image, size, tile):
    floats = (image / 255).astype(np.float32)
    expected = resize_reference_impl(upscalers[0].run(floats), size)
    assert compute_max_abs_error(upscalers[tile].run(floats, size=size), expected) < 1e-5


@pytest.mark.parametrize("backend", ["auto", "winograd", "onnxruntime", "torch"])
def test_run_with_size_agrees_across_backends(tiny_model_path, upscalers, image, backend):
    result = Upscaler(tiny_model_path, backend=backend, device="cpu", precision="fp32", tile=24).run(image, scale=1.5)
    assert compute_max_abs_error(result, resize_reference_impl(upscalers[0].run(image), (68, 92))) <= 1.5


@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 1), ("uint8", 4), ("uint16", 2)])
def test_run_with_size_supports_gray_alpha_and_batches(upscalers, image, dtype, channels):
    unit = np.iinfo(dtype).max // 255
    batch = np.stack([np.dstack([image, image[::-1]])[..., :channels]] * 2).astype(dtype) * unit
    out = np.zeros((2, 70, 50, channels), dtype)
    assert upscalers[16].run(batch, size=(70, 50), out=out) is out
    assert compute_max_abs_error(out[1], resize_reference_impl(upscalers[0].run(batch[0]), (70, 50))) <= 1.5


def test_run_with_size_returns_pil_image(upscalers, image):
    assert upscalers[0].run(Image.fromarray(image), size=(None, 100)).size == (100, 74)


@pytest.mark.parametrize("size", [(66, 90), (33, 47), (130, 171)])
def test_run_with_size_keeps_yuv_frames_independent_of_tiling(upscalers, image, size):
    frame = av.VideoFrame.from_ndarray(image[:44, :60].copy(), "rgb24").reformat(format="yuv420p")

    def read_planes(result):
        return [np.ndarray((p.height, p.width), np.uint8, p, strides=(p.line_size, 1)) for p in result.planes]

    whole, tiled = (upscalers[tile].run(frame, size=size) for tile in (0, 16))
    assert (tiled.format.name, tiled.height, tiled.width) == ("yuv420p", *size)
    assert max(map(compute_max_abs_error, read_planes(whole), read_planes(tiled))) <= 1
    expected_luma = resize_reference_impl(read_planes(upscalers[0].run(frame))[0], size)
    assert compute_max_abs_error(read_planes(tiled)[0], expected_luma) <= 1.5


@pytest.mark.parametrize("kind", ["fixed size", "multiple of 16", "blended"])
def test_run_with_size_supports_constrained_models(tmp_path, upscalers, image, kind):
    sizes = {"fixed size": SizeConstraints(fixed=(24, 32)), "multiple of 16": SizeConstraints(multiple=16)}.get(kind)
    path = write_tiny_model(tmp_path, sizes=sizes)
    if kind == "blended":
        manifest = path.with_suffix(".json")
        manifest.write_text(
            manifest.read_text().replace('"blend": false', '"blend": true').replace('"halo": 2', '"halo": 16')
        )
    upscaler = Upscaler(path, backend="openvino", precision="fp32", tile=16)
    for size in ((60, 77), (150, 160)):
        assert (
            compute_max_abs_error(upscaler.run(image, size=size), resize_reference_impl(upscaler.run(image), size))
            <= 1.5
        )


def test_run_with_native_size_is_unchanged(upscalers, image):
    assert (upscalers[0].run(image, scale=2) == upscalers[0].run(image)).all()


@pytest.mark.parametrize("reuse", [False, True])
def test_stream_with_size_matches_run(upscalers, image, reuse):
    changed = image.copy()
    changed[:4, :4] = 0
    frames, upscaler = [image, image, changed, image[:30]], upscalers[16]
    upscaler.warmup(*image.shape[:2], size=(50, None))
    for frame, result in zip(frames, upscaler.stream(frames, size=(50, None), reuse=reuse), strict=True):
        assert (result == upscaler.run(frame, size=(50, None))).all()


def test_run_with_size_never_allocates_native_result(tiny_model_path):
    upscaler, image = Upscaler(tiny_model_path, backend="openvino", tile=128), np.zeros((1000, 1000, 3), np.uint8)
    upscaler.run(image[:300, :300], scale=0.5)
    tracemalloc.start()
    try:
        assert upscaler.run(image, scale=0.5).shape == (500, 500, 3)
        assert tracemalloc.get_traced_memory()[1] < image.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, (400, 604)), ({"scale": 1.5}, (150, 227)), ({"size": (None, 302)}, (200, 302)), ({"size": [50, 7]}, (50, 7))],
)
def test_resolve_output_size_rounds_to_nearest(options, expected):
    assert resolve_output_size((100, 151), 4, **options) == expected


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (100, "ab", (1, 2, 3), (None, None), (0, 9), (9.5, 9), (1, 61), (10**6, None))),
        *({"scale": scale} for scale in (0, -1, float("nan"), float("inf"), "2", True, 1e-3, 1e300)),
        {"size": (9, 9), "scale": 2},
    ],
    ids=str,
)
def test_run_rejects_invalid_size_or_scale(upscalers, image, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        upscalers[0].run(image, **options)
