"""Super-resolution for images and video. Importing this package loads no backend, no video library and no torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from sdk.errors import (
    BackendError,
    InputError,
    InputTypeError,
    ModelError,
    NotFoundError,
    OptionError,
    OutOfMemoryError,
    SRError,
)
from sdk.models.catalog import ModelInfo, list_models

if TYPE_CHECKING:
    from sdk.reference.retrieval.library import ReferenceLibrary
    from sdk.reference.sources import ReferenceSource
    from sdk.upscaler import Explanation, Info, Upscaler
    from sdk.video.api import upscale_video

__version__ = "0.2.0"

_LAZY_MODULES = {
    **dict.fromkeys(["Explanation", "Info", "Upscaler"], "sdk.upscaler"),
    "ReferenceLibrary": "sdk.reference.retrieval.library",
    "ReferenceSource": "sdk.reference.sources",
    "upscale_video": "sdk.video.api",
}

__all__ = [
    "BackendError",
    "Explanation",
    "Info",
    "InputError",
    "InputTypeError",
    "ModelError",
    "ModelInfo",
    "NotFoundError",
    "OptionError",
    "OutOfMemoryError",
    "ReferenceLibrary",
    "ReferenceSource",
    "SRError",
    "Upscaler",
    "list_models",
    "upscale_video",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'sdk' has no attribute {name!r}")
    return resolve_name(f"{_LAZY_MODULES[name]}:{name}")
