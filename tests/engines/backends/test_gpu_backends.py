"""The behavior of every GPU backend, on the simulated device and on a real one."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from engines.graph.builder import GraphBuilder
from sdk import InputError, Upscaler
from sdk.imaging.resize import make_lr_hr_pair
from sdk.models.catalog import list_pretrained_models
from sdk.models.manifest import SizeConstraints
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.base import make_image_spec
from tests.support.images import make_scene
from tests.support.models import compute_max_abs_error, write_tiny_model


def create_cpu_upscaler(model, **options):
    return Upscaler(model, backend="onnxruntime", device="cpu", precision="fp32", **options)


def run_on_cpu(model, image, **options):
    return create_cpu_upscaler(model, **options).run(image)


@pytest.mark.parametrize("tile", [0, 16])
def test_run_matches_cpu_when_launched_captured_and_replayed(gpu, tiny_model_path, sample_image, tile):
    cpu = create_cpu_upscaler(tiny_model_path)
    with Upscaler(tiny_model_path, backend=gpu.backend, tile=tile) as upscaler:
        info = upscaler.info
        assert (info.backend, info.device, info.precision) == (gpu.backend, "cuda:0", "fp16")
        for shift in range(4):
            image = np.roll(sample_image, shift, axis=0)
            assert compute_max_abs_error(upscaler.run(image), cpu.run(image)) <= 1


@pytest.mark.cuda
@pytest.mark.parametrize("name", list_pretrained_models())
def test_pretrained_model_matches_fp32_on_real_gpu(name, caplog):
    image = make_scene(side=160)[:135, :151]
    with Upscaler(name, device="cuda") as upscaler:
        results = list(upscaler.stream([image] * 9))
    assert compute_max_abs_error(results[0], run_on_cpu(name, image)) <= 1
    assert all(np.array_equal(result, results[0]) for result in results)
    assert "fused kernels cannot be used" not in caplog.text


@pytest.mark.parametrize(
    ("dtype", "channels"), [("uint8", 1), ("uint8", 4), ("uint16", 2), ("float16", 3), ("float32", 4)]
)
def test_run_accepts_every_format_from_host_and_device(gpu, tiny_model_path, rng, dtype, channels):
    max_value = np.iinfo(dtype).max if dtype[0] == "u" else 1
    image = (max_value * rng.random((21, 30, channels))).astype(dtype)
    options = {"tile": 12, "detail": 0.5, "channel_order": "bgr"}
    upscaler = Upscaler(tiny_model_path, backend=gpu.backend, **options)
    expected = run_on_cpu(tiny_model_path, image, **options)
    tolerance = {"uint8": 1, "uint16": 1, "float16": 2e-3, "float32": 1e-5}[dtype]
    assert compute_max_abs_error(upscaler.run(image), expected) <= tolerance
    assert compute_max_abs_error(gpu.download(upscaler.run(gpu.upload(image))), expected) <= tolerance


def test_run_accepts_device_arrays_of_any_strides(gpu, tiny_model_path, sample_image):
    upscaler = Upscaler(tiny_model_path, backend=gpu.backend, tile=16)
    planar = gpu.upload(sample_image.transpose(2, 0, 1).copy())
    source = gpu.view(planar, lambda array: array.swapaxes(0, 2).swapaxes(0, 1)[3:, ::2])
    canvas = gpu.upload(np.full((90, 60, 3), 7, np.uint8))
    out = gpu.view(canvas, lambda array: array[10:84, 4:56])
    assert upscaler.run(source, out=out) is out
    written = gpu.download(canvas)
    assert compute_max_abs_error(written[10:84, 4:56], run_on_cpu(tiny_model_path, sample_image[3:, ::2])) <= 1
    written[10:84, 4:56] = 7
    assert (written == 7).all()


@pytest.mark.parametrize("layout", ["hwc", "chw"])
def test_run_tiles_a_batch_into_one_result(gpu, tiny_model_path, rng, layout):
    batch = rng.integers(256, size=(2, 70, 90, 3) if layout == "hwc" else (2, 3, 70, 90), dtype=np.uint8)
    result = Upscaler(tiny_model_path, backend=gpu.backend, tile=48, layout=layout).run(batch)
    assert compute_max_abs_error(result, run_on_cpu(tiny_model_path, batch, layout=layout)) <= 1


def test_stream_keeps_order_and_never_overwrites_results(gpu, tiny_model_path, rng):
    frames = [rng.integers(256, size=(12 + i % 2 * (i > 8), 20, 3), dtype=np.uint8) for i in range(14)]
    upscaler = Upscaler(tiny_model_path, backend=gpu.backend)
    upscaler.warmup(12, 20)
    expected = list(map(create_cpu_upscaler(tiny_model_path).run, frames))
    host_results, device_results = list(upscaler.stream(frames)), list(upscaler.stream(map(gpu.upload, frames)))
    upscaler.close()
    for results in (host_results, list(map(gpu.download, device_results))):
        assert max(compute_max_abs_error(*pair) for pair in zip(results, expected, strict=True)) <= 1


def test_run_works_while_a_stream_is_suspended(gpu, tiny_model_path, rng):
    frames = rng.integers(256, size=(6, 12, 20, 3), dtype=np.uint8)
    upscaler, expected = Upscaler(tiny_model_path, backend=gpu.backend, streams=2), run_on_cpu(tiny_model_path, frames)
    for index, result in enumerate(upscaler.stream(list(frames))):
        assert compute_max_abs_error(upscaler.run(frames[-index]), expected[-index]) <= 1
        assert compute_max_abs_error(result, expected[index]) <= 1


def test_run_is_thread_safe(gpu, tiny_model_path, rng):
    frames = rng.integers(256, size=(12, 20, 24, 3), dtype=np.uint8)
    with ThreadPoolExecutor(1) as loader:
        upscaler = loader.submit(Upscaler, tiny_model_path, backend=gpu.backend, tile=12).result()
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(upscaler.run, frames))
    assert compute_max_abs_error(np.stack(results), run_on_cpu(tiny_model_path, frames)) <= 1


def test_run_repeats_overflowing_tiles_in_fp32(gpu, tmp_path, caplog):
    model = write_tiny_model(tmp_path, "single", gain=70_000.0)
    image = np.full((20, 40, 3), 100, np.uint8)
    upscaler = Upscaler(model, backend=gpu.backend, tile=16)
    with caplog.at_level(logging.WARNING):
        assert compute_max_abs_error(upscaler.run(image), run_on_cpu(model, image)) <= 1
        assert not caplog.text
        image[:4, :4] = 255
        for result in (upscaler.run(image), *upscaler.stream([image] * 2)):
            assert compute_max_abs_error(result, run_on_cpu(model, image)) <= 1
    assert "overflowed" in caplog.text


@pytest.mark.parametrize("size", [(1, 1), (33, 17), (16, 2049)])
def test_run_pads_or_tiles_sizes_outside_the_profile(gpu, tmp_path, rng, size):
    model = write_tiny_model(tmp_path, "single", sizes=SizeConstraints(multiple=16, smallest=16), multiple=16)
    upscaler = Upscaler(model, backend=gpu.backend, tile=0)
    for shape in (size, (32, 32)):
        image = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
        expected = run_on_cpu(model, image)
        assert compute_max_abs_error(upscaler.run(image), expected) <= 1
        assert compute_max_abs_error(gpu.download(upscaler.run(gpu.upload(image))), expected) <= 1


def test_run_rejects_nan_on_the_device(gpu, tiny_model_path):
    image = np.full((8, 8, 3), 0.5, np.float32)
    image[3, 3, 1] = np.nan
    with pytest.raises(InputError, match="NaN"):
        Upscaler(tiny_model_path, backend=gpu.backend).run(gpu.upload(image))


@pytest.mark.parametrize("pixel_format", ["nv12", "yuv420p10le", "p010le"])
def test_run_on_video_frames_matches_cpu(gpu, tiny_model_path, sample_image, pixel_format):
    av = pytest.importorskip("av")
    frame = av.VideoFrame.from_ndarray(sample_image, "rgb24").reformat(format=pixel_format)
    actual, expected = Upscaler(tiny_model_path, backend=gpu.backend).run(frame), run_on_cpu(tiny_model_path, frame)
    assert compute_max_abs_error(*(f.reformat(format="yuv420p10le").to_ndarray() for f in (actual, expected))) <= (
        4 if pixel_format == "nv12" else 1
    )


def test_fp16_engine_for_16_bit_images_passes_verification(gpu, tiny_model_path, sample_image):
    image = sample_image.astype(np.uint16) * 257
    result = Upscaler(tiny_model_path, backend=gpu.backend, precision="fp16").run(image)
    assert compute_max_abs_error(result, run_on_cpu(tiny_model_path, image)) <= 257


@pytest.mark.slow
def test_run_with_references_matches_cpu(gpu):
    low_resolution, ground_truth = make_lr_hr_pair(make_scene(side=128), 4)
    upscaler, cpu = Upscaler("dhn_x4", backend=gpu.backend, precision="fp32"), create_cpu_upscaler("dhn_x4")
    expected = cpu.run(low_resolution, references=[ground_truth])
    actual = gpu.download(upscaler.run(gpu.upload(low_resolution), references=[ground_truth]))
    assert compute_max_abs_error(actual, expected) <= 1
    assert compute_max_abs_error(expected, cpu.run(low_resolution)) > 9


@pytest.mark.cuda
def test_run_waits_for_the_callers_torch_stream(tiny_model_path, sample_image):
    import torch

    upscaler, side_stream = Upscaler(tiny_model_path, device="cuda"), torch.cuda.Stream()
    pixels = torch.tensor(sample_image).cuda()
    image = torch.zeros_like(pixels)
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(200_000_000)
        image.copy_(pixels)
    result = upscaler.run(image, cuda_stream=side_stream).cpu().numpy()
    assert compute_max_abs_error(result, run_on_cpu(tiny_model_path, sample_image)) <= 1


@pytest.mark.cuda
def test_run_accepts_cupy_arrays(tiny_model_path, sample_image):
    cupy = pytest.importorskip("cupy")
    result = Upscaler(tiny_model_path, device="cuda").run(cupy.asarray(sample_image))
    assert compute_max_abs_error(result.get(), run_on_cpu(tiny_model_path, sample_image)) <= 1


def test_run_detects_an_overflow_that_a_later_relu_would_hide(gpu, tmp_path, monkeypatch):
    graph = GraphBuilder("deterministic")
    values = graph.add_input(make_image_spec("image"))
    # White overflows the first layer. The second subtracts the two infinities.
    for filters in (np.full((2, 3), 25_000.0), np.tile([2**-13, -15 * 2**-17], (3, 1))):
        values = graph.add_node("Relu", graph.add_node("Conv", values, filters[..., None, None]))
    graph.add_output(upsample_nearest(graph, values, 2), make_image_spec("deterministic", 2))
    monkeypatch.setattr("tests.support.models.build_stage_graph", lambda *_: graph.build())
    model, image = write_tiny_model(tmp_path, "single"), np.full((4, 4, 3), 255, np.uint8)
    assert compute_max_abs_error(Upscaler(model, backend=gpu.backend).run(image), run_on_cpu(model, image)) <= 1


@pytest.mark.parametrize("tile", [0, 24])
def test_run_resizes_on_the_device(gpu, tiny_model_path, sample_image, tile):
    upscaler = Upscaler(tiny_model_path, backend=gpu.backend, tile=tile)
    expected = create_cpu_upscaler(tiny_model_path).run(sample_image, size=(57, 90))
    for _ in range(3):
        assert compute_max_abs_error(gpu.download(upscaler.run(gpu.upload(sample_image), size=(57, 90))), expected) <= 1
