"""Facts about this machine's CPU."""

import os
from functools import cache

from llvmlite import binding

from engines.errors import OptionError

THREADS_VARIABLE = "SR_SDK_THREADS"
"""Limits the number of threads that one process computes on."""


def get_thread_limit() -> int:
    """Return the value of `SR_SDK_THREADS`, or 0 if it sets no limit. Raises `OptionError` if it is not a count."""
    value = os.environ.get(THREADS_VARIABLE, "").strip() or "0"
    if not value.isdecimal():
        raise OptionError(f"{THREADS_VARIABLE} is {value!r}; expected a thread count, or 0 for all the cores.")
    return int(value)


def get_thread_count() -> int:
    """Return the number of threads to compute on."""
    return get_thread_limit() or getattr(os, "process_cpu_count", os.cpu_count)() or 1


@cache
def get_cpu_features() -> frozenset[str]:
    """Return LLVM's names for the instruction set extensions of this CPU."""
    return frozenset(name for name, is_present in binding.get_host_cpu_features().items() if is_present)


def is_arm() -> bool:
    """Return whether this process runs on 64-bit ARM."""
    return binding.get_process_triple().startswith(("aarch64", "arm64"))


def has_matrix_unit() -> bool:
    """Return whether the CPU has Intel AMX, which multiplies INT8 and BF16 far faster than its vector units."""
    return "amx-int8" in get_cpu_features()


def has_fast_integer_product() -> bool:
    """Return whether the CPU multiplies more int16 values than FP32 values in a cycle. NEON, Zen 1 and Zen 2 do not."""
    return not is_arm() and binding.get_host_cpu_name() not in ("znver1", "znver2")
