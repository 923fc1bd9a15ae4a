"""`Clip`, which filters take and return.

A filter is a lazy, deterministic function of a clip. It may change the number, the timing and the format of the frames.
A resumed job and each Ray worker run the filters from the first frame and skip only the upscaling, so a filter may
depend on any number of earlier frames.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from typing import Any

import av

from sdk.errors import InputError
from sdk.video.av_io import to_fraction


@dataclass(frozen=True)
class Clip:
    """Frames in presentation order, each with `pts`, `duration` and the same `time_base`."""

    name: str
    """The name of the input, for messages."""
    first: av.VideoFrame
    frames: Iterator[av.VideoFrame]
    """All frames, `first` included. They can be read once."""
    frame_rate: Fraction
    """The nominal rate. The timestamps do not follow from it."""
    pixel_aspect: Fraction

    @property
    def time_base(self) -> Fraction:
        """The unit of `pts` and `duration`, in seconds."""
        return to_fraction(self.first.time_base)

    def replace_frames(self, frames: Iterator[av.VideoFrame], operation: str, **changes: Any) -> "Clip":
        """Return a clip of `frames`, whose first frame is read now. `operation` names the filter if there is none."""
        if (first := next(frames, None)) is None:
            raise InputError(f"No frame of {self.name} is left after {operation}. Change or omit that option.")
        return replace(self, first=first, frames=chain([first], frames), **changes)
