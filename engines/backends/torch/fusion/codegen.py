"""Generates one CUDA kernel for a tree of pointwise and layout operations.

A thread computes a small block of the result. The positions within the block are compile-time constants, so the index
arithmetic of a pixel shuffle folds away, and adjacent loads and stores become vector accesses. Image sizes are kernel
parameters, so one kernel serves every size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch

from engines.backends.torch.fusion.kernels import VECTOR_BYTES

C_TYPES = {torch.float32: "float", torch.float16: "half", torch.uint8: "unsigned char", torch.bool: "bool"}
MAX_UNROLLED_SIZE = 64
"""Of a static axis whose positions each have code of their own."""
_CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class Dim:
    """The size of an axis. A static size is compiled into the kernel."""

    size: int
    is_static: bool
    factor: int = 1
    """Of a dynamic size: a number that always divides it."""


@dataclass(frozen=True)
class Index:
    """A constant plus a sum of C variables with integer coefficients."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    @classmethod
    def from_variable(cls, name: str) -> "Index":
        """Return the index that equals the C variable `name`."""
        return cls(0, ((name, 1),))

    def __add__(self, other: "Index | int") -> "Index":
        other = other if isinstance(other, Index) else Index(other)
        return Index(self.constant + other.constant, self.terms + other.terms)

    def __mul__(self, factor: int) -> "Index":
        return Index(self.constant * factor, tuple((name, value * factor) for name, value in self.terms))

    def __str__(self) -> str:
        return f"({' + '.join([*(f'{name} * {value}' for name, value in self.terms), str(self.constant)])})"


Position = tuple[Index, ...]
Emitter = Callable[["KernelWriter", Position], str]
"""Returns a C expression of type float for the element at a position."""


@dataclass(eq=False)
class Expression:
    """A tensor, or the operation that would compute it from `operands`."""

    dims: tuple[Dim, ...]
    dtype: torch.dtype
    tensor: torch.Tensor | None = None
    constant: np.ndarray | None = None
    """The tensor's values, if they are known at compile time."""
    operands: tuple["Expression", ...] = ()
    emit: Emitter | None = None
    has_branches: bool = False
    """Its code depends on the position along a static axis, which should therefore be unrolled."""
    name: str = ""
    """Identifies the operation within its graph."""
    aligned: "Expression | None" = field(default=None, repr=False)
    """The same image with zero channels appended, which its convolutions share."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The current size of each axis."""
        return tuple(dim.size for dim in self.dims)

    def list_nodes(self) -> list["Expression"]:
        """Return this expression and all that it reads, once each, in a repeatable order."""
        nodes = [self]
        for node in nodes:
            nodes.extend(operand for operand in dict.fromkeys(node.operands) if operand not in nodes)
        return nodes


