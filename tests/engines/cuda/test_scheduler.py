"""The real scheduler and executors, observed from the simulated device."""

import itertools
import threading

import numpy as np
import pytest

from sdk import BackendError, OutOfMemoryError, SRError, Upscaler
from tests.support.models import compute_max_abs_error
from tests.support.simulated.drivers import GPUArray
from tests.support.simulated.gpu import FOREIGN_CONTEXT

SEEDS = range(6)
FLAG_BYTES = 256 + 4
"""At most: the overflow flag, after alignment."""


@pytest.fixture
def expected(tiny_model_path, sample_image):
    return Upscaler(tiny_model_path, device="cpu", precision="fp32").run(sample_image)


def check_each_order(gpu, upscaler, image, expected):
    for seed in SEEDS:
        gpu.random.seed(seed)
        try:
            upscaler.run(~image)  # It leaves wrong values in the buffers.
            yield compute_max_abs_error(upscaler.run(image), expected) <= 1
        except SRError:
            yield False


@pytest.mark.parametrize("tile", [0, 24])
def test_run_matches_cpu_in_any_order_of_streams(simulated_gpu, tiny_model_path, sample_image, expected, tile):
    upscaler = Upscaler(tiny_model_path, precision="fp32", tile=tile)
    assert all(check_each_order(simulated_gpu, upscaler, sample_image, expected))


def test_simulation_detects_a_missing_host_wait(simulated_gpu, tiny_model_path, sample_image, expected, monkeypatch):
    upscaler = Upscaler(tiny_model_path, precision="fp32", tile=0)
    with monkeypatch.context() as patch:
        patch.setattr(simulated_gpu, "synchronize", lambda event: None)
        assert not any(check_each_order(simulated_gpu, upscaler, sample_image, expected))


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx", "onnxruntime"])
def test_warm_frame_makes_one_graph_launch_one_download_and_no_allocation(
    simulated_gpu, tiny_model_path, sample_image, request, backend
):
    if backend.endswith("rtx"):
        request.getfixturevalue("simulated_rtx")
    upscaler = Upscaler(tiny_model_path, backend=backend.removesuffix("-rtx"))
    upscaler.warmup(*sample_image.shape[:2])
    counts = simulated_gpu.counts
    counts.clear()
    upscaler.run(sample_image)
    assert sum(1 for _ in upscaler.stream([sample_image] * 7)) == 7
    names = "graph_launches", "downloads", "launches", "allocations", "builds"
    assert [counts[name] for name in names] == [8, 8, 0, 0, 0]


def test_run_downloads_straight_into_the_result(simulated_gpu, tiny_model_path, sample_image, monkeypatch):
    upscaler, targets, copy = Upscaler(tiny_model_path), [], simulated_gpu.copy
    monkeypatch.setattr(simulated_gpu, "copy", lambda *arguments: (targets.append(arguments[1]), copy(*arguments)))
    assert upscaler.run(sample_image).ctypes.data == targets[-1]


def test_run_transfers_only_packed_pixels(simulated_gpu, tiny_model_path, sample_image):
    upscaler, counts = Upscaler(tiny_model_path), simulated_gpu.counts
    counts.clear()
    result = upscaler.run(sample_image)
    assert 0 <= counts["uploaded_bytes"] - sample_image.nbytes <= FLAG_BYTES
    assert 0 <= counts["downloaded_bytes"] - result.nbytes <= FLAG_BYTES
    counts.clear()
    upscaler.run(GPUArray.from_host(sample_image))
    assert max(counts["uploaded_bytes"], counts["downloaded_bytes"]) <= 4


def test_detail_0_runs_only_the_deterministic_stage(simulated_gpu, tiny_model_path, sample_image):
    Upscaler(tiny_model_path, detail=0).run(sample_image)
    counts = simulated_gpu.counts
    assert counts["deterministic"] and not counts["stochastic"] + counts["fusion"]


def test_changing_detail_builds_nothing(simulated_gpu, tiny_model_path, sample_image):
    for detail in (1, 0.7, 0.2):
        expected = Upscaler(tiny_model_path, device="cpu", precision="fp32", detail=detail).run(sample_image)
        assert compute_max_abs_error(Upscaler(tiny_model_path, detail=detail).run(sample_image), expected) <= 1
    assert simulated_gpu.counts["builds"] == 1


