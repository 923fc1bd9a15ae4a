"""Runs the torch backend's CUDA kernels on the CPU, with the PTX instructions emulated from their documentation."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

from engines.backends.torch.fusion.kernels import VECTOR_SOURCE


class HostCompiler:
    """A `KernelCompiler` on g++. Misaligned vector accesses trap, as they do on a GPU."""

    has_tensor_cores = True

    def __init__(self, directory):
        self.directory, self.sources, self.launch_count = directory, {}, 0

    def compile_kernel(self, source):
        if source not in self.sources:
            prelude = Path(__file__).with_name("host_primitives.h").read_text(encoding="utf-8")
            entry = 'extern "C" void launch(int blocks, int threads, long long* values) { launch_grid(run, blocks, threads, values, HAS_BARRIERS); }'  # noqa: E501
            program = prelude + VECTOR_SOURCE + source + entry.replace("HAS_BARRIERS", str(int("__shared__" in source)))
            path = self.directory / f"{hashlib.sha256(program.encode()).hexdigest()}.so"
            flags = ["-std=c++17", "-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
            subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", path], input=program.encode(), check=True)
            self.sources[source] = ctypes.CDLL(str(path))
        library = self.sources[source]

        def launch(block_count, thread_count, arguments):
            self.launch_count += 1
            values = [value if isinstance(value, int) else value.data_ptr() for value in arguments]
            library.launch(block_count, thread_count, (ctypes.c_int64 * len(values))(*values))

        return launch
