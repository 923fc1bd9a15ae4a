"""Lists of arrays that are computed once and then memory-mapped, so that data need not fit in memory."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from engines.utils.files import hash_bytes, stage_atomic_write


@dataclass(frozen=True)
class PackedArrays:
    """uint8 arrays that are views of one buffer, so that one gather can read from any of them."""

    buffer: np.ndarray
    arrays: list[np.ndarray]
    offsets: list[int]

    def select(self, indexes: Iterable[int]) -> "PackedArrays":
        """Return the arrays at `indexes`, over the same buffer."""
        indexes = list(indexes)
        return PackedArrays(self.buffer, [self.arrays[i] for i in indexes], [self.offsets[i] for i in indexes])


def load_or_compute_arrays(
    directory: Path, name: str, key: object, compute: Callable[[], Iterable[np.ndarray]]
) -> PackedArrays:
    """Return the uint8 arrays of `compute`, which runs only if `repr(key)` is new for `name`, and in one process."""
    path = directory / f"{name}-{hash_bytes(repr(key).encode())[:16]}.arrays"
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / f"{name}.lock"):
        if not path.exists():
            for outdated in directory.glob(f"{name}-*.arrays"):
                outdated.unlink()
            with stage_atomic_write(path) as partial, partial.open("wb") as file:
                for array in compute():
                    np.lib.format.write_array_header_1_0(
                        file, {"descr": "|u1", "fortran_order": False, "shape": array.shape}
                    )
                    file.write(array.tobytes())
        return _map_arrays(path)


def _map_arrays(path: Path) -> PackedArrays:
    buffer = np.asarray(np.memmap(path, np.uint8, "r"))
    arrays, offsets = [], []
    with path.open("rb") as file:
        while file.tell() < len(buffer):
            np.lib.format.read_magic(file)
            shape = np.lib.format.read_array_header_1_0(file)[0]
            offsets.append(file.tell())
            arrays.append(buffer[offsets[-1] : file.seek(offsets[-1] + math.prod(shape))].reshape(shape))
    return PackedArrays(buffer, arrays, offsets)
