import numpy as np
import pytest

from engines.cuda import pinned_pool
from engines.cuda.bindings import BindingsDevice


@pytest.fixture
def pool(simulated_gpu):
    return pinned_pool.PinnedBufferPool(BindingsDevice(0))


def test_allocate_reuses_a_buffer_only_after_its_last_view_is_dropped(pool):
    array = pool.allocate((40, 50), np.uint16)
    address, views = array.ctypes.data, [array[3:, ::2].T, memoryview(array)]
    del array
    while views:
        assert pool.allocate((40, 50), np.uint16).ctypes.data != address
        views.pop()
    assert pool.allocate((40, 50), np.uint16).ctypes.data == address


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 3 * 4096), ("MAX_BUFFER_COUNT", 3)])
def test_allocate_returns_pageable_memory_beyond_the_limit(pool, monkeypatch, limit, value):
    monkeypatch.setattr(pinned_pool, limit, value)
    arrays = [pool.allocate((100,), np.uint8) for _ in range(5)]
    assert list(map(pool.contains, arrays)) == [True, True, True, False, False]
    arrays.clear()
    assert pool.contains(pool.allocate((9000,), np.uint8))


def test_allocate_keeps_few_idle_buffers_over_many_sizes(pool, simulated_gpu):
    for kilobytes in range(4, 400, 4):
        pool.allocate((kilobytes, 1024), np.uint8)
    assert simulated_gpu.pinned_bytes <= 8 * 450 * 1024


def test_find_buffer_rejects_part_of_an_array(pool):
    """The bytes after a part are the caller's, so a download must not use them as its trailer."""
    batch = pool.allocate((2, 8, 8), np.uint8)
    assert pool.find_buffer(batch[None]) is not None
    assert pool.find_buffer(batch[0]) is None and pool.find_buffer(batch.T) is None
