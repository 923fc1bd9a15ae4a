import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from engines.context_pool import ExecutionContextPool
from sdk import BackendError, InputError, InputTypeError, ModelError, OptionError, OutOfMemoryError, SRError, Upscaler
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from sdk.imaging.metrics import compute_laplacian_ratio, compute_psnr
from sdk.imaging.resize import make_lr_hr_pair, resize_bicubic
from tests.support.models import compute_max_abs_error

CPU_BACKENDS = ["winograd", "openvino", "onnxruntime", "torch"]


@pytest.fixture(scope="module")
def default_upscaler():
    return Upscaler(device="cpu")


@pytest.fixture(scope="module")
def fp32_upscaler():
    return Upscaler(device="cpu", precision="fp32", tile=0)


@pytest.fixture(scope="module")
def upscaler(tiny_model_path):
    return Upscaler(tiny_model_path, device="cpu", precision="fp32")


def create_upscaler_or_skip(precision, **options):
    try:
        return Upscaler(device="cpu", precision=precision, **options)
    except BackendError:
        pytest.skip(f"this CPU has no {precision}")


def test_default_model_beats_bicubic_and_adds_texture(default_upscaler):
    image, truth = make_lr_hr_pair(read_rgb(SAMPLE_IMAGE_DIRECTORY / "dog.png"), 4)
    explained = default_upscaler.explain(image)
    assert default_upscaler.info.stages == tuple(explained.stages) == ("deterministic", "stochastic", "fusion")
    smooth = explained.stages["deterministic"]
    assert compute_psnr(smooth, truth, 4) > compute_psnr(resize_bicubic(image, 4), truth, 4) + 1
    assert compute_laplacian_ratio(explained.result, truth) > compute_laplacian_ratio(smooth, truth)
    assert compute_max_abs_error(explained.result, default_upscaler.run(image)) <= 1
    assert compute_max_abs_error(smooth, Upscaler(device="cpu", detail=0).run(image)) <= 1


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_run_agrees_across_backends(backend, fp32_upscaler, sample_image):
    other = Upscaler(backend=backend, device="cpu", precision="fp32")
    assert (other.info.backend, other.info.precision) == (backend, "fp32")
    assert compute_max_abs_error(other.run(sample_image), fp32_upscaler.run(sample_image)) <= 1


@pytest.mark.parametrize(
    ("backend", "precision"), [("openvino", "int8"), ("openvino", "bf16"), ("onnxruntime", "int8")]
)
def test_run_in_lower_precision_is_close_to_fp32(backend, precision, fp32_upscaler, sample_image):
    assert (
        compute_psnr(
            create_upscaler_or_skip(precision, backend=backend).run(sample_image), fp32_upscaler.run(sample_image), 0
        )
        > 45
    )


def test_run_uses_fp32_for_high_bit_depth(fp32_upscaler, sample_image):
    up = Upscaler(device="cpu")
    dark = sample_image.astype(np.uint16)
    result = up.run(dark)
    assert up.info.precision == "fp32"
    assert result.dtype == np.uint16 and abs(result.mean() - dark.mean()) < 1
    assert compute_max_abs_error(up.run(sample_image / 255) * 255, fp32_upscaler.run(sample_image)) <= 0.51


def test_detail_blends_linearly(tiny_model_path, sample_image):
    img = (0.4 + sample_image / 1275).astype(np.float32)
    none, some, full = (Upscaler(tiny_model_path, device="cpu", detail=detail).run(img) for detail in (0, 0.25, 1))
    assert compute_max_abs_error(some, 0.75 * none + 0.25 * full) < 1e-5 < compute_max_abs_error(none, full)
    assert Upscaler(tiny_model_path, detail=0).info.stages == ("deterministic",)


def make_halftone_ramp():
    y, x = np.mgrid[:200, :200]
    return np.dstack([x + 55 * ((x // 3 + y // 3) % 2)] * 3).astype(np.uint8)


@pytest.mark.parametrize("image", ["halftone", "photo"])
def test_run_tiled_is_within_one_lsb_of_untiled(fp32_upscaler, image):
    img = make_halftone_ramp() if image == "halftone" else read_rgb(SAMPLE_IMAGE_DIRECTORY / "mies.png")
    assert (
        compute_max_abs_error(Upscaler(device="cpu", precision="fp32", tile=64).run(img), fp32_upscaler.run(img)) <= 1
    )


def test_run_tiled_in_int8_is_within_one_lsb_of_untiled():
    image = read_rgb(SAMPLE_IMAGE_DIRECTORY / "sumac.png")
    tiled, whole = (create_upscaler_or_skip("int8", backend="winograd", tile=tile).run(image) for tile in (48, 0))
    assert compute_max_abs_error(tiled, whole) <= 1


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_run_in_lower_precision_has_no_tile_seams(precision):
    img = read_rgb(SAMPLE_IMAGE_DIRECTORY / "city.png")
    tiled, whole = (create_upscaler_or_skip(precision, tile=tile).run(img).astype(float) for tile in (40, 0))
    difference = np.abs(tiled - whole)
    assert max(difference.mean(axis=(0, 2)).max(), difference.mean(axis=(1, 2)).max()) < 0.5


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (200, 30, 90)])
def test_run_keeps_uniform_image_uniform(default_upscaler, color):
    img = np.full((20, 24, 3), color, np.uint8)
    assert compute_max_abs_error(default_upscaler.run(img), np.full((80, 96, 3), color)) <= 1


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 1), (33, 17)])
def test_run_supports_tiny_and_odd_sizes(default_upscaler, rng, size):
    assert default_upscaler.run(rng.integers(256, size=(*size, 3), dtype=np.uint8)).shape == (
        4 * size[0],
        4 * size[1],
        3,
    )


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("dtype", ["uint8", "uint16", ">u2", "float16", "float32", "float64"])
def test_run_supports_every_dtype_and_channel_count(tiny_model_path, sample_image, backend, dtype):
    up = Upscaler(tiny_model_path, backend=backend, device="cpu", precision="fp32")
    max_value = 1 if dtype[0] == "f" else np.iinfo(dtype).max
    sample_image = sample_image // 4 + 80  # Nothing is clipped.
    gray = sample_image[..., 1]
    color_result = up.run(sample_image)
    gray_result = up.run(np.dstack([gray] * 3)) @ [0.299, 0.587, 0.114]
    for channels, expected in [([gray], gray_result), ([sample_image], color_result)]:
        for alpha in ([], [np.full_like(gray, 255)]):
            img = np.dstack(channels + alpha).astype(float)
            img = (img * max_value / 255).astype(dtype)
            result = up.run(img)
            assert (result.dtype, result.shape) == (img.dtype, (80, 104, img.shape[2]))
            colors = np.squeeze(result[..., : result.shape[2] - len(alpha)]).astype(float) * 255 / max_value
            assert np.abs(colors - expected).mean() < 0.4
            assert not alpha or (result[..., -1] == max_value).all()


def test_run_supports_layouts_batches_channel_orders_and_strides(tiny_model_path, upscaler, sample_image):
    expected = upscaler.run(sample_image)
    planar = Upscaler(tiny_model_path, device="cpu", precision="fp32", layout="chw")
    bgr = Upscaler(tiny_model_path, device="cpu", precision="fp32", channel_order="bgr")
    batch = np.stack([~sample_image, sample_image])
    frozen = np.asfortranarray(sample_image)
    frozen.flags.writeable = False
    results = [
        planar.run(sample_image.transpose(2, 0, 1)).transpose(1, 2, 0),
        planar.run(batch.transpose(0, 3, 1, 2))[1].transpose(1, 2, 0),
        upscaler.run(batch)[1],
        bgr.run(sample_image[..., ::-1])[..., ::-1],
        bgr.run(np.dstack([sample_image[..., ::-1], np.zeros_like(sample_image[..., 0])]))[..., 2::-1],
        upscaler.run(frozen),
        upscaler.run(torch.tensor(sample_image)).numpy(),
    ]
    assert all(compute_max_abs_error(result, expected) <= 1 for result in results)
    assert planar.run(sample_image[..., 0]).shape == upscaler.run(sample_image[..., 0]).shape == (80, 104)


