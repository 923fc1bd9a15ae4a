"""The options of a video job. Importing this loads no video library."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, get_args

from sdk.errors import OptionError
from sdk.utils.validation import validate_choice, validate_integer

DeinterlaceMode = Literal["auto", "off", "field", "frame", "ivtc"]
Number = float | Fraction | str

MAX_SIDE_LENGTH = 16384
"""The limit on the width and height of an output frame."""

_DECIMAL = r"\d{1,20}(?:\.\d{0,30})?|\.\d{1,30}"
_TIME_PATTERN = re.compile(rf"(?:(?:(\d+):)?(\d+):)?({_DECIMAL})")
_MAX_SECONDS = 10**9
_MAX_FRAME_RATE = 1000


@dataclass(frozen=True)
class VideoOptions:
    """The keyword arguments of `upscale_video`, which documents them. Picklable.

    Construction raises `OptionError` for an invalid value, so text from a command line may be passed unchecked.
    """

    codec: str | None = None
    crf: float | None = None
    encoder_options: Mapping[str, Any] = field(default_factory=dict)
    pixel_format: str | None = None
    height: int | None = None
    width: int | None = None
    scale: Number | None = None
    start: Number | None = None
    duration: Number | None = None
    deinterlace: str = "auto"
    filters: str | None = None
    frame_rate: Number | None = None
    strict: bool = False
    strip_metadata: bool = False
    container: str | None = None
    reuse: bool = True

    def __post_init__(self) -> None:
        validate_choice("deinterlace", self.deinterlace, get_args(DeinterlaceMode))
        if not isinstance(self.filters, str | None):
            raise OptionError(f"filters must be an FFmpeg filter graph such as 'crop=640:360', got {self.filters!r}.")
        if self.scale is not None and (self.height, self.width) != (None, None):
            raise OptionError(f"scale={self.scale} cannot be combined with height or width. Pass a scale or a size.")
        parsers = {
            "height": _parse_side_length, "width": _parse_side_length, "scale": _parse_scale,
            "start": _parse_time, "duration": _parse_time, "frame_rate": _parse_frame_rate,
        }  # fmt: skip
        for name, parse in parsers.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, parse(name, value))
        if self.duration == 0:
            raise OptionError("duration must be greater than 0 seconds, got 0.")


def _parse_side_length(name: str, value: Any) -> int:
    return validate_integer(name, value, 2, MAX_SIDE_LENGTH)


def _parse_ratio(name: str, value: Any, max_value: int, example: str) -> Fraction:
    try:
        ratio = Fraction(str(value))
    except (ValueError, ZeroDivisionError):
        ratio = Fraction(0)
    if not 0 < ratio <= max_value:
        raise OptionError(f"{name} must be a number above 0 and up to {max_value}, such as {example}, got {value!r}.")
    return ratio


def _parse_scale(name: str, value: Any) -> Fraction:
    return _parse_ratio(name, value, MAX_SIDE_LENGTH, "1.5 or 3/2")


def _parse_frame_rate(name: str, value: Any) -> Fraction:
    """23.976, 29.97 and the like are the usual spellings of the NTSC rates N/1.001."""
    rate = _parse_ratio(name, value, _MAX_FRAME_RATE, "24 or 30000/1001")
    ntsc_rate = Fraction(round(rate) * 1000, 1001)
    return ntsc_rate if rate > 10 and abs(rate - ntsc_rate) < 0.005 else rate.limit_denominator(1001) or rate


def _parse_time(name: str, value: Any) -> Fraction:
    if isinstance(value, str):
        if match := _TIME_PATTERN.fullmatch(value.strip()):
            return 3600 * int(match[1] or 0) + 60 * int(match[2] or 0) + Fraction(match[3])
    elif hasattr(value, "__float__") and not isinstance(value, bool) and 0 <= value <= _MAX_SECONDS:
        return Fraction(str(value))
    raise OptionError(f"{name} must be a time of 0 or more, in seconds or as [HH:]MM:SS[.fraction], got {value!r}.")
