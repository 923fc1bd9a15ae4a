import ctypes

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engines.cuda.strided_copy import split_into_2d_copies


@given(st.data())
def test_split_into_2d_copies_covers_any_two_views(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))

    def draw_view(values):
        order = data.draw(st.permutations(range(len(shape))))
        steps = [data.draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
        sizes = [size * abs(step) for size, step in zip(shape, steps, strict=True)]
        array = values[: np.prod(sizes)].reshape([sizes[axis] for axis in order]).transpose(np.argsort(order))
        return array[tuple(slice(None, None, step) for step in steps)]

    source, target = draw_view(np.arange(4096, dtype=np.uint16)), draw_view(np.zeros(4096, np.uint16))
    for copy in split_into_2d_copies(target, source):
        assert min(copy.target_pitch, copy.source_pitch) >= copy.width
        for row in range(copy.height):
            ctypes.memmove(copy.target + row * copy.target_pitch, copy.source + row * copy.source_pitch, copy.width)
    assert (target == source).all()