def test_run_does_not_bleed_color_from_transparent_pixels(default_upscaler):
    y, x = np.mgrid[-24:24, -24:24]
    alpha = np.clip((14 - np.hypot(y, x)) / 3, 0, 1) * 255
    img = np.dstack([np.where(alpha[..., None] >= 1, (220, 30, 30), (0, 255, 0)), alpha]).astype(np.uint8)
    result = default_upscaler.run(img).astype(int)
    assert result[..., 1][result[..., 3] > 0].max() < 40
    assert (result[96, 96, 3], result[0, 0, 3]) == (255, 0)
    assert np.abs(np.diff(result[96, :, 3])).max() < 45


@pytest.mark.parametrize(
    ("mode", "expected_mode"),
    [("RGB", "RGB"), ("RGBA", "RGBA"), ("L", "L"), ("LA", "LA"), ("P", "RGB"), ("1", "L"), ("CMYK", "RGB")],
)
def test_run_returns_pil_image_for_pil_input(tiny_model_path, upscaler, sample_image, mode, expected_mode):
    image = Image.fromarray(sample_image).convert(mode)
    image.info["dpi"] = (300, 300)
    result = Upscaler(tiny_model_path, device="cpu", precision="fp32", channel_order="bgr", layout="chw").run(image)
    assert (result.mode, result.info["dpi"]) == (expected_mode, (300, 300))
    assert (np.asarray(result) == upscaler.run(np.asarray(image.convert(expected_mode)))).all()


def test_run_writes_out_that_overlaps_input(upscaler, sample_image):
    expected = upscaler.run(sample_image)
    canvas = np.zeros((100, 120, 3), np.uint8)
    canvas[:40, :52] = sample_image
    out = canvas[:80, :104]
    assert upscaler.run(canvas[:40, :52], out=out) is out
    assert (out == expected).all() and not canvas[80:].any() and not canvas[:, 104:].any()


def test_run_returns_independent_results_across_threads(tiny_model_path, rng):
    up = Upscaler(tiny_model_path, device="cpu", tile=16)
    frames = list(rng.integers(256, size=(16, 30, 30, 3), dtype=np.uint8))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(up.run, frames))
    assert all((result == up.run(frame)).all() for result, frame in zip(results, frames, strict=True))


def test_stream_is_lazy_and_ordered_with_reused_buffer(upscaler):
    buffer, read_indices = np.empty((16, 16, 3), np.uint8), []

    def generate_frames():
        for index in itertools.count():
            read_indices.append(index)
            buffer[:] = index
            yield buffer

    upscaler.warmup(16, 16)
    results = list(itertools.islice(upscaler.stream(generate_frames()), 20))
    assert all((result == upscaler.run(np.full_like(buffer, index))).all() for index, result in enumerate(results))
    assert len(read_indices) <= 24


def test_stream_delivers_results_before_invalid_frame(upscaler, sample_image):
    results = []
    with pytest.raises(InputTypeError):
        for result in upscaler.stream([sample_image, sample_image, None, sample_image]):
            results.append(result)
    assert len(results) == 2


def test_run_raises_when_tile_fails(tiny_model_path, sample_image, monkeypatch):
    up = Upscaler(tiny_model_path, device="cpu", tile=16)
    expected, run, calls = up.run(sample_image), ExecutionContextPool.run, itertools.count()

    def fail_third_request(pool, request):
        if next(calls) == 2:
            raise BackendError("no")
        run(pool, request)

    monkeypatch.setattr(ExecutionContextPool, "run", fail_third_request)
    with pytest.raises(BackendError):
        up.run(sample_image)
    assert (up.run(sample_image) == expected).all()


def test_run_reduces_tile_size_when_out_of_memory(tiny_model_path, upscaler, rng, monkeypatch):
    img = rng.integers(256, size=(150, 200, 3), dtype=np.uint8)
    expected, run = upscaler.run(img), ExecutionContextPool.run

    def run_with_memory_limit(pool, request):
        if request.sizes["height"] * request.sizes["width"] > 3000:
            raise OutOfMemoryError("Out of memory.")
        run(pool, request)

    monkeypatch.setattr(ExecutionContextPool, "run", run_with_memory_limit)
    assert compute_max_abs_error(Upscaler(tiny_model_path, device="cpu", precision="fp32").run(img), expected) <= 1


