"""The entry code that all block kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass

from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.kernels.simd import INT64, Function, Value
from engines.backends.winograd.kernels.specs import (
    HEADER_WORDS,
    OPERAND_WORDS,
    Header,
    Operand,
    OperandSpec,
)


@dataclass(frozen=True)
class BlockOperand:
    """An operand, addressed relative to the first pixel of the call."""

    spec: OperandSpec
    origin: Value
    row_bytes: Value

    def get_address(self, row: Value | int, column: Value | int) -> Value:
        """Return the address of a pixel."""
        return self.origin + self.row_bytes * row + column * self.spec.pixel_bytes


class BlockKernel(Function):
    """A function with the signature that `specs` describes."""

    def __init__(self, name: str, operands: Sequence[OperandSpec], target: InstructionSet) -> None:
        super().__init__(name, 6)
        self._target = target
        self._arguments, self.scratch, self.y, self.x, self.row_count, self.column_count = self.parameters
        self.constants = self.load_header(Header.CONSTANTS)
        self.operands = [self._load_operand(index, spec) for index, spec in enumerate(operands)]

    def load_header(self, word: Header) -> Value:
        """Return one word of the arguments."""
        return load_word(self._arguments, word)

    def _load_operand(self, index: int, spec: OperandSpec) -> BlockOperand:
        words = self._arguments + 8 * (HEADER_WORDS + OPERAND_WORDS * index)
        row_bytes = load_word(words, Operand.ROW_BYTES)
        is_scratch = load_word(words, Operand.IS_SCRATCH).compare("!=", 0)
        # A cropped call starts inside the block whose pixels the scratch memory holds.
        row, column = self.y % self._target.tile_size, self.x % self._target.block_width
        scratch_offset = self.scratch + row * row_bytes + column * spec.pixel_bytes
        offset = is_scratch.select(scratch_offset, self.y * row_bytes + self.x * spec.pixel_bytes)
        return BlockOperand(spec, load_word(words, Operand.ADDRESS) + offset, row_bytes)


def load_word(address: Value, index: Value | int) -> Value:
    """Return element `index` of the int64 array at `address`."""
    return (address + index * 8).load(INT64)
