"""A thin layer over llvmlite's IR builder: values with arithmetic operators, loops, and memory access by address."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from llvmlite import ir

INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALF, FLOAT, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
_POINTER = INT8.as_pointer()


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or vector in SSA form. Integers are signed, and an address is an INT64."""

    function: "Function"
    llvm: Any

    @property
    def element_type(self) -> Any:
        return getattr(self.llvm.type, "element", self.llvm.type)

    @property
    def lane_count(self) -> int:
        return self.llvm.type.count

    def coerce(self, other: "Value | float") -> "Value":
        """Return `other`, as a constant of this value's type if it is a number."""
        return other if isinstance(other, Value) else self.function.constant(self.llvm.type, other)

    def apply(self, instruction: str, other: "Value | float") -> "Value":
        """Return the result of a binary instruction, named as in llvmlite's `IRBuilder`."""
        return Value(self.function, getattr(self.function.builder, instruction)(self.llvm, self.coerce(other).llvm))

    def _apply_arithmetic(self, instruction: str, other: "Value | float") -> "Value":
        return self.apply(f"f{instruction}" if self.element_type == FLOAT else instruction, other)

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply_arithmetic("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply_arithmetic("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply_arithmetic("mul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.apply("fdiv", other)

    def __floordiv__(self, other: "Value | float") -> "Value":
        return self.apply("udiv", other)

    def __mod__(self, other: "Value | float") -> "Value":
        return self.apply("urem", other)

    def multiply_add(self, factor: "Value | float", addend: "Value | float") -> "Value":
        """Return `self * factor + addend`, with one rounding for floats."""
        if self.element_type != FLOAT:
            return self * factor + addend
        return self.call_intrinsic("fma", self.coerce(factor), self.coerce(addend))

    def call_intrinsic(self, name: str, *others: "Value") -> "Value":
        """Return the result of the elementwise float intrinsic `llvm.NAME`."""
        return self.function.call(f"llvm.{name}.v{self.lane_count}f32", self.llvm.type, self, *others)

    def compare(self, operator: str, other: "Value | float") -> "Value":
        """Return the predicate `self OPERATOR other`. It is false for NaN."""
        builder = self.function.builder
        compare = builder.fcmp_ordered if self.element_type == FLOAT else builder.icmp_signed
        return Value(self.function, compare(operator, self.llvm, self.coerce(other).llvm))

    def select(self, if_true: "Value", if_false: "Value | float") -> "Value":
        """Return `if_true` where this predicate holds, else `if_false`."""
        return Value(
            self.function, self.function.builder.select(self.llvm, if_true.llvm, if_true.coerce(if_false).llvm)
        )

    def maximum(self, other: "Value | float") -> "Value":
        """Return the larger value. NaN in `self` propagates."""
        return self.compare("<", other).select(self.coerce(other), self)

    def minimum(self, other: "Value | float") -> "Value":
        """Return the smaller value. NaN in `self` propagates."""
        return self.compare(">", other).select(self.coerce(other), self)

    def convert(self, instruction: str, element_type: Any) -> "Value":
        """Return the result of a lanewise cast instruction."""
        return self.cast(instruction, ir.VectorType(element_type, self.lane_count))

    def cast(self, instruction: str, llvm_type: Any) -> "Value":
        """Return the result of a cast instruction, named as in llvmlite's `IRBuilder`."""
        return Value(self.function, getattr(self.function.builder, instruction)(self.llvm, llvm_type))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Return the given lanes of this vector followed by `other`, which is zero by default."""
        mask = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        second = self.llvm.type(None) if other is None else other.llvm
        return Value(self.function, self.function.builder.shuffle_vector(self.llvm, second, mask))

    def broadcast(self, lane_count: int) -> "Value":
        """Return a vector with this scalar in each lane."""
        empty = ir.VectorType(self.llvm.type, lane_count)(ir.Undefined)
        return Value(self.function, self.function.builder.insert_element(empty, self.llvm, INT32(0))).shuffle(
            [0] * lane_count
        )

    def resize(self, lane_count: int) -> "Value":
        """Return this vector, truncated or extended with zeros."""
        if lane_count == self.lane_count:
            return self
        return self.shuffle([min(lane, self.lane_count) for lane in range(lane_count)])

    def to_pointer(self, llvm_type: Any) -> Any:
        """Return this address as an llvmlite pointer to `llvm_type`."""
        return self.function.builder.inttoptr(self.llvm, llvm_type.as_pointer())

    def load(self, element_type: Any, lane_count: int | None = None) -> "Value":
        """Return the scalar, or the vector of `lane_count` elements, at this address."""
        llvm_type = element_type if lane_count is None else ir.VectorType(element_type, lane_count)
        return Value(self.function, self.function.builder.load(self.to_pointer(llvm_type), align=1))

    def store(self, value: "Value") -> None:
        """Write `value` to this address."""
        self.function.builder.store(value.llvm, self.to_pointer(value.llvm.type), align=1)

    def prefetch(self) -> None:
        """Request the cache line at this address for the L2 cache. The address need not be valid."""
        is_write, locality, is_data = (self.function.constant(INT32, flag) for flag in (0, 2, 1))
        self.function.call("llvm.prefetch.p0", VOID, self.cast("inttoptr", _POINTER), is_write, locality, is_data)


@dataclass
class Loop:
    """The state of a loop. Assign to `carried` in the body; after the loop it holds the final values."""

    index: Value
    carried: list[Value] = field(default_factory=list)


class Function:
    """A module with one function, whose parameters are all INT64."""

    def __init__(self, name: str, parameter_count: int, return_type: Any = VOID) -> None:
        self.module = ir.Module()
        self._function = ir.Function(self.module, ir.FunctionType(return_type, [INT64] * parameter_count), name)
        self._function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self.parameters = [Value(self, argument) for argument in self._function.args]

    def constant(self, llvm_type: Any, number: float) -> Value:
        """Return a constant; a vector has `number` in each lane."""
        is_vector = isinstance(llvm_type, ir.VectorType)
        return Value(self, ir.Constant(llvm_type, [number] * llvm_type.count if is_vector else number))

    def create_zeros(self, element_type: Any, lane_count: int) -> Value:
        """Return a vector of zeros."""
        return Value(self, ir.VectorType(element_type, lane_count)(None))

    def call(self, name: str, return_type: Any, *arguments: Value) -> Value:
        """Return the result of the intrinsic `name`."""
        signature = ir.FunctionType(return_type, [argument.llvm.type for argument in arguments])
        callee = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return Value(self, self.builder.call(callee, [argument.llvm for argument in arguments]))

    def call_address(self, address: Value, *arguments: Value) -> None:
        """Call the void function at `address`."""
        signature = ir.FunctionType(VOID, [INT64] * len(arguments))
        self.builder.call(address.to_pointer(signature), [argument.llvm for argument in arguments])

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, carried: Sequence[Value] = ()
    ) -> Iterator[Loop]:
        """Emit a loop over `range(start, stop, step)`. Its body runs at least once."""
        builder, entry, body = self.builder, self.builder.block, self.builder.append_basic_block()
        initial = [self.parameters[0].coerce(start), *carried]
        builder.branch(body)
        builder.position_at_end(body)
        phis = [builder.phi(value.llvm.type) for value in initial]
        loop = Loop(Value(self, phis[0]), [Value(self, phi) for phi in phis[1:]])
        yield loop
        next_index, done = loop.index + step, builder.append_basic_block()
        for phi, first, following in zip(phis, initial, [next_index, *loop.carried], strict=True):
            phi.add_incoming(first.llvm, entry)
            phi.add_incoming(following.llvm, builder.block)
        builder.cbranch(next_index.compare("<", stop).llvm, body, done)
        builder.position_at_end(done)

    @contextmanager
    def branch_if(self, predicate: Value) -> Iterator[None]:
        """Emit code that runs only if `predicate` holds."""
        with self.builder.if_then(predicate.llvm):
            yield