@pytest.mark.parametrize(
    ("img", "error", "message"),
    [
        (None, TypeError, "NoneType.*not have been read"),
        ("photo.png", TypeError, "not str"),
        (np.zeros((4, 4, 3), np.int64), TypeError, "int64.*uint8"),
        (np.zeros((4, 4), bool), TypeError, "bool"),
        (np.zeros((0, 4, 3), np.uint8), ValueError, "empty"),
        (np.zeros(4, np.uint8), ValueError, "H×W"),
        (np.zeros((1, 1, 4, 4, 3), np.uint8), ValueError, "batch"),
        (np.zeros((3, 8, 8), np.uint8), ValueError, "layout='chw'"),
        (np.float32([[0.5, np.nan]]), ValueError, "NaN"),
        (np.float32([[0.5, np.inf]]), ValueError, "infinity"),
        (np.full((4, 4, 3), 200.0), ValueError, r"\[0, 1\]"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 4)), ValueError, "megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_run_rejects_invalid_image(upscaler, img, error, message):
    with pytest.raises(error, match=message) as raised:
        upscaler.run(img)
    assert isinstance(raised.value, SRError)


@pytest.mark.parametrize(
    "out",
    [np.zeros((80, 104, 3), np.float32), np.zeros((80, 104), np.uint8), np.broadcast_to(np.uint8(0), (80, 104, 3))],
)
def test_run_rejects_invalid_out(upscaler, sample_image, out):
    with pytest.raises(InputError, match="out is"):
        upscaler.run(sample_image, out=out)


@pytest.mark.parametrize(
    "option",
    [
        {"backend": "cuda"},
        {"precision": "half"},
        {"tile": -1},
        {"tile": 1.5},
        {"streams": 0},
        {"detail": 1.5},
        {"detail": float("nan")},
        {"channel_order": "gbr"},
        {"layout": None},
    ],
    ids=str,
)
def test_constructor_names_invalid_option(option):
    with pytest.raises(OptionError, match=f"{next(iter(option))} cannot be"):
        Upscaler(**option)


def test_constructor_rejects_unavailable_precision(tiny_model_path):
    with pytest.raises(BackendError, match="does not compute in bf16"):
        Upscaler(backend="onnxruntime", device="cpu", precision="bf16")
    with pytest.raises((ModelError, BackendError), match="int8"):
        Upscaler(tiny_model_path, device="cpu", precision="int8")


def test_run_raises_after_close(tiny_model_path, sample_image):
    with Upscaler(tiny_model_path) as up:
        up.run(sample_image)
    with pytest.raises(SRError, match="closed"):
        up.run(sample_image)


SIDE_EFFECT_PROBE = """
import sys

def print_audit_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen", "os.fork"):
        print(event, arguments)

import sdk
assert not {"torch", "openvino", "onnxruntime", "av", "cv2"} & set(sys.modules)
sys.addaudithook(print_audit_event)
import numpy as np
for backend in ("openvino", "onnxruntime"):
    sdk.Upscaler("dtsn_x4.plan", backend=backend, device="cpu").run(np.zeros((8, 8, 3), np.uint8))
assert not {"torch", "openvino_telemetry"} & set(sys.modules)
"""


def test_run_imports_no_torch_and_has_no_side_effects(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", SIDE_EFFECT_PROBE], env={"HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "socket" not in process.stdout and "fork" not in process.stdout
    assert not list(tmp_path.iterdir())


def test_close_in_creation_order_keeps_sigint_handling():
    program = """
import gc, signal, sys, numpy, sdk
signal.signal(signal.SIGINT, signal.default_int_handler)
upscalers = [sdk.Upscaler("fast_x4", backend="openvino") for _ in range(2)]
[up.run(numpy.zeros((16, 16, 3), "uint8")) for up in upscalers]
while upscalers:
    upscalers.pop(0).close()
    gc.collect()
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    sys.exit(7)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 7
