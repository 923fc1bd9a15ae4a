"""The vector width and the register blocking of each instruction set."""

import os
from dataclasses import dataclass

from llvmlite import binding

from engines.cpu.host import get_cpu_features, is_arm
from engines.errors import BackendError, OptionError

MAX_ISA_VARIABLE = "SR_SDK_MAX_CPU_ISA"
"""Set to `avx2`, it makes the kernels use no later x86 extension."""
TILES_PER_BLOCK = 24
"""The number of tiles that share one read of the filters. Each register blocking divides it."""
COLUMN_ALIGNMENT = 24
"""Kernels may read and write a row up to the next multiple of this many pixels."""


@dataclass(frozen=True)
class InstructionSet:
    """A compilation target."""

    name: str
    lane_count: int
    """The number of 32-bit values in a vector."""
    register_count: int
    pair_product: str | None
    """The LLVM intrinsic that multiplies int16 vectors and adds adjacent products. `None` selects portable IR."""
    has_vnni: bool
    """Whether one instruction also accumulates those sums."""
    cpu_name: str
    features: str
    tile_size: int = 4
    """The side of a Winograd output tile, and the height of a block: 4, or 6 if there is no integer convolution."""

    @property
    def block_width(self) -> int:
        return TILES_PER_BLOCK * self.tile_size

    def get_blocking(self, vector_count: int, *, is_integer: bool = False) -> tuple[int, int]:
        """Return the pixels (or tiles) and the output vectors whose accumulators a matrix product keeps in registers.

        The second value divides `vector_count`, and the first divides `COLUMN_ALIGNMENT`.
        """
        if self.register_count >= 32:
            blockings = [(6, 4), (8, 3), (12, 2), (12, 1)]
        elif is_integer and not self.has_vnni:  # Each product needs a temporary register.
            blockings = [(4, 2), (3, 3), (8, 1)]
        else:
            blockings = [(4, 3), (6, 2), (12, 1)]
        return next(blocking for blocking in blockings if vector_count % blocking[1] == 0)

    def count_vectors(self, channel_count: int) -> int:
        """Return the number of vectors that hold `channel_count` values."""
        return -(-channel_count // self.lane_count)

    def pad_channels(self, channel_count: int) -> int:
        """Return the number of elements that a pixel occupies in a buffer."""
        is_partial_vector = channel_count < self.lane_count
        return channel_count if is_partial_vector else self.count_vectors(channel_count) * self.lane_count


def detect_instruction_set() -> InstructionSet:
    """Return the best instruction set of this CPU that `SR_SDK_MAX_CPU_ISA` allows.

    Raises:
        BackendError: The CPU has neither AVX2 nor NEON.
        OptionError: `SR_SDK_MAX_CPU_ISA` is invalid.
    """
    limit = os.environ.get(MAX_ISA_VARIABLE, "").lower()
    if limit not in ("", "avx2"):
        raise OptionError(f"{MAX_ISA_VARIABLE} is {limit!r}; expected 'avx2' or no value.")
    features = get_cpu_features()
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    if is_arm():
        return InstructionSet("neon", 4, 32, None, False, *host)
    if not features >= {"avx2", "fma", "f16c"}:
        raise BackendError(f"winograd needs AVX2 or NEON, and this CPU ({host[0]}) has neither. Use backend='auto'.")
    if features >= {"avx512bw", "avx512vl"} and not limit:
        return InstructionSet("avx512", 16, 32, "llvm.x86.avx512.pmaddw.d.512", "avx512vnni" in features, *host)
    cpu_name, cpu_features = ("x86-64-v3", "") if limit else host
    # With AVX2 the multiplications dominate, so the larger tile pays although its filters exceed the L2 cache.
    has_vnni = "avxvnni" in features and not limit
    return InstructionSet("avx2", 8, 16, "llvm.x86.avx2.pmadd.wd", has_vnni, cpu_name, cpu_features, tile_size=6)
