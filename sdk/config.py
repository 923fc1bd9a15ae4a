"""The options of `Upscaler`, validated once and shared by the commands and the batch workers."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from engines.interfaces import Precision
from engines.registry import BACKEND_NAMES, is_cpu_only, parse_device
from sdk.models.catalog import DEFAULT_MODEL
from sdk.models.manifest import PRECISIONS
from sdk.utils.validation import MAX_PIXELS, validate_choice, validate_fraction, validate_integer

PrecisionOption = Literal["auto"] | Precision
ChannelOrder = Literal["rgb", "bgr"]
Layout = Literal["hwc", "chw"]
Matching = Literal["flow", "patches"]

_MAX_STREAMS = 64


@dataclass(frozen=True)
class UpscalerConfig:
    """The arguments of `Upscaler`, which documents them. Hashable and picklable.

    Construction raises `OptionError` for an invalid value, so text from a command line may be passed unchecked.
    """

    model: str | os.PathLike[str] = DEFAULT_MODEL
    backend: str = "auto"
    device: str | int | None = None
    precision: str = "auto"
    tile: int | None = None
    streams: int | None = None
    detail: float = 1.0
    channel_order: str = "rgb"
    layout: str = "hwc"
    matching: str = "flow"

    def __post_init__(self) -> None:
        validate_choice("backend", self.backend, ["auto", *BACKEND_NAMES])
        parse_device(self.device)
        validate_choice("precision", self.precision, ["auto", *PRECISIONS])
        validate_choice("channel_order", self.channel_order, get_args(ChannelOrder))
        validate_choice("layout", self.layout, get_args(Layout))
        validate_choice("matching", self.matching, get_args(Matching))
        normalized = {
            "tile": None if self.tile is None else validate_integer("tile", self.tile, 0, MAX_PIXELS),
            "streams": None if self.streams is None else validate_integer("streams", self.streams, 1, _MAX_STREAMS),
            "detail": validate_fraction("detail", self.detail),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

    @property
    def is_bgr(self) -> bool:
        return self.channel_order == "bgr"

    @property
    def is_planar(self) -> bool:
        return self.layout == "chw"

    @property
    def is_cpu_only(self) -> bool:
        """Whether `backend` or `device` rules out a GPU."""
        return is_cpu_only(self.backend, self.device)
