"""Per-pixel instructions as vector code. Every value is FP32 in registers, whatever its type in memory."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from engines.backends.winograd.kernels.block import BlockKernel
from engines.backends.winograd.kernels.simd import FLOAT, HALF, INT8, INT32, Value
from engines.backends.winograd.kernels.specs import Instruction, PointwiseSpec

_ROUNDING_OFFSET = 1.5 * 2**23
"""Adding it rounds a small float to the nearest even integer, and leaves that in the low bits of the mantissa."""
_EXP2_COEFFICIENTS = (1.535336188e-4, 1.339887440e-3, 9.618437357e-3, 5.550332471e-2, 2.402264791e-1, 6.931472028e-1, 1)
"""The minimax polynomial for 2**x on [-0.5, 0.5], highest degree first. Its relative error is 2e-8."""
_MAX_EXPONENT = 60
_ELEMENT_TYPES = {"float32": FLOAT, "float16": HALF, "uint8": INT8, "bool": INT8}


def _emit_sigmoid(value: Value) -> Value:
    exponent = (value * -math.log2(math.e)).maximum(-_MAX_EXPONENT).minimum(_MAX_EXPONENT)
    shifted = exponent + _ROUNDING_OFFSET
    fraction = exponent - (shifted - _ROUNDING_OFFSET)
    polynomial = value.coerce(_EXP2_COEFFICIENTS[0])
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        polynomial = polynomial.multiply_add(fraction, coefficient)
    power = (shifted.convert("bitcast", INT32) + 127).apply("shl", 23).convert("bitcast", FLOAT)
    return value.coerce(1) / polynomial.multiply_add(power, 1)


_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "copy": lambda x: x,
    "add": Value.__add__,
    "sub": Value.__sub__,
    "mul": Value.__mul__,
    "div": Value.__truediv__,
    "min": Value.minimum,
    "max": Value.maximum,
    "affine": Value.multiply_add,
    "relu": lambda x: x.maximum(0),
    "prelu": lambda x, slope: x.compare("<", 0).select(x * slope, x),
    "sigmoid": _emit_sigmoid,
    "abs": lambda x: x.call_intrinsic("fabs"),
    "floor": lambda x: x.call_intrinsic("floor"),
    "trunc": lambda x: x.call_intrinsic("trunc"),
    "round": lambda x: x.call_intrinsic("rint"),
    "round_to_half": lambda x: x.convert("fptrunc", HALF).convert("fpext", FLOAT),
    "saturate": lambda x: x.maximum(0).minimum(255),
    "greater": lambda x, y: x.compare(">", y).select(x.coerce(1), 0),
    "where": lambda condition, x, y: condition.compare("!=", 0).select(x, y),
}


def _load_floats(address: Value, dtype: str, lane_count: int, vector_width: int) -> Value:
    value = address.load(_ELEMENT_TYPES[dtype], lane_count).resize(vector_width)
    if value.element_type == INT8:
        return value.convert("zext", INT32).convert("sitofp", FLOAT)
    return value.convert("fpext", FLOAT) if value.element_type == HALF else value


def _store_floats(address: Value, dtype: str, lane_count: int, value: Value) -> None:
    if _ELEMENT_TYPES[dtype] == INT8:
        value = (value + _ROUNDING_OFFSET).convert("bitcast", INT32).convert("trunc", INT8)
    elif _ELEMENT_TYPES[dtype] == HALF:
        value = value.convert("fptrunc", HALF)
    address.store(value.resize(lane_count))


class ExpressionEmitter:
    """Emits a kernel's instructions. A value is a list of vectors of `vector_width` channels."""

    def __init__(self, kernel: BlockKernel, spec: PointwiseSpec, vector_width: int) -> None:
        self._kernel, self._instructions, self._width = kernel, spec.instructions, vector_width

    def emit_pixel(self, row: Value, column: Value) -> None:
        """Evaluate all the channels of one pixel. No memory past the pixel's own channels is accessed."""
        values: dict[tuple[int, int], Value] = {}

        def evaluate(index: int, channel: int) -> Value:
            # Depth first, so that few vectors are live at once.
            if (index, channel) not in values:
                instruction = self._instructions[index]
                if instruction.op == "select":
                    values[index, channel] = self._emit_select(instruction, channel, evaluate)
                else:
                    inputs = [evaluate(source, channel) for source in instruction.inputs]
                    lane_count = min(self._width, instruction.channel_count - channel)
                    values[index, channel] = self._emit(instruction, inputs, row, column, channel, lane_count)
            return values[index, channel]

        for index, instruction in enumerate(self._instructions):
            for channel in range(0, instruction.channel_count, self._width) if instruction.op == "store" else ():
                evaluate(index, channel)

    def emit_epilogue(self, result: Value, row: Value | int, column: Value, channel: Value) -> None:
        """Evaluate one vector of channels of one pixel, given the convolution's `result` for them."""
        values, lane_count = [result], min(self._width, self._instructions[0].channel_count)
        for instruction in self._instructions[1:]:
            inputs = [values[source] for source in instruction.inputs]
            values.append(self._emit(instruction, inputs, row, column, channel, lane_count))

    def _emit(
        self,
        instruction: Instruction,
        inputs: Sequence[Value],
        row: Value | int,
        column: Value,
        channel: Value | int,
        lane_count: int,
    ) -> Value:
        if instruction.op == "constant":
            return (self._kernel.constants + channel * 4 + instruction.location).load(FLOAT, self._width)
        if instruction.op not in ("load", "store"):
            return _ELEMENTWISE[instruction.op](*inputs)
        operand = self._kernel.operands[instruction.location]
        address = operand.get_address(row, column) + channel * np.dtype(operand.spec.dtype).itemsize
        if instruction.op == "load":
            return _load_floats(address, operand.spec.dtype, lane_count, self._width)
        _store_floats(address, operand.spec.dtype, lane_count, inputs[0])
        return inputs[0]

    def _emit_select(self, instruction: Instruction, channel: int, evaluate: Callable[[int, int], Value]) -> Value:
        width = self._width
        origins = [
            ((source, index - index % width), index % width)
            for source in instruction.inputs
            for index in range(self._instructions[source].channel_count)
        ]
        selected = [origins[index] for index in instruction.channels[channel : channel + width]]
        selected += selected[-1:] * (width - len(selected))
        first, *others = dict.fromkeys(vector for vector, _ in selected)
        result, lanes = evaluate(*first), [lane for _, lane in selected]
        for other in others:
            lanes = [lane + width * (vector == other) for (vector, _), lane in zip(selected, lanes, strict=True)]
            result = result.shuffle(lanes, evaluate(*other))
            is_pending = [vector in others[others.index(other) + 1 :] for vector, _ in selected]
            lanes = [selected[index][1] if is_pending[index] else index for index in range(width)]
        return result.shuffle(lanes)