def test_stream_overlaps_frames_from_one_thread(simulated_gpu, tiny_model_path, sample_image):
    upscaler, thread_ids = Upscaler(tiny_model_path, streams=3, precision="fp32"), set()
    simulated_gpu.before_launch = lambda name: thread_ids.add(threading.get_ident())
    assert len(list(upscaler.stream([sample_image] * 9))) == 9
    assert (simulated_gpu.max_busy_stream_count, thread_ids) == (3, {threading.get_ident()})


def test_run_waits_for_the_callers_stream(simulated_gpu, tiny_model_path, sample_image, expected):
    upscaler, stream = Upscaler(tiny_model_path), simulated_gpu.create_stream()
    for seed in SEEDS:
        simulated_gpu.random.seed(seed)
        image = GPUArray(sample_image.shape, sample_image.dtype)
        simulated_gpu.queue(stream, lambda image=image: np.copyto(image.values, sample_image))
        assert compute_max_abs_error(upscaler.run(image, cuda_stream=stream).values, expected) <= 1


def test_run_waits_for_the_context_that_owns_an_array(simulated_gpu, tiny_model_path, sample_image, expected):
    upscaler = Upscaler(tiny_model_path)
    for seed in SEEDS:
        simulated_gpu.random.seed(seed)
        image = GPUArray(sample_image.shape, sample_image.dtype, FOREIGN_CONTEXT)
        simulated_gpu.queue(simulated_gpu.foreign_stream, lambda image=image: np.copyto(image.values, sample_image))
        assert compute_max_abs_error(upscaler.run(image).values, expected) <= 1


def test_failed_tile_fails_the_call_and_leaves_no_work(simulated_gpu, tiny_model_path, sample_image, expected):
    upscaler, launch_numbers = Upscaler(tiny_model_path, tile=16), itertools.count()

    def fail_third_launch(graph_name):
        if next(launch_numbers) == 2:
            raise RuntimeError("an illegal instruction")

    simulated_gpu.before_launch = fail_third_launch
    with pytest.raises(BackendError, match="graph: an illegal instruction"):
        upscaler.run(~sample_image)
    assert not any(simulated_gpu.streams.values())
    assert compute_max_abs_error(upscaler.run(sample_image), expected) <= 1


def test_tile_size_follows_free_memory(simulated_gpu, tiny_model_path, rng):
    image = rng.integers(256, size=(200, 200, 3), dtype=np.uint8)
    simulated_gpu.capacity = 6_000_000
    result = Upscaler(tiny_model_path, precision="fp32").run(image)
    assert simulated_gpu.counts["fusion"] > 4
    assert compute_max_abs_error(result, Upscaler(tiny_model_path, device="cpu", precision="fp32").run(image)) <= 1


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_tiles_shrink_when_memory_runs_out(simulated_gpu, tiny_model_path, rng, caplog, backend):
    image = rng.integers(256, size=(200, 200, 3), dtype=np.uint8)
    upscaler = Upscaler(tiny_model_path, backend=backend, precision="fp32")
    simulated_gpu.hidden_bytes = simulated_gpu.capacity - 500_000
    expected = Upscaler(tiny_model_path, device="cpu", precision="fp32").run(image)
    assert compute_max_abs_error(upscaler.run(image), expected) <= 1
    assert "out of memory" in caplog.text
    simulated_gpu.hidden_bytes = simulated_gpu.capacity
    with pytest.raises(OutOfMemoryError, match=r"(smallest|minimum) tile"):
        upscaler.run(image[..., 0])


@pytest.mark.slow
def test_run_upscales_24_megapixels_under_a_memory_limit(simulated_gpu, tiny_model_path, rng):
    image = np.tile(rng.integers(256, size=(400, 600, 3), dtype=np.uint8), (10, 10, 1))
    upscaler = Upscaler(tiny_model_path, precision="fp32", detail=0)
    simulated_gpu.hidden_bytes = simulated_gpu.capacity - 200_000_000
    expected = Upscaler(tiny_model_path, device="cpu", precision="fp32", detail=0).run(image)
    assert np.abs(np.subtract(upscaler.run(image), expected, dtype=np.int16)).max() <= 1


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_close_frees_device_and_pinned_memory(simulated_gpu, tiny_model_path, sample_image, backend):
    with Upscaler(tiny_model_path, backend=backend, tile=16) as upscaler:
        upscaler.run(sample_image)
        assert simulated_gpu.used_bytes and simulated_gpu.pinned_bytes
    assert (simulated_gpu.used_bytes, simulated_gpu.pinned_bytes) == (0, 0)
