"""`Upscaler` with live sources, asyncio and other processes."""

import asyncio
import itertools
import pickle
import subprocess
import sys
import threading
from contextlib import aclosing

import numpy as np
import pytest

from engines.context_pool import ExecutionContextPool
from sdk import InputTypeError, ModelError, OptionError, Upscaler
from tests.support.models import write_tiny_model

TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def upscaler(tiny_model_path):
    return Upscaler(tiny_model_path, device="cpu", precision="fp32", tile=16)


def make_frame(index):
    return np.full((8, 8, 3), index, np.uint8)


@pytest.mark.parametrize("reuse", [False, True])
def test_stream_yields_result_while_source_blocks(upscaler, reuse):
    delivered = threading.Semaphore(0)

    def generate_frames():
        for index in range(4):
            yield make_frame(index)
            assert delivered.acquire(timeout=TIMEOUT_SECONDS), "the result was held until the next frame"

    for index, result in zip(range(4), upscaler.stream(generate_frames(), reuse=reuse), strict=True):
        assert (result == upscaler.run(make_frame(index))).all()
        delivered.release()


def test_stream_delivers_results_before_source_error(upscaler):
    def generate_frames():
        yield from map(make_frame, range(3))
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(upscaler.stream(generate_frames()))
    assert len(results) == 3
    assert list(upscaler.stream(iter(()))) == []


def test_stream_stops_its_threads_when_closed(upscaler):
    before = set(threading.enumerate())
    results = upscaler.stream(make_frame(0) for _ in itertools.count())
    next(results)
    results.close()
    assert not [thread for thread in set(threading.enumerate()) - before if "sr-" in thread.name]