def get_memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the axes from the outermost in memory, or None unless `tensor` is contiguous or channels-last."""
    if tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return _CHANNELS_LAST
    return tuple(range(tensor.ndim)) if tensor.is_contiguous() else None


def format_float(value: float) -> str:
    """Return `value` as a C expression of type float."""
    return f"({float(value)!r}f)" if math.isfinite(value) else f"({np.sign(np.nan_to_num(value))}f / 0.0f)"


def get_block_shape(expression: Expression) -> tuple[int, ...]:
    """Return the elements along each axis that one thread computes."""
    has_branches = any(node.has_branches for node in expression.list_nodes())
    max_unrolled = MAX_UNROLLED_SIZE if has_branches else 4

    def get_length(dim: Dim) -> int:
        if dim.is_static:
            return dim.size if dim.size <= max_unrolled else math.gcd(dim.size, 8)
        return dim.factor if dim.factor <= 4 else math.gcd(dim.factor, 4)

    shape = [get_length(dim) for dim in expression.dims]
    while math.prod(shape) > 2 * MAX_UNROLLED_SIZE:  # Longer code would be slow to compile.
        shape[shape.index(max(shape))] = 1
    return tuple(shape)


class KernelWriter:
    """Writes the kernel `run(output, thread_count, *parameters)` for one expression."""

    def __init__(self, expression: Expression) -> None:
        self._root, self._nodes = expression, expression.list_nodes()
        self._lines: list[str] = []
        self._variables: dict[tuple[str, str], str] = {}
        self._elements: dict[tuple[Expression, Position], str] = {}
        self.parameters: dict[tuple[int, int | None], str] = {}
        """C declarations, by index in `list_nodes()` and axis. The axis is None for a pointer."""

    def write_kernel(self, memory_order: Sequence[int], *, is_sum: bool) -> str:
        """Return the source. With `is_sum`, each thread stores the float sum of its block, and not the block."""
        root, block_shape = self._root, get_block_shape(self._root)
        origin = self._write_block_origin(memory_order, block_shape)
        positions = [
            tuple(start + offset for start, offset in zip(origin, offsets, strict=True))
            for offsets in product(*map(range, block_shape))
        ]
        values = [self.read(root, position) for position in positions]
        if is_sum:
            self._lines.append(f"output[thread] = {' + '.join(values)};")
        else:
            offsets = [self._get_offset(root, position, memory_order) for position in positions]
            self._write_stores(dict(zip(offsets, values, strict=True)))
        output = f"{'float' if is_sum else C_TYPES[root.dtype]}* __restrict__ output"
        parameters = ", ".join([output, "long long thread_count", *self.parameters.values()])
        prologue = [
            "const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;",
            "if (thread >= thread_count) return;",
        ]
        body = "".join(f"  {line}\n" for line in (*prologue, *self._lines))
        return f'extern "C" __global__ void run({parameters}) {{\n{body}}}\n'

    def read(self, expression: Expression, position: Position) -> str:
        """Return a float variable with one element. Axes broadcast as in NumPy."""
        trailing = position[len(position) - len(expression.dims) :]
        position = tuple(Index() if dim.size == 1 else i for dim, i in zip(expression.dims, trailing, strict=True))
        if (expression, position) not in self._elements:
            if expression.constant is not None and expression.constant.size == 1:
                code = format_float(expression.constant.item())
            elif expression.emit is None:
                code = self._load(expression, position)
            else:
                code = expression.emit(self, position)
                code = f"to_float(to_half({code}))" if expression.dtype == torch.float16 else code
            self._elements[expression, position] = self.declare("float", code)
        return self._elements[expression, position]

    def declare(self, c_type: str, code: str) -> str:
        """Return a variable that holds `code`. Equal code shares one."""
        if (c_type, code) not in self._variables:
            name = self._variables[c_type, code] = f"v{len(self._variables)}"
            self._lines.append(f"const {c_type} {name} = {code};")
        return self._variables[c_type, code]

    def get_size(self, expression: Expression, axis: int) -> Index:
        """Return the size of an axis. A dynamic one is passed to the kernel divided by its factor."""
        dim, node_index = expression.dims[axis], self._nodes.index(expression)
        if dim.is_static:
            return Index(dim.size)
        name = f"size_{node_index}_{axis}"
        self.parameters[node_index, axis] = f"long long {name}"
        return Index.from_variable(f"int({name})") * dim.factor

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Return the quotient and remainder of a non-negative index."""
        if any(value % divisor for _, value in index.terms):
            quotient, remainder = (self.declare("int", f"unsigned{index} {op} {divisor}") for op in "/%")
            return Index.from_variable(quotient), Index.from_variable(remainder)
        terms = tuple((name, value // divisor) for name, value in index.terms)
        return Index(index.constant // divisor, terms), Index(index.constant % divisor)

    def select(self, index: Index, count: int, emit_case: Callable[[int], str]) -> str:
        """Return `emit_case(index)` for an index below `count`."""
        if not index.terms:
            return emit_case(index.constant)
        return "".join(f"{index} == {case} ? {emit_case(case)} : " for case in range(count - 1)) + emit_case(count - 1)

    def _write_block_origin(self, memory_order: Sequence[int], block_shape: Sequence[int]) -> list[Index]:
        origin, remaining = [Index()] * len(block_shape), "thread"
        for axis in reversed(memory_order):
            count, _ = self.divide(self.get_size(self._root, axis), block_shape[axis])
            if count != Index(1):
                origin[axis] = Index.from_variable(self.declare("int", f"{remaining} % {count}")) * block_shape[axis]
                remaining = self.declare("unsigned", f"{remaining} / {count}")
        return origin

    def _get_offset(self, expression: Expression, position: Position, memory_order: Sequence[int]) -> Index:
        offset = Index()
        for axis in memory_order:
            size = self.get_size(expression, axis)
            if not size.terms:
                offset *= size.constant
            elif offset != Index():
                ((name, factor),) = size.terms
                offset = Index.from_variable(self.declare("long long", f"(long long){offset} * {name}")) * factor
            offset += position[axis]
        return Index(offset.constant, tuple((f"(long long){name}", value) for name, value in offset.terms))

    def _load(self, expression: Expression, position: Position) -> str:
        assert expression.tensor is not None
        memory_order, node_index = get_memory_order(expression.tensor), self._nodes.index(expression)
        assert memory_order is not None
        pointer, c_type = f"input_{node_index}", C_TYPES[expression.dtype]
        self.parameters[node_index, None] = f"const {c_type}* __restrict__ {pointer}"
        start, length, item = _split_offset(self._get_offset(expression, position, memory_order), expression.dtype)
        vector_type = f"Vector<{c_type}, {length}>"
        vector = self.declare(vector_type, f"*reinterpret_cast<const {vector_type}*>({pointer} + {start})")
        return f"{'to_float' if expression.dtype == torch.float16 else 'float'}({vector}.items[{item}])"

    def _write_stores(self, values: dict[Index, str]) -> None:
        c_type = C_TYPES[self._root.dtype]
        convert = "to_half" if c_type == "half" else f"({c_type})"
        for offset in values:
            start, length, item = _split_offset(offset, self._root.dtype)
            if item == 0:
                vector_type = f"Vector<{c_type}, {length}>"
                items = ", ".join(f"{convert}({values[start + index]})" for index in range(length))
                self._lines.append(
                    f"*reinterpret_cast<{vector_type}*>(output + {start}) = {vector_type}{{{{{items}}}}};"
                )


def _split_offset(offset: Index, dtype: torch.dtype) -> tuple[Index, int, int]:
    """Return the start and length of the widest aligned vector that holds an element, and its index in the vector."""
    length = math.gcd(VECTOR_BYTES // dtype.itemsize, *(value for _, value in offset.terms)) if offset.terms else 1
    item = offset.constant % length
    return offset + -item, length, item
