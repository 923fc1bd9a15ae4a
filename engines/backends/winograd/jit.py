"""Compiles kernels with LLVM, and keeps their machine code in the user's cache."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from engines.backends.winograd.instruction_sets import InstructionSet
from engines.backends.winograd.kernels.specs import (
    BorderSpec,
    DirectSpec,
    KernelSpec,
    PointwiseSpec,
    WinogradSpec,
)
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load_kernel(spec: KernelSpec, target: InstructionSet) -> int:
    """Return the address of the kernel's machine code, which stays loaded for the life of the process."""
    with _lock:
        return _load_kernel(spec, target)


@cache
def _load_kernel(spec: KernelSpec, target: InstructionSet) -> int:
    name = f"kernel_{hash_bytes(repr((spec, target, _get_compiler_version())).encode())[:32]}"
    entry = CacheEntry("kernels", f"{name}.o")
    code = entry.read()
    if code is None:
        machine = _create_target_machine(target.cpu_name, target.features)
        code = machine.emit_object(generate_module(name, spec, target))
        entry.write(code)
    linker = _get_linker()
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return linker.get_function_address(name)


def generate_module(name: str, spec: KernelSpec, target: InstructionSet) -> Any:
    """Return an LLVM module that defines the kernel as the function `name`."""
    from engines.backends.winograd.kernels import direct, dispatcher, pointwise, winograd  # Only on a cache miss.

    match spec:
        case WinogradSpec():
            function = winograd.build_winograd_kernel(name, spec, target)
        case DirectSpec():
            function = direct.build_direct_kernel(name, spec, target)
        case PointwiseSpec():
            function = pointwise.build_pointwise_kernel(name, spec, target)
        case BorderSpec():
            function = pointwise.build_border_kernel(name, spec, target)
        case _:
            function = dispatcher.build_dispatcher(name, target)
    module = binding.parse_assembly(str(function.module))
    module.triple = binding.get_process_triple()
    return module


@cache
def _get_compiler_version() -> tuple[str, ...]:
    """Return all that the machine code depends on, besides the spec and the target."""
    package = Path(__file__).parent
    sources = sorted([package / "jit.py", package / "instruction_sets.py", *package.glob("kernels/*.py")])
    return llvmlite.__version__, binding.get_process_triple(), *(hash_bytes(path.read_bytes()) for path in sources)


def _create_target_machine(cpu_name: str = "", features: str = "") -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(cpu_name, features, jit=True)


@cache
def _get_linker() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())