@pytest.mark.parametrize("shape", [(8, 9), (8, 9, 3), (8, 9, 4)])
def test_stream_rejects_single_image(upscaler, shape):
    for stream in (upscaler.stream, upscaler.stream_async):
        with pytest.raises(InputTypeError, match="one image"):
            stream(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(("shape", "expected"), [((2, 8, 9), (16, 18)), ((2, 8, 9, 3), (16, 18, 3))])
def test_stream_accepts_stacked_frames(upscaler, shape, expected):
    assert [result.shape for result in upscaler.stream(np.zeros(shape, np.uint8))] == [expected] * 2


def test_run_async_matches_run(upscaler, sample_image):
    async def run_concurrently():
        return await asyncio.gather(upscaler.run_async(sample_image), upscaler.run_async(~sample_image, scale=3))

    first, second = asyncio.run(run_concurrently())
    assert (first == upscaler.run(sample_image)).all() and (second == upscaler.run(~sample_image, scale=3)).all()
    with pytest.raises(InputTypeError):
        asyncio.run(upscaler.run_async(None))


@pytest.mark.parametrize("method", ["run_async", "stream_async"])
def test_async_cancellation_skips_remaining_tiles(upscaler, monkeypatch, caplog, method):
    started, cancelled, finished_requests, run = threading.Event(), threading.Event(), [], ExecutionContextPool.run

    def run_after_cancellation(pool, request):
        started.set()
        assert cancelled.wait(TIMEOUT_SECONDS)
        run(pool, request)
        finished_requests.append(request)

    async def upscale(image):
        return await (upscaler.run_async(image) if method == "run_async" else anext(upscaler.stream_async([image])))

    async def cancel_upscale():
        task = asyncio.create_task(upscale(np.zeros((160, 160, 3), np.uint8)))
        await asyncio.to_thread(started.wait, TIMEOUT_SECONDS)
        task.cancel()
        await asyncio.sleep(0.05)
        assert not task.done(), "it must wait for the tile in progress"
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    monkeypatch.setattr(ExecutionContextPool, "run", run_after_cancellation)
    asyncio.run(cancel_upscale())
    assert 1 <= len(finished_requests) <= 2 and not caplog.records
    assert upscaler.run(make_frame(0)).shape == (16, 16, 3)


@pytest.mark.parametrize("reuse", [False, True])
def test_stream_async_yields_result_while_source_waits(upscaler, reuse):
    async def consume():
        delivered, buffer = asyncio.Semaphore(0), make_frame(0)

        async def generate_frames():
            for index in range(6):
                buffer[:] = index
                yield buffer
                if index % 2:
                    await delivered.acquire()
                    await delivered.acquire()

        results = []
        async for result in upscaler.stream_async(generate_frames(), reuse=reuse):
            results.append(result)
            delivered.release()
        return results

    results = asyncio.run(asyncio.wait_for(consume(), TIMEOUT_SECONDS))
    assert np.array_equal(results, [upscaler.run(make_frame(index)) for index in range(6)])


def test_stream_async_delivers_results_before_invalid_frame(upscaler):
    results = []

    async def consume():
        async for result in upscaler.stream_async([make_frame(1), make_frame(2), None, make_frame(3)]):
            results.append(result)

    with pytest.raises(InputTypeError):
        asyncio.run(consume())
    assert len(results) == 2


def test_stream_async_bounds_read_ahead_and_leaves_no_task(upscaler):
    indices = itertools.count()

    async def consume():
        async with aclosing(upscaler.stream_async(make_frame(0) for _ in indices)) as results:
            await anext(results)
            await asyncio.sleep(0.1)
        return asyncio.all_tasks()

    assert len(asyncio.run(consume())) == 1
    assert next(indices) <= 4


def test_pickled_upscaler_works_from_another_directory(tiny_model_path, sample_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_model_path.parent)
    original = Upscaler(tiny_model_path.name, device="cpu", detail=0.5, channel_order="bgr")
    monkeypatch.chdir(tmp_path)
    first, second = (pickle.loads(pickle.dumps(original)) for _ in range(2))
    assert (first.run(sample_image) == original.run(sample_image)).all()
    first.close()
    assert (second.run(sample_image) == original.run(sample_image)).all() and second.info == original.info
    with pytest.raises(OptionError, match="closed"):
        pickle.loads(pickle.dumps(first)).run(sample_image)


def test_pickled_upscaler_rejects_changed_model(tmp_path, sample_image):
    data = pickle.dumps(Upscaler(write_tiny_model(tmp_path), device="cpu"))
    write_tiny_model(tmp_path, scale=3)
    with pytest.raises(ModelError, match="has changed"):
        pickle.loads(data).run(sample_image)


FORK = """
import faulthandler, os, sys, warnings
import numpy as np
from sdk import SRError, Upscaler

warnings.simplefilter("ignore", DeprecationWarning)
image, options = np.full((40, 40, 3), 99, np.uint8), {"backend": sys.argv[1], "device": "cpu", "tile": 16}
inherited = Upscaler("fast_x2", **options)
expected = inherited.run(image)
with Upscaler("fast_x2", **options) as closed:
    closed.run(image)
if os.fork() == 0:
    faulthandler.dump_traceback_later(60, exit=True)
    for get_upscaler in (lambda: inherited, lambda: Upscaler("fast_x2", **options)):
        try:
            with get_upscaler() as upscaler:
                print((upscaler.run(image) == expected).all(), flush=True)
        except SRError as error:
            print(type(error).__name__, flush=True)
    os._exit(0)
os.wait()
print((inherited.run(image) == expected).all())
"""


@pytest.mark.parametrize(
    ("backend", "outcome"),
    [("auto", "True"), ("openvino", "BackendError"), pytest.param("onnxruntime", "True", marks=pytest.mark.slow)],
)
def test_forked_child_works_or_raises(backend, outcome):
    process = subprocess.run([sys.executable, "-c", FORK, backend], capture_output=True, text=True, timeout=120)
    assert process.stdout.split() == [outcome, outcome, "True"], process.stderr


def test_fingerprint_depends_on_channel_order_and_layout(tiny_model_path):
    options = [{}, {"channel_order": "bgr"}, {"layout": "chw"}, {"channel_order": "bgr", "layout": "chw"}]
    assert len({Upscaler(tiny_model_path, device="cpu", **option).fingerprint for option in options}) == len(options)
