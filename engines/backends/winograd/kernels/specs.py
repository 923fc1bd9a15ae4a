"""What each kernel is specialized for, and the layout of its arguments.

Every kernel is `void kernel(arguments, scratch, y, x, row_count, column_count)` and computes one block of pixels.
`arguments` points to int64 words: `HEADER_WORDS` of them, then `OPERAND_WORDS` for each operand.
"""

from dataclasses import dataclass
from enum import IntEnum

from engines.backends.winograd.instruction_sets import TILES_PER_BLOCK, InstructionSet

CACHE_LINE_BYTES = 64


class Header(IntEnum):
    """The indices of the first words of a kernel's arguments."""

    FUNCTION = 0
    CONSTANTS = 1
    """The address of the per-channel constants."""
    WEIGHTS = 2
    TAPS = 3
    """The address of a direct convolution's (row, byte offset) pairs."""
    TAP_COUNT = 4
    FILL_VALUE = 5
    TOP = 6
    """With the next three, the rectangle of pixels outside which the kernel is not called."""
    LEFT = 7
    BOTTOM = 8
    RIGHT = 9


class Operand(IntEnum):
    """The indices of an operand's words."""

    ADDRESS = 0
    """Of pixel (0, 0); or, for an operand in the scratch memory, the offset of the block's first pixel."""
    ROW_BYTES = 1
    IS_SCRATCH = 2


HEADER_WORDS, OPERAND_WORDS = len(Header), len(Operand)


class Plan(IntEnum):
    """The indices of the words that describe one run to the dispatcher. The two counters have a cache line each."""

    BLOCKS_PER_COLUMN = 0
    TASKS_PER_PASS = 1
    TASK_COUNT = 2
    TASKS = 3
    """The address of the index of each task's first block, and of the block count. Blocks are in column-major order."""
    PASSES = 4
    """The address of the index of each pass's first call, and of the call count."""
    CALLS = 5
    """The address of the address of each call's arguments."""
    STARTED_COUNT = 16
    FINISHED_COUNT = 32


@dataclass(frozen=True)
class OperandSpec:
    """The element type of an operand, and the distance between its pixels."""

    dtype: str
    pixel_bytes: int


@dataclass(frozen=True)
class Instruction:
    """One operation on all the channels of a pixel."""

    op: str
    """`convolution`, `load`, `store`, `constant`, `select`, or an elementwise operation of `expressions`."""
    channel_count: int
    inputs: tuple[int, ...] = ()
    """Indices of earlier instructions."""
    location: int = 0
    """The operand's index for `load` and `store`; the byte offset for `constant`."""
    channels: tuple[int, ...] = ()
    """For `select`: indices into the concatenated channels of the inputs."""


@dataclass(frozen=True)
class PointwiseSpec:
    """A kernel that evaluates `instructions` for each pixel."""

    operands: tuple[OperandSpec, ...]
    instructions: tuple[Instruction, ...]


@dataclass(frozen=True)
class DirectSpec(PointwiseSpec):
    """A direct FP32 convolution of operand 0. Instruction 0 is its result."""

    @property
    def output_channel_count(self) -> int:
        return self.instructions[0].channel_count


@dataclass(frozen=True)
class WinogradSpec(DirectSpec):
    """A 3×3 convolution of operand 0: in FP32, or in exact integer arithmetic if that operand is uint8."""

    input_channel_count: int

    @property
    def is_integer(self) -> bool:
        return self.operands[0].dtype == "uint8"

    def get_scratch_layout(self, target: InstructionSet) -> "WinogradScratchLayout":
        """Return the layout of the transformed tiles in the scratch memory."""
        lane_count, position_count = target.lane_count, (target.tile_size + 2) ** 2
        input_bytes = round_up(self.input_channel_count, lane_count) * (2 if self.is_integer else 4)
        output_bytes = round_up(self.output_channel_count, lane_count) * 4
        # An odd number of cache lines between planes spreads a tile's values over the cache sets.
        input_plane, output_plane = (
            round_up(TILES_PER_BLOCK * size, 2 * CACHE_LINE_BYTES) + CACHE_LINE_BYTES
            for size in (input_bytes, output_bytes)
        )
        input_offset = output_plane + (position_count - 1) * max(output_plane - input_plane, 0)
        byte_count = input_offset + position_count * input_plane
        return WinogradScratchLayout(input_bytes, output_bytes, input_plane, output_plane, input_offset, byte_count)


@dataclass(frozen=True)
class WinogradScratchLayout:
    """One plane of tiles × channels for each position. Product planes overwrite input planes already consumed."""

    input_tile_bytes: int
    output_tile_bytes: int
    input_plane_bytes: int
    output_plane_bytes: int
    input_offset: int
    byte_count: int


@dataclass(frozen=True)
class BorderSpec:
    """A kernel that writes the padding of operand 0 beside a block."""

    operands: tuple[OperandSpec, ...]
    width: int
    is_edge: bool
    """Whether it replicates the nearest pixel. Otherwise each byte is the fill value."""


@dataclass(frozen=True)
class DispatcherSpec:
    """The function that each thread runs: it claims tasks and calls their kernels."""


KernelSpec = PointwiseSpec | BorderSpec | DispatcherSpec


def round_up(value: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple
