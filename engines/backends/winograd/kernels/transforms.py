"""The one-dimensional transforms of F(4, 3) and F(6, 3). `weight_packing` has those of the filters.

The input transforms start from differences, so a constant input gives exact zeros, and flat areas stay flat in FP32.
"""

from collections.abc import Callable, Sequence

from engines.backends.winograd.kernels.simd import FLOAT, Value

Transform = Callable[[Sequence[Value]], list[Value]]


def _add_multiple(addend: Value, factor: float, value: Value) -> Value:
    if value.element_type == FLOAT:
        return value.multiply_add(factor, addend)
    return addend + value * factor if factor > 0 else addend - value * -factor


def _transform_input_4(d: Sequence[Value]) -> list[Value]:
    even_4, odd_4 = _add_multiple(d[4], -4, d[2]), _add_multiple(d[3], -4, d[1])
    even_1, odd_1 = d[4] - d[2], d[3] - d[1]
    return [
        _add_multiple(even_1, 4, d[0] - d[2]),
        even_4 + odd_4,
        even_4 - odd_4,
        _add_multiple(even_1, 2, odd_1),
        _add_multiple(even_1, -2, odd_1),
        _add_multiple(d[5] - d[3], -4, odd_1),
    ]


def _transform_output_4(m: Sequence[Value]) -> list[Value]:
    """The filters' last position is divided by 4, which keeps integer filters within int16."""
    sum_1, difference_1, sum_2, difference_2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + sum_1 + sum_2,
        _add_multiple(difference_1, 2, difference_2),
        _add_multiple(sum_1, 4, sum_2),
        _add_multiple(difference_1, 4, _add_multiple(m[5], 2, difference_2)),
    ]


def _transform_input_6(d: Sequence[Value]) -> list[Value]:
    low_even, high_even, low_odd, high_odd = d[2] - d[4], d[6] - d[4], d[1] - d[3], d[5] - d[3]
    even_1, odd_1 = _add_multiple(low_even + high_even, -2.25, d[4]), _add_multiple(low_odd + high_odd, -2.25, d[3])
    even_2, odd_2 = _add_multiple(high_even, 0.25, low_even), _add_multiple(low_odd, 4, high_odd)
    even_3, odd_3 = _add_multiple(high_even, 4, low_even), _add_multiple(high_odd, 4, low_odd)
    return [
        _add_multiple(d[0] - d[6], -5.25, low_even),
        even_1 + odd_1,
        even_1 - odd_1,
        _add_multiple(even_2, 0.5, odd_2),
        _add_multiple(even_2, -0.5, odd_2),
        _add_multiple(even_3, 0.5, odd_3),
        _add_multiple(even_3, -0.5, odd_3),
        _add_multiple(d[7] - d[1], -5.25, high_odd),
    ]


def _transform_output_6(m: Sequence[Value]) -> list[Value]:
    sums, differences = [m[i] + m[i + 1] for i in (1, 3, 5)], [m[i] - m[i + 1] for i in (1, 3, 5)]
    return [
        _add_multiple(m[0] + sums[0] + sums[1], 32, sums[2]),
        _add_multiple(_add_multiple(differences[0], 2, differences[1]), 16, differences[2]),
        _add_multiple(_add_multiple(sums[0], 4, sums[1]), 8, sums[2]),
        _add_multiple(_add_multiple(differences[0], 8, differences[1]), 4, differences[2]),
        _add_multiple(_add_multiple(sums[0], 16, sums[1]), 2, sums[2]),
        _add_multiple(m[7] + differences[0] + differences[2], 32, differences[1]),
    ]


INPUT_TRANSFORMS: dict[int, Transform] = {4: _transform_input_4, 6: _transform_input_6}
"""Bᵀd, by tile size."""
OUTPUT_TRANSFORMS: dict[int, Transform] = {4: _transform_output_4, 6: _transform_output_6}
"""Aᵀm, by tile size."""
