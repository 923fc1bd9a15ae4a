"""The CUDA streams that a caller's arrays may still be in use on."""

import sys
from collections.abc import Iterable
from typing import Any

from engines.device_array import DeviceArray
from sdk.adapters.array import ArrayAdapter
from sdk.errors import OptionError

_DEFAULT_STREAM = 0
_HANDLE_ATTRIBUTES = ("cuda_stream", "ptr", "handle")
"""In torch, CuPy and PyCUDA."""


def collect_stream_handles(adapters: Iterable[ArrayAdapter], cuda_stream: Any) -> set[int]:
    """Return the handles of `cuda_stream`, if given, and of the stream of each device array."""
    handles = {_get_array_stream(adapter.array) for adapter in adapters if isinstance(adapter.view, DeviceArray)}
    if cuda_stream is None:
        return handles
    handle = next(
        (getattr(cuda_stream, name) for name in _HANDLE_ATTRIBUTES if hasattr(cuda_stream, name)), cuda_stream
    )
    if not isinstance(handle, int) or handle < 0:
        raise OptionError(
            f"cuda_stream cannot be {cuda_stream!r}. Expected a stream of torch, CuPy or PyCUDA, or its handle."
        )
    return handles | {handle}


def _get_array_stream(array: Any) -> int:
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):  # Its CUDA array interface has no stream.
        return int(torch.cuda.current_stream(array.device).cuda_stream)
    return int(array.__cuda_array_interface__.get("stream") or _DEFAULT_STREAM)
